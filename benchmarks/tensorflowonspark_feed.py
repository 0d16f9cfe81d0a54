"""TensorFlowOnSpark 2.2.5 on the same inputs. `measure` runs this file in an environment of its own."""

import json
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import common
from shapes import SHAPES

VENV = Path(__file__).resolve().parent.parent / "build/tensorflowonspark"
ROWS = 40_000


def measure(numbers: list[int]) -> dict[int, float]:
    """Rows per second for these shapes."""
    python = VENV / "bin/python"
    if not (VENV / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
        wanted = ["tensorflowonspark==2.2.5", "setuptools<80", "packaging"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        [site] = VENV.glob("lib/*/site-packages")
        (site / "spark-and-tensorflow.pth").write_text(sysconfig.get_path("purelib"))
        # It finds its address by opening a socket to a public one. This is read by driver and executors alike.
        with open(site / "tensorflowonspark/util.py", "a") as util:
            util.write("\n\ndef get_ip_address():\n  return '127.0.0.1'\n")
        (VENV / "ready").touch()
    with open(VENV / "log", "w") as log:
        subprocess.run([python, __file__, *map(str, numbers)], cwd=VENV, stdout=log, stderr=log, check=True)
    return {int(number): rate for number, rate in json.loads((VENV / "rates.json").read_text()).items()}


def main() -> None:
    from tensorflowonspark import TFCluster, TFNode

    def count_batches(args: dict[str, int], ctx: Any) -> None:
        feed = TFNode.DataFeed(ctx.mgr)
        while not feed.should_stop():
            feed.next_batch(args["batch"])

    spark, rates = common.session(), {}
    sc = spark.sparkContext
    while len(sc._jsc.sc().statusTracker().getExecutorInfos()) < 3:
        time.sleep(0.1)
    args = {"batch": common.BATCH}
    cluster = TFCluster.run(sc, count_batches, args, 2, 0, input_mode=TFCluster.InputMode.SPARK)
    for number in map(int, sys.argv[1:]):
        data = SHAPES[number].cached(spark, ROWS)
        rdd = getattr(data, "rdd", data)
        # It polls once a second for the end of each partition, so it gets the fewest that keep both workers busy.
        rates[number] = ROWS / common.seconds_each(lambda rdd=rdd: cluster.train(rdd.coalesce(2), 1))[0]
        data.unpersist()
    cluster.shutdown()
    spark.stop()
    Path("rates.json").write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
