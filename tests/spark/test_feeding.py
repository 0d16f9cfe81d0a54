"""Promises 1, 2, 3, 7 and 8, with real Spark and real worker processes."""

import gc
import logging
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import leaks
import numpy as np
import psutil
import pytest
from programs import (
    assert_exact,
    counting,
    first_time,
    ids,
    ids_in,
    ids_of,
    lockstep,
    read_ids,
    through,
    uneven,
)
from pyspark.sql import Row

from tfos_feed import ClusterError, DataError, TFCluster


@pytest.mark.parametrize(
    ("sizes", "workers", "queue_bytes"),
    [
        ([0, 1, 7, 5000], 1, 1),
        ([0, 1, 7, 5000], 2, 1),
        ([5000, 7, 1, 0], 3, 1),
        ([5003], 3, 1 << 20),
        ([1, 2, 0, 3] * 50, 2, 1),
    ],
    ids=["one worker", "two workers", "three workers", "one partition", "200 tiny partitions"],
)
@pytest.mark.connect
def test_every_row_once_and_equal_steps(sc, sizes, workers, queue_bytes):
    cluster = TFCluster.run(sc, read_ids, {"batch_size": 16}, workers, queue_bytes=queue_bytes)
    epochs = 1 if len(sizes) > 100 else 2
    report = cluster.train(uneven(sc, sizes), epochs)
    assert_exact(report, sum(sizes), 16, epochs)
    assert cluster.shutdown() == cluster.shutdown() == report.results


@pytest.mark.connect
def test_equal_steps_by_spreading_padding_or_dropping(sc):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        forms = [{"batch_size": 64}, {"batch_size": 1}, {"batch_size": 50, "drop_remainder": True}]
        return [[len(ids_in(batch)) for batch in feed.batches(**form)] for form in forms]

    report = TFCluster.run(sc, main, None, 2).train(ids(sc, 257, 3))
    spread, padded, dropped = zip(*report.results, strict=True)
    assert spread == ([64, 33, 32], [64, 32, 32])
    assert padded == ([1] * 129,) * 2 and dropped == ([50, 50],) * 2
    assert [(e.rows, e.padded, e.dropped) for e in report.epochs] == [(257, 0, 0), (257, 1, 0), (200, 0, 57)]
    assert report.epochs[0].rows_per_worker == [129, 128]
    assert "57 dropped" in str(report) and "<table>" in report._repr_html_()


def train_while_a_task_dies(sc, data, folder, batch_size, after, then=None):
    """It dies after so many rows, of which the workers have had some. `then` changes the rows of its retry."""

    def feed(rows):
        dying = first_time(folder / "died")
        for number, row in enumerate(rows if dying or not then else then(list(rows))):
            if dying and number == after:
                leaks.wait_until((folder / "fed").exists, 20, "a worker's first batch")
                os._exit(1)
            yield row

    def main(args, ctx):
        batches = ctx.get_data_feed().batches(batch_size)
        return [[(folder / "fed").touch() or lockstep(ctx) or ids_in(batch).tolist() for batch in batches]]

    return TFCluster.run(sc, main, None, 2, queue_bytes=4096).train(through(data, feed), 1)


@pytest.mark.connect
def test_every_row_once_when_a_feed_task_dies_and_is_retried(sc, tmp_path):
    report = train_while_a_task_dies(sc, ids(sc, 150_000, 3), tmp_path, 500, 40_000)
    assert_exact(report, 150_000, 500, 1)
    assert (tmp_path / "died").exists()


def test_every_row_once_through_shared_memory_when_a_feeder_dies(sc, tmp_path):
    def row(n):
        if n == 5000 and first_time(f"{tmp_path}/died"):
            os._exit(1)
        return n, np.full(1000, n, np.int32)

    def main(args, ctx):
        held = list(ctx.get_data_feed().batches(100))  # Long after their slots were used again.
        assert all((values == numbers[:, None]).all() for numbers, values in held)
        with open("/proc/self/maps") as maps:
            return [n for numbers, _ in held for n in numbers.tolist()], "memfd:tfos_feed" in maps.read()

    cluster = TFCluster.run(sc, main, None, 2, queue_bytes=1 << 20)
    report = cluster.train(sc.range(12_001, numSlices=3).map(row), 1)
    (one, two), shared = zip(*report.results, strict=True)
    assert sorted(one + two) == list(range(12_001)) and report.epochs[0].exact and all(shared)
    assert (tmp_path / "died").exists()


