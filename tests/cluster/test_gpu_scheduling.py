"""Spark's own scheduling, of GPUs that a script reports. The functions that take `sc` run in a driver of their own."""

import json
import os
from pathlib import Path

import faults
import leaks
import programs
import pytest
from programs import read_ids

from tfos_feed import StartupError, TFCluster
from tfos_feed._driver.executors import settled_task_slots
from tfos_feed._spark.engines import engine_for

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("no_leaks"), pytest.mark.timeout(400)]


def gpus_are_handed_out(sc, folder):
    def main(args, ctx):
        Path(folder, f"gpu of {ctx.job_name}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        if ctx.job_name != "ps":
            leaks.wait_until(Path(folder, "gpu of ps").exists, 60)
            return os.environ["CUDA_VISIBLE_DEVICES"], len(read_ids({"batch_size": 8}, ctx))

    report = TFCluster.run(sc, main, None, 3, num_ps=1).train(sc.parallelize(range(99), 4), 1)
    assert sorted(report.results) == [("5", 1), ("7", 1)] and Path(folder, "gpu of ps").read_text() == ""
    with pytest.raises(
        StartupError, match="3 nodes need GPUs of their own, and the executors have enough for 2"
    ):
        TFCluster.run(sc, main, None, 3)


def only_the_executors_gpus_are_handed_out(sc, folder):
    def scores(_):
        from tfos_feed._host import gpus

        gpus.share_for_scoring(by_executor)
        return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["TF_FORCE_GPU_ALLOW_GROWTH"]

    settled_task_slots(engine_for(sc), 2)
    by_executor = engine_for(sc).executors.gpus()
    [(seen, grows)] = set(sc.range(4, numSlices=4).map(scores).collect())
    assert len(seen.split(",")) == 2 and grows == "true"
    by_executor = {}  # As if the executor had come later.
    assert set(sc.range(4, numSlices=4).map(scores).collect()) == {("", "true")}
    results = TFCluster.run(sc, lambda *_: os.environ["CUDA_VISIBLE_DEVICES"], None, 2).shutdown()
    assert sorted(results) == sorted(seen.split(","))


@pytest.mark.parametrize(
    ("function", "listed", "task_amount"),
    [
        (gpus_are_handed_out, "5,7", "1"),
        (gpus_are_handed_out, "5,7", "0.25"),
        (only_the_executors_gpus_are_handed_out, "5,7,8,9", None),
    ],
)
def test_each_worker_gets_one_of_the_gpus_that_spark_gave(tmp_path, function, listed, task_amount):
    addresses = [str(number) for number, _ in enumerate(listed.split(","))]
    discovery = programs.script(
        f"#!/bin/sh\necho '{json.dumps({'name': 'gpu', 'addresses': addresses})}'", tmp_path, "gpus.sh"
    )
    discovery.chmod(0o755)
    conf = {
        "spark.worker.resource.gpu.amount": str(len(addresses)),
        "spark.worker.resource.gpu.discoveryScript": str(discovery),
        "spark.executor.resource.gpu.amount": "2",
        "spark.executorEnv.CUDA_VISIBLE_DEVICES": listed,
    } | ({"spark.task.resource.gpu.amount": task_amount} if task_amount else {})
    master = f"local-cluster[1,{4 if task_amount == '0.25' else 2},1024]"
    with faults.own_driver(tmp_path, function, master, **conf) as driver:
        assert driver.wait(200) == 0, (tmp_path / "log").read_text()[-6000:]
