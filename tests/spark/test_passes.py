"""Promises 1, 5 and 8 where a pass meets a retry, or another job."""

import gc
import itertools
import logging
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from leaks import wait_until
from programs import (
    assert_exact,
    counting,
    first_time,
    ids,
    ids_in,
    lockstep,
    over_connect,
    read_ids,
    through,
)
from pyspark.sql import functions

from tfos_feed import DataError, TFCluster


@pytest.mark.parametrize(
    "way", [pytest.param("a DataFrame", marks=pytest.mark.connect), "its RDD", "sorted in Python"]
)
def test_every_row_once_when_a_task_fails_upstream_of_the_feeder(spark, tmp_path, way):
    def flaky(n):
        if n == 65_000 and first_time(f"{tmp_path}/failed"):
            raise OSError("a read error that passes")
        return n

    rows = spark.range(100_000, numPartitions=1).select(functions.udf(flaky, "long")("id").alias("id"))
    if way != "a DataFrame":
        rows = rows.rdd.mapPartitions(lambda part: sorted(part, reverse=True) if "sorted" in way else part)
    report = TFCluster.run(spark, read_ids, {"batch_size": 500, "columns": "id"}, 2).train(rows, 1)
    assert_exact(report, 100_000, 500, 1)
    assert (tmp_path / "failed").exists()


def interrupted_reading(errand, ctx):
    feed, batches = ctx.get_data_feed(), []
    for step, batch in enumerate(feed.batches(100, columns="id")):
        batches.append(batch.tolist())
        if step in (20, 60):
            errand(ctx, feed)
        lockstep(ctx)
    return [batches]


ERRANDS = {
    "validation": lambda ctx, feed: list(feed.validation.batches(2)),
    "a job in on_report": lambda ctx, feed: ctx.report({}),
}


@pytest.mark.parametrize(
    "frame", [False, pytest.param(True, marks=pytest.mark.connect)], ids=["RDD", "DataFrame"]
)
@pytest.mark.parametrize("errand", ERRANDS)
def test_every_row_once_and_no_partition_twice_when_a_pass_gives_way(
    spark, sc, tmp_path, caplog, errand, frame
):
    caplog.set_level(logging.DEBUG, "tfos_feed")
    in_any_order = through(
        ids(spark if frame else sc, 60_000, 6),
        lambda rows: np.random.default_rng().permutation(list(rows)).tolist(),
    )
    rows = counting(in_any_order, tmp_path / "scans")
    report = TFCluster.run(spark, interrupted_reading, ERRANDS[errand], 2, queue_bytes=4096).train(
        rows if frame else rows.map(lambda n: {"id": n}),
        1,
        feed_timeout=20,
        validation=ids(sc, 7),
        on_report=lambda node, values: len(ids(sc, 3).collect()) == 3,
    )
    assert_exact(report, 60_000, 100, 1)
    # Spark Connect has no job on only some partitions, so it begins the two that were finishing again, in vain.
    again = 2 * caplog.text.count("Pass 1 pauses") if over_connect() else 0
    assert (tmp_path / "scans").read_text() == "x" * (6 + again)
    for decision in (
        "worker:1 is admitted",
        "Pass 1 opens",
        "Pass 1 gives way",
        "Pass 1 pauses",
        "as an epoch",
    ):
        assert decision in caplog.text


@pytest.mark.parametrize("steps", [10, 30], ids=["a look", "more than a look"])
def test_workers_may_score_with_a_pass_still_open(sc, steps):
    def main(args, ctx):
        batches = ctx.get_data_feed().batches(32)
        list(itertools.islice(batches, steps))
        if steps == 10:
            batches.close()
        scoring = ctx.get_data_feed(train_mode=False)
        for batch in scoring.batches(32):
            scoring.batch_results(batch * 2)

    with TFCluster.run(sc, main, None, 2, queue_bytes=4096) as cluster:
        cluster.train(sc.range(10**12 if steps == 10 else 100_000, numSlices=4), 1)
        assert cluster.inference(sc.range(10)).collect() == list(range(0, 20, 2))