@pytest.mark.connect
def test_a_retry_with_other_content_keeps_steps_equal_and_says_so(sc, tmp_path, caplog):
    report = train_while_a_task_dies(sc, ids(sc, 100_000, 1), tmp_path, 1000, 70_000, reversed)
    assert [len(worker[0]) for worker in report.results] == [50, 50]
    assert not report.epochs[0].exact and "not exact" in caplog.text


@pytest.mark.connect
def test_a_retry_that_is_shorter_than_what_was_dealt_is_a_data_error(sc, tmp_path):
    with pytest.raises(DataError, match="another length"):
        train_while_a_task_dies(sc, ids(sc, 100_000, 1), tmp_path, 1000, 70_000, lambda rows: rows[:10])


@pytest.fixture
def spark_log(sc, tmp_path):
    """What the JVM logs during the test. Its stderr is older than any capture."""
    log4j, file = sc._jvm.org.apache.logging.log4j, tmp_path / "spark.log"
    appender = log4j.core.appender.WriterAppender.createAppender(
        None, None, writer := sc._jvm.java.io.FileWriter(str(file)), "test", False, True
    )
    appender.start()
    log4j.LogManager.getRootLogger().addAppender(appender)
    yield file
    log4j.LogManager.getRootLogger().removeAppender(appender)
    writer.close()


@pytest.mark.parametrize("how", ["terminate", "return", "terminate in a thread"])
def test_the_workers_decide_when_training_ends(sc, tmp_path, how, spark_log):
    def main(args, ctx):
        feed, steps = ctx.get_data_feed(), 0
        if how == "terminate in a thread":
            while not feed.should_stop():
                steps += bool(feed.next_batch(8))
                if steps == 20:
                    stopper = threading.Thread(target=feed.terminate)
                    stopper.start()
                    stopper.join()
        for _ in range(feed.num_epochs):
            for _ in feed.batches(8):
                steps += 1
                if steps == 20 and how == "return":
                    return steps
                if steps == 20:
                    feed.terminate()
        return steps

    endless = counting(sc.range(10**12, numSlices=1000), tmp_path / "scans")
    report = TFCluster.run(sc, main, None, 2, queue_bytes=1 << 16).train(endless, num_epochs=100)
    assert report.results == [20, 20]
    assert [(e.steps, e.rows, e.complete) for e in report.epochs] == [(20, 320, False)]
    assert len((tmp_path / "scans").read_text()) < 100
    assert "\tat org.apache.spark" not in spark_log.read_text()


def test_a_worker_that_wants_more_steps_than_there_is_data_sees_the_end(sc):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        return [feed.next_batch(4) for _ in range(50)], feed.should_stop()

    cluster = TFCluster.run(sc, main, None, 2)
    report = cluster.train(sc.parallelize([None, *range(10)], 3), 3)
    assert not report.finished and [e.rows for e in report.epochs] == [11, 11, 11]
    results = cluster.shutdown()
    rows = [row for batches, _ in results for batch in batches for row in batch]
    assert sorted(rows, key=str) == sorted([None, *range(10)] * 3, key=str)
    assert all(stopped and batches[-1] == [] for batches, stopped in results)


def test_next_batch_runs_across_train_calls_and_takes_ten_passes_by_default(spark):
    def main(args, ctx):
        feed, rows = ctx.get_data_feed(), []
        while not feed.should_stop():
            rows += feed.next_batch(7)
        return rows

    with TFCluster.run(spark, main, None, 2) as cluster:
        assert len(cluster.train(spark.sparkContext.parallelize("abc", 1)).epochs) == 10
        cluster.train(spark.range(5), 1)
        rows = [row for worker in cluster.shutdown() for row in worker]
    assert sorted(r for r in rows if isinstance(r, str)) == sorted("abc" * 10)
    assert sorted(r for r in rows if isinstance(r, Row)) == [Row(id=n) for n in range(5)]


