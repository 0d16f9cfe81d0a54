"""Programs as they are run elsewhere: with other settings, paths and addresses, and with no `shutdown`."""

import collections
import os
import socket

import faults
import numpy as np
import pytest
from programs import assert_healthy, read_ids

from tfos_feed import TFCluster, WorkerError, dfutil, pipeline
from tfos_feed._wire import transport


def fail_late(args, ctx):
    feed = ctx.get_data_feed()
    while not feed.should_stop():
        feed.next_batch(4)
    raise OSError("the model could not be saved")


def unpinned_and_without_shutdown(sc, folder):
    import threading

    def tags():
        found.extend(sc.getJobTags())

    found, cluster = [], TFCluster.run(sc, read_ids, {"batch_size": 4}, 2)
    assert [epoch.rows for epoch in cluster.train(sc.range(99), 3).epochs] == [99] * 3
    for thread in [threading.Thread(target=tags) for _ in range(20)]:
        thread.start()
    tags()
    print("tags:", found)
    TFCluster.run(sc, fail_late, None, 1).train(sc.range(9), 1)
    print("the program has ended")


def test_the_cause_comes_first_in_the_exit_code_and_no_tag_stays_on_an_unpinned_thread(
    no_leaks, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYSPARK_PIN_THREAD", "false")
    with faults.own_driver(tmp_path, unpinned_and_without_shutdown) as driver:
        assert driver.wait(120) == 1
    log = (tmp_path / "log").read_text()
    assert all(text in log for text in ("tags: []", "the program has ended", "could not be saved")), log


def test_the_cause_comes_first_in_a_task_also_when_no_feeder_is_dealing(sc):
    sc.setJobGroup("small input", "")
    try:
        with pytest.raises(WorkerError), TFCluster.run(sc, fail_late, None, 1) as cluster:
            cluster.train(sc.range(9), 1)
    finally:
        sc._jsc.clearJobGroup()
    store = sc._jsc.sc().statusStore()
    jobs = map(sc.statusTracker().getJobInfo, sc.statusTracker().getJobIdsForGroup("small input"))
    reasons = [store.lastStageAttempt(stage).failureReason() for job in jobs for stage in job.stageIds]
    [reason] = [each.get() for each in reasons if each.isDefined() and "OSError" in each.get()]
    assert "in fail_late" in reason


def test_the_variables_of_a_kubernetes_service_are_no_ports(sc, monkeypatch):
    for name in "TENSORBOARD_PORT", "TENSORFLOW_PORT", "TFOS_SERVER_PORT":
        monkeypatch.setenv(name, "tcp://10.0.0.1:6006")
    assert_healthy(sc)


def test_a_name_that_has_only_an_ipv6_address_is_bound(monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: resolve("::1", *rest, **more))
    assert transport.family_of("a name") == socket.AF_INET6


@pytest.mark.parametrize(("name", "decoy"), [("r[1]", "r1"), ("x{y}", "xy"), ("a,b", "a"), ("a:b", "b")])
def test_a_path_is_text(spark, tmp_path, name, decoy):
    from pyspark.ml import Pipeline

    for size, each in enumerate([decoy, name], 1):
        pipeline.TFEstimator(print, {}).setBatchSize(size).save(f"{tmp_path}/stage/{each}")
    assert pipeline.TFEstimator.load(f"{tmp_path}/stage/{name}").getBatchSize() == 2
    dfutil.saveAsTFRecords(spark.range(1), tmp_path / decoy)
    if ":" in name:
        with pytest.raises(ValueError, match="has a colon"):
            dfutil.saveAsTFRecords(spark.range(2), tmp_path / name)
    else:
        dfutil.saveAsTFRecords(spark.range(2), tmp_path / name)
        assert dfutil.loadTFRecords(spark, tmp_path / name).count() == 2
    if "[" in name:
        with pytest.raises(ValueError, match="as a pattern"):
            Pipeline(stages=[pipeline.TFEstimator(print, {})]).save(os.fspath(tmp_path / "pipeline" / name))


def test_results_are_copied_whatever_their_shape(sc):
    Pair = collections.namedtuple("Pair", "a b")

    def main(args, ctx):
        feed, reused = ctx.get_data_feed(train_mode=False), np.zeros(1)
        while rows := feed.next_batch(1):
            reused[0] = rows[0]
            feed.batch_results([(*range(8), reused, Pair(1, [reused]), collections.OrderedDict(a=reused))])

    with TFCluster.run(sc, main, None, 1) as cluster:
        results = cluster.inference(sc.range(99, numSlices=1)).collect()
    assert [(r[8][0], r[9].b[0][0], r[10]["a"][0]) for r in results] == [(n, n, n) for n in range(99)]
