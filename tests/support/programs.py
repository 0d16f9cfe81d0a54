"""Pieces of `map_fun`s and drivers that many tests share."""

import itertools
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Executors import the tests' own modules, to unpickle their functions.
PYTHONPATH = os.pathsep.join(sorted({str(file.parent) for file in ROOT.glob("tests/*/*.py")}))


CONNECT_URL = "TFOS_FEED_TEST_CONNECT_URL"  # Set while the tests run over Spark Connect.


def over_connect():
    return CONNECT_URL in os.environ


def full_python():
    """The one with pyspark and TensorFlow, also where this is a thin client."""
    return Path(os.environ.get("TFOS_FEED_TEST_FULL_PYTHON", sys.executable))


def ids(sc, count, partitions=2):
    """From 0 up: an RDD, or over Spark Connect a DataFrame with the column "id"."""
    return sc.range(0, count, 1, partitions)


def through(data, function):
    """`mapPartitions`, for either kind of ids."""

    def batches_through(batches):
        import pyarrow as pa

        rows = iter(function(n for batch in batches for n in batch.column(0).to_pylist()))
        while some := list(itertools.islice(rows, 100)):
            yield pa.record_batch({"id": pa.array(some, pa.int64())})

    return (
        data.mapInArrow(batches_through, "id long")
        if hasattr(data, "schema")
        else data.mapPartitions(function)
    )


def ids_in(batch):
    return batch["id"] if isinstance(batch, dict) else batch


def run_defaults():
    """Those of `TFCluster.run`, to change `keep_warm` for clusters that a test does not start itself."""
    from tfos_feed import TFCluster

    return TFCluster.run.__kwdefaults__


def lockstep(ctx):
    """Waits for all workers, as an all-reduce would, without the seconds that importing TensorFlow takes."""
    ctx._link.gather("lockstep", None)


def read_ids(args, ctx):
    """Every epoch's batches of ids."""
    feed, epochs = ctx.get_data_feed(), []
    for _ in range(feed.num_epochs):
        epochs.append([])
        for batch in feed.batches(**args):
            epochs[-1].append(ids_in(batch).tolist())
            lockstep(ctx)
    return epochs


def ids_of(results, epoch):
    return sorted(row for worker in results for batch in worker[epoch] for row in batch)


def assert_exact(report, rows, batch_size, epochs):
    assert report.finished and len(report.epochs) == epochs
    for number, epoch in enumerate(report.epochs):
        assert ids_of(report.results, number) == list(range(rows))
        assert {len(worker[number]) for worker in report.results} == {epoch.steps}
        assert all(0 < len(batch) <= batch_size for worker in report.results for batch in worker[number])
        assert (epoch.rows, epoch.exact, epoch.complete) == (rows, True, True)


def assert_healthy(sc):
    from tfos_feed import TFCluster

    report = TFCluster.run(sc, read_ids, {"batch_size": 8}, 2).train(ids(sc, 41), 1)
    assert_exact(report, 41, 8, 1)


def uneven(sc, sizes):
    """The ids from 0 up, in partitions of these sizes."""
    spans = [(sum(sizes[:n]), sum(sizes[: n + 1])) for n in range(len(sizes))]
    return through(
        ids(sc, len(spans), len(spans)), lambda numbers: (i for n in numbers for i in range(*spans[n]))
    )


def counting(data, file):
    """Adds a character to the file each time that a partition is computed."""

    def note(rows):
        with open(file, "a") as out:
            out.write("x")
        return rows

    Path(file).touch()
    return through(data, note)


def first_time(file):
    try:
        os.close(os.open(file, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def linear_model(features=3, seed=1, optimizer="sgd"):
    import keras

    keras.utils.set_random_seed(seed)
    model = keras.Sequential(
        [keras.Input((features,), name="x"), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
    )
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def regression_rows(count):
    import numpy as np

    x = np.random.default_rng(0).normal(size=(count, 3)).astype(np.float32)
    return list(zip(x, (x @ np.float32([1, -2, 0.5]))[:, None], strict=True))


def script(source, folder, name="driver.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source))
    return path


def blocks(page, language):
    """The code blocks of a page of the docs."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def assert_as_in_the_tutorial(printed):
    def words(text):
        return {re.sub(r" *[\d.]+", "#", line) for line in text.splitlines() if line}

    assert words(printed) == words("".join(blocks("docs/tutorial.md", "text")))
    assert float(re.search(r"test rows: ([\d.]+)", printed)[1]) >= 0.97


def child_environment(**more):
    """For a driver of its own. What this process's Spark has put into the environment must not reach it."""
    kept = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("SPARK_AUTH", "SPARK_BUFFER", "PYSPARK_SUBMIT", "TFOS_FEED_TEST_DRIVER"))
    }
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return {**kept, "PATH": path, "PYTHONPATH": PYTHONPATH, "SPARK_LOCAL_IP": "127.0.0.1", **more}


def full_environment(**more):
    """For a server, or a classic driver."""
    python, kept = full_python(), child_environment()
    for name in CONNECT_URL, "SPARK_CONNECT_MODE_ENABLED":
        kept.pop(name, None)
    return {**kept, "PATH": f"{python.parent}:{os.environ['PATH']}", "PYSPARK_PYTHON": str(python), **more}


def run(command, cwd, code=0, timeout=220, environment=child_environment, **env):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**env),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == code, f"{done.stdout[-4000:]}\n{done.stderr[-8000:]}"
    return done


def python(*arguments, cwd, **options):
    return run([sys.executable, *arguments], cwd, **options)


def split_cpu(replicas):
    """Gives a worker so many replicas."""
    import tensorflow as tf

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * replicas)