def test_rounds_counts_and_columns(spark, caplog):
    def main(args, ctx):
        feed, seen = ctx.get_data_feed(), []
        while feed.next_round():
            facts = feed.num_epochs, feed.num_rows, feed.steps_per_epoch(4), feed.columns
            seen.append((*facts, [len(list(feed.batches(4))) for _ in range(2)]))
        return seen

    with TFCluster.run(spark, main, None, 2) as cluster:
        first = cluster.train(spark.range(17).selectExpr("id as `a.b`", "id > 3 as c"), 1)
        second = cluster.train(spark.sparkContext.parallelize([{"x": 1}] * 8), 5)
        assert cluster.shutdown() == [[(1, 17, 3, ["a.b", "c"], [3, 3]), (5, 8, 1, ["x"], [1, 1])]] * 2
    assert [e.rows for e in first.epochs] == [17, 17] and [e.rows for e in second.epochs] == [8, 8]
    assert caplog.text.count("although train() was given num_epochs=1") == 1


@pytest.mark.slow
def test_the_wait_for_spark_is_not_held_against_a_worker_that_is_behind(sc):
    def late(rows):
        time.sleep(3)
        return rows

    def main(args, ctx):
        feed = ctx.get_data_feed()
        while feed.next_round():
            for _ in feed.batches(4):
                time.sleep(0.1 * ctx.rank)

    with TFCluster.run(sc, main, None, 2) as cluster:
        report = cluster.train(sc.parallelize(range(17), 1).mapPartitions(late))
        assert [(e.rows, e.complete) for e in report.epochs] == [(17, True)]


def test_a_report_catches_up_with_a_worker_that_train_did_not_wait_for(sc, tmp_path):
    def main(go, ctx):
        feed = ctx.get_data_feed()
        while feed.next_round():
            for _ in feed.batches(4):
                while ctx.rank and not go.exists():
                    time.sleep(0.01)

    with TFCluster.run(sc, main, tmp_path / "go", 2) as cluster:
        first = cluster.train(sc.parallelize(range(17), 1))
        assert [e.complete for e in first.epochs] == [False]
        (tmp_path / "go").touch()
        second = cluster.train(sc.parallelize(range(8), 1))
    assert [(e.rows, e.complete) for e in first.epochs + second.epochs] == [(17, True), (8, True)]


@pytest.mark.parametrize("step", [0, 3, 40])
@pytest.mark.connect
def test_the_chief_alone_may_count_in_an_open_pass(sc, step):
    def main(args, ctx):
        feed, batches = ctx.get_data_feed(), []
        next(feed.batches(50))
        for number, batch in enumerate(feed.batches(50)):
            if ctx.is_chief and number == step:
                assert feed.num_rows == 20_000
            batches.append(ids_in(batch).tolist())
            lockstep(ctx)
        return [batches]

    report = TFCluster.run(sc, main, None, 2, queue_bytes=1).train(ids(sc, 20_000, 4), 1)
    assert_exact(report, 20_000, 50, 1)


@pytest.mark.parametrize(("rows", "columns"), [(2, 0), (9, 0), (20_000, 0), (20_000, None)])
def test_a_look_at_one_batch_on_the_chief_alone_costs_no_rows(sc, tmp_path, rows, columns):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        if ctx.is_chief:
            look = next(feed.batches(4, columns=columns))
            (look[0] if columns is None else look)[:] = -1
        return read_ids({"batch_size": 400 if rows > 10 else 4, "columns": 0}, ctx)

    rdd = counting(sc.parallelize(range(rows), 2).map(lambda n: (n, n)), tmp_path / "scans")
    report = TFCluster.run(sc, main, None, 2, queue_bytes=1).train(rdd, 2)
    assert_exact(report, rows, 400, 2)
    assert columns is None or (tmp_path / "scans").read_text() == "xxxx"


@pytest.mark.connect
def test_a_shuffle_upstream_runs_once(spark, tmp_path):
    frame = counting(spark.range(100, numPartitions=2), tmp_path / "scans").repartition(3)
    assert_exact(
        TFCluster.run(spark, read_ids, {"batch_size": 8, "columns": "id"}, 2).train(frame, 3), 100, 8, 3
    )
    assert (tmp_path / "scans").read_text() == "xx"


