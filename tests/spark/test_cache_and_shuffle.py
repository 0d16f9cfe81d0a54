import os
import resource

import numpy as np
import pytest
from programs import assert_exact, counting, ids, ids_in, read_ids

from tfos_feed import DataError, TFCluster


@pytest.mark.connect
def test_cached_epochs_need_no_job_and_are_fully_shuffled(sc, tmp_path):
    rdd = counting(ids(sc, 4001, 3), tmp_path / "scans")
    cluster = TFCluster.run(sc, read_ids, {"batch_size": 50, "shuffle": 10, "seed": 1}, 2, queue_bytes=1)
    report = cluster.train(rdd, 3, cache=True)
    assert_exact(report, 4001, 50, 3)
    assert (tmp_path / "scans").read_text() == "xxx"
    _, second, third = report.results[0]
    assert second != third and max(second[0]) - min(second[0]) > 3000


def test_a_disk_that_takes_no_more_is_a_clear_error(sc):
    def main(args, ctx):
        resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (10_000, 10_000))
        return read_ids({"batch_size": 50}, ctx)

    with pytest.raises(DataError, match=r"Cannot write cached or validation rows.*spark\.local\.dir"):
        TFCluster.run(sc, main, None, 1).train(sc.parallelize(range(10_000), 1), 2, cache=True)


def test_validation_rows_outlast_a_terminated_feed(sc):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        before = [batch.tolist() for batch in feed.validation.batches(2)]
        feed.terminate()
        return before, [batch.tolist() for batch in feed.validation.batches(2)]

    cluster = TFCluster.run(sc, main, None, 1)
    report = cluster.train(sc.parallelize(range(9)), validation=sc.parallelize(range(3), 1))
    assert report.results == [([[0, 1], [2]],) * 2]


@pytest.mark.connect
def test_validation_is_fed_once_even_in_mid_epoch(sc, tmp_path):
    def main(args, ctx):
        from programs import lockstep

        feed, batches, held_out = ctx.get_data_feed(), [], []
        for step, batch in enumerate(feed.batches(100)):
            batches.append(ids_in(batch).tolist())
            if step % 30 == 20:
                held_out.append(np.concatenate(list(map(ids_in, feed.validation.batches(2)))).tolist())
            lockstep(ctx)
        return [batches, held_out]

    validation = counting(ids(sc, 7), tmp_path / "scans")
    report = TFCluster.run(sc, main, None, 2, queue_bytes=1).train(
        ids(sc, 20_000, 4), 1, validation=validation
    )
    assert_exact(report, 20_000, 100, 1)
    assert [sorted(a + b) for a, b in zip(*(r[1] for r in report.results), strict=True)] == [
        list(range(7))
    ] * 3
    assert (tmp_path / "scans").read_text() == "xx"
