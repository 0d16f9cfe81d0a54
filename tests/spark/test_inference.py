import os
import queue
import threading

import numpy as np
import pytest
from programs import first_time

from tfos_feed import ClusterError, DataError, FeedTimeoutError, TFCluster, WorkerError


def scorer(change):
    def main(args, ctx):
        feed, rows = ctx.get_data_feed(train_mode=False), 0
        while not feed.should_stop():
            batch = feed.next_batch(100)
            feed.batch_results(change(batch))
            rows += len(batch)
        return rows

    return main


def squares(batch):
    return [n * n for n in batch]


def test_one_result_per_row_in_order_under_retries_take_and_a_second_action(sc, tmp_path):
    def die_once(rows):
        for row in rows:
            if row == 9000 and first_time(tmp_path / "died"):
                os._exit(1)
            yield row

    rdd = sc.parallelize(range(20_000), 5).union(sc.parallelize([], 1)).mapPartitions(die_once)
    with TFCluster.run(sc, scorer(squares), None, 2) as cluster:
        results = cluster.inference(rdd)
        assert results.take(5) == [0, 1, 4, 9, 16]
        assert results.glom().collect() == rdd.glom().map(squares).collect() == results.glom().collect()
        assert all(cluster.shutdown())
    with pytest.raises(Exception, match=r"Run the action before shutdown\(\)"):
        results.count()
    with pytest.raises(ClusterError, match="has been shut down"):
        cluster.inference(rdd)


def test_batches_and_a_dataframe_work_too_and_a_worker_may_sit_it_out(spark):
    def main(args, ctx):
        feed = ctx.get_data_feed(train_mode=False)
        for batch in feed.batches(7, columns="id") if ctx.is_chief else ():
            feed.batch_results(batch + 1)

    with TFCluster.run(spark, main, None, 2) as cluster:
        assert cluster.inference(spark.range(50)).collect() == list(range(1, 51))


def test_inference_after_training_on_one_cluster(sc):
    with TFCluster.run(sc, scorer(squares), None, 2) as cluster:
        assert cluster.train(sc.parallelize(range(33), 2), 1).epochs[0].rows == 33
        assert cluster.inference(sc.parallelize([2, 3], 2)).collect() == [4, 9]


def test_batches_score_after_training_and_may_reuse_their_buffer(sc):
    def main(args, ctx):
        assert sum(map(len, ctx.get_data_feed().batches(4))) == 9
        feed, buffer = ctx.get_data_feed(train_mode=False), np.zeros((2, 1), int)
        for batch in feed.batches(2):
            buffer[: len(batch), 0] = batch
            feed.batch_results(buffer[: len(batch)])

    with TFCluster.run(sc, main, None, 1) as cluster:
        cluster.train(sc.parallelize(range(9)))
        assert cluster.inference(sc.parallelize(range(6), 1)).map(list).collect() == [[n] for n in range(6)]


def test_a_thread_may_read_ahead_of_the_results(sc):
    def main(args, ctx):
        feed, ahead = ctx.get_data_feed(False), queue.Queue()
        threading.Thread(
            target=lambda: [ahead.put(b) for b in iter(lambda: feed.next_batch(9), [])] + [ahead.put(None)]
        ).start()
        for batch in iter(ahead.get, None):
            feed.batch_results(squares(batch))

    with TFCluster.run(sc, main, None, 1) as cluster:
        assert cluster.inference(sc.parallelize(range(3000), 2)).collect() == squares(range(3000))


def test_large_results_come_back_in_small_chunks(sc):
    with TFCluster.run(
        sc, scorer(lambda batch: [np.full(100_000, len(batch), np.int32) for _ in batch]), None, 1
    ) as cluster:
        batch_sizes = (
            cluster.inference(sc.range(1000, numSlices=1)).map(lambda result: int(result[0])).collect()
        )
    assert len(batch_sizes) == 1000 and max(batch_sizes[200:]) <= 4


def broken(batch):
    raise ZeroDivisionError("in the model")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda batch: batch[:-1], DataError, "9 results for 10 rows"),
        (lambda batch: batch * 2, DataError, "20 results for 10 rows"),
        (broken, WorkerError, "(?s)in the model.*in broken"),
        (lambda batch: threading.Event().wait(), FeedTimeoutError, "(?s)Timeout in inference.*in <lambda>"),
    ],
    ids=["too few", "too many", "raises", "hangs"],
)
def test_a_workers_fault_fails_the_action_with_its_cause(sc, change, error, message):
    cluster = TFCluster.run(sc, scorer(change), None, 1)
    with pytest.raises(Exception, match=message):
        cluster.inference(sc.parallelize(range(10), 1), feed_timeout=3).collect()
    with pytest.raises(error, match=message):
        cluster.shutdown()