@pytest.mark.parametrize(("rows", "message"), [(0, "is empty"), (1, "fewer rows than workers: 1 for 2")])
@pytest.mark.connect
def test_too_few_rows_are_a_data_error(spark, rows, message):
    with pytest.raises(DataError, match=message):
        TFCluster.run(spark, read_ids, {"batch_size": 4}, 2).train(spark.range(rows), 1)


def test_a_pass_that_cannot_be_served_raises(sc):
    with pytest.raises(DataError, match="before any call to train"):
        TFCluster.run(sc, read_ids, {"batch_size": 4}, 1).shutdown()


def test_a_row_larger_than_the_queue_passes_and_a_huge_one_is_refused(sc):
    def main(args, ctx):
        return [len(batch[0]) for batch in ctx.get_data_feed().batches(1)]

    large = sc.parallelize([64 << 20, 1], 1).map(bytes)
    assert TFCluster.run(sc, main, None, 1, queue_bytes=1 << 20).train(large).results == [[64 << 20, 1]]
    with pytest.raises(DataError, match="the most for one row is 256 MiB"):
        TFCluster.run(sc, main, None, 1).train(sc.parallelize([257 << 20], 1).map(bytes))


@pytest.mark.slow
@pytest.mark.cold
def test_memory_is_bounded_by_the_queue_not_by_the_partition(sc, tmp_path):
    def main(args, ctx):
        feed, peak = ctx.get_data_feed(), 0
        for step, _ in enumerate(feed.batches(8)):
            if step < 20:
                time.sleep(0.1)  # A slow consumer.
            peak = max(peak, psutil.Process().memory_info().rss, psutil.Process().parent().memory_info().rss)
        return peak

    def rows(numbers):
        """Runs in the feeder, whose memory at the start is that of whatever tasks it has had before."""
        start = peak = psutil.Process().memory_info().rss
        for n in numbers:
            peak = max(peak, psutil.Process().memory_info().rss)
            yield np.full(200_000, n % 256, np.uint8)
        (tmp_path / "feeder").write_text(str(peak - start))

    report = TFCluster.run(sc, main, None, 2, queue_bytes=8 << 20).train(
        sc.range(5000, numSlices=1).mapPartitions(rows), 1
    )
    assert report.epochs[0].rows == 5000
    assert max(report.results) < 160 << 20  # Each has had 500 MB.
    assert int((tmp_path / "feeder").read_text()) < 100 << 20


def test_the_spark_context_is_the_users(spark, sc, monkeypatch):
    def slow(rows):
        time.sleep(3)
        return rows

    def stop_early(args, ctx):
        return len(next(ctx.get_data_feed().batches(4)))

    # With pytest's handlers there, `logging.basicConfig` would do nothing.
    monkeypatch.setattr(logging.root, "handlers", [])
    spark.range(1)  # A session's first use, whoever makes it, has Spark note its warehouse in the settings.
    settings, level = sc.getConf().getAll(), logging.root.level
    sc.setJobDescription("mine")
    with ThreadPoolExecutor(1) as thread:
        users_job = thread.submit(sc.parallelize(range(4), 1).mapPartitions(slow).sum)
        assert TFCluster.run(sc, stop_early, None, 2).train(sc.range(10**12), 5).results == [4, 4]
        assert users_job.result() == 6
    assert sc.getLocalProperty("spark.job.description") == "mine" and not sc.getJobTags()
    assert (sc.getConf().getAll(), logging.root.handlers, logging.root.level) == (settings, [], level)
    sc.setJobDescription(None)
    store = sc._jsc.sc().statusStore().jobsList(None)
    descriptions = {store.apply(n).description().toString() for n in range(min(store.size(), 5))}
    assert {"Some(tfos_feed: starting nodes)", "Some(tfos_feed: feeding epoch 1)"} <= descriptions