@pytest.mark.connect
def test_the_spark_context_is_the_users_also_while_a_slow_model_trains(sc, scratch, tmp_path):
    def main(args, ctx):
        for step, batch in enumerate(ctx.get_data_feed().batches(100)):
            if step == 20:
                (tmp_path / "training").touch()
                wait_until((tmp_path / "counted").exists, 60)
            yield ids_in(batch).tolist()

    cluster = TFCluster.run(sc, lambda args, ctx: [list(main(args, ctx))], None, 1, queue_bytes=4096)
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(cluster.train, ids(sc, 80_000, 4), 1)
        wait_until((tmp_path / "training").exists, 60)
        assert len(ids(sc, 5).collect()) == 5
        assert list(Path(scratch).rglob("stripe-*"))
        (tmp_path / "counted").touch()
        assert_exact(training.result(), 80_000, 100, 1)


@pytest.mark.slow
def test_a_partition_that_is_too_large_to_give_way_is_a_clear_error(sc):
    rows = sc.range(10**12, numSlices=4).map(lambda n: {"id": np.zeros(20_000, np.uint8)})

    def main(args, ctx):
        feed = ctx.get_data_feed()
        for step, _ in enumerate(feed.batches(8)):
            if step == 20:
                list(feed.validation.batches(1))

    with pytest.raises(DataError, match=r"more than 1,024 MiB of a node's disk\. Use smaller partitions"):
        TFCluster.run(sc, main, None, 1, queue_bytes=4 << 20).train(rows, validation=sc.range(3))


def test_looks_at_other_columns_leave_a_worker_in_the_same_pass_as_the_others(sc, tmp_path):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        if ctx.is_chief:
            next(feed.batches(4, columns=0))
            lockstep(ctx)
            next(feed.batches(4, columns=1))
            return read_ids({"batch_size": 100, "columns": 0}, ctx)
        batches = feed.batches(100, columns=0)
        first = [next(batches).tolist()]
        lockstep(ctx), lockstep(ctx)
        return [first + [(batch.tolist(), lockstep(ctx))[0] for batch in batches]]

    rows = sc.range(4000, numSlices=3).mapPartitions(
        lambda rows: np.random.default_rng().permutation(list(rows)).tolist()
    )
    assert_exact(TFCluster.run(sc, main, None, 2).train(rows.map(lambda n: (n, n)), 1), 4000, 100, 1)


def test_an_input_is_let_go_when_its_call_is_over(spark):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        while feed.next_round():
            list(feed.batches(4)), list(feed.validation.batches(4))

    def still_held():
        gc.collect()
        return [number for number, each in enumerate(inputs) if each()]

    inputs = []
    with TFCluster.run(spark, main, None, 2) as cluster:
        for make in spark.range, spark.sparkContext.range, spark.range:
            rows, held_out = make(9), make(5)
            inputs += weakref.ref(rows), weakref.ref(held_out)
            cluster.train(rows, validation=held_out)
        del rows, held_out
        assert still_held() == [4, 5]  # The workers may read the last call's rows until they return.
    assert still_held() == []


@pytest.mark.slow
def test_an_upload_is_excused_from_the_feed_timeout(sc, tmp_path, monkeypatch):
    from tfos_feed._driver.storage.publication import Publication

    def main(args, ctx):
        for step, _ in enumerate(ctx.get_data_feed().batches(4)):
            if step == 1:
                with ctx.output_dir(tmp_path) as folder:
                    Path(folder, "model").touch()
        return step

    commit = Publication.commit
    monkeypatch.setattr(Publication, "commit", lambda self: (time.sleep(4), commit(self)))
    assert TFCluster.run(sc, main, None, 1).train(sc.range(40), feed_timeout=2).results == [9]
    assert (tmp_path / "model").exists()