def test_sparks_python_workers_keep_their_settings(sc):
    feeders = sc.range(8, numSlices=8).map(lambda _: os.getpid())
    cluster = TFCluster.run(sc, lambda args, ctx: next(ctx.get_data_feed().batches(8)).tolist(), None, 1)
    [pids] = cluster.train(feeders, 1).results
    after = dict(feeders.map(lambda pid: (pid, gc.get_threshold())).collect())
    assert {after[pid] for pid in pids if pid in after} == {gc.get_threshold()}


@pytest.mark.connect
def test_two_clusters_at_once(sc):
    clusters = [TFCluster.run(sc, read_ids, {"batch_size": 8}, 2, queue_bytes=1) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        reports = list(threads.map(lambda c, n: c.train(ids(sc, n, 3), 2), clusters, [300, 501]))
    assert [ids_of(report.results, 1) for report in reports] == [list(range(300)), list(range(501))]


def test_a_worker_has_the_tasks_surroundings(sc, tmp_path):
    (tmp_path / "shipped.py").write_text("ANSWER = 42")
    (tmp_path / "note.txt").write_text("a file")
    sc.addPyFile(str(tmp_path / "shipped.py"))
    sc.addFile(str(tmp_path / "note.txt"))
    table = sc.broadcast({"a": 1})

    def main(args, ctx):
        import shipped
        from pyspark import SparkFiles

        list(ctx.get_data_feed().batches(2))
        with open(SparkFiles.get("note.txt")) as note:
            found = shipped.ANSWER, note.read(), table.value, os.environ["GIVEN"]
        return (
            found,
            {"tensorflow", "pandas"} & set(sys.modules),
            "PYTHON_WORKER_FACTORY_SECRET" in os.environ,
            os.environ["OMP_NUM_THREADS"],
            os.environ["KERAS_BACKEND"],
        )

    report = TFCluster.run(sc, main, None, 1, env={"GIVEN": "yes"}).train(sc.parallelize(range(4)))
    assert report.results == [
        ((42, "a file", {"a": 1}, "yes"), set(), False, str(len(os.sched_getaffinity(0))), "tensorflow")
    ]


@pytest.mark.slow
def test_slow_saving_after_the_last_epoch_is_never_killed(sc, tmp_path, caplog):
    def save_slowly(args, ctx):
        from leaks import wait_until

        list(ctx.get_data_feed().batches(4))
        return wait_until((tmp_path / "go on").exists, 60)

    cluster = TFCluster.run(sc, save_slowly, None, 1)
    report = cluster.train(sc.parallelize(range(8)), 1, feed_timeout=2)
    assert not report.finished and "save_slowly" in caplog.text
    (tmp_path / "go on").touch()
    assert cluster.shutdown() == [True]
    with pytest.raises(ClusterError, match="has been shut down"):
        cluster.train(sc.parallelize(range(8)))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"num_executors": 0}, ValueError),
        ({"num_executors": "2"}, TypeError),
        ({"num_ps": 2}, ValueError),
        ({"input_mode": 7}, ValueError),
        ({"queue_bytes": 0}, ValueError),
        ({"env": {"A": 1}}, TypeError),
        ({"env": {"TENSORFLOW_PORT": "x"}}, ValueError),
        ({"resume": True}, ValueError),
        ({"retry_on": 3}, TypeError),
        ({"map_fun": None}, TypeError),
        ({"sc": object()}, TypeError),
    ],
)
def test_wrong_arguments_raise_before_anything_starts(sc, arguments, error):
    with pytest.raises(error):
        TFCluster.run(**{"sc": sc, "map_fun": read_ids, "tf_args": None, "num_executors": 2, **arguments})


def test_wrong_arguments_to_train_leave_the_cluster_usable(sc):
    cluster, rdd = TFCluster.run(sc, read_ids, {"batch_size": 4}, 1), sc.parallelize(range(9))
    for arguments in [
        {"dataRDD": [1]},
        {"num_epochs": -1},
        {"feed_timeout": 0},
        {"qname": "x"},
        {"validation": 3},
    ]:
        with pytest.raises((TypeError, ValueError)):
            cluster.train(**{"dataRDD": rdd, **arguments})
    assert_exact(cluster.train(rdd), 9, 4, 1)
