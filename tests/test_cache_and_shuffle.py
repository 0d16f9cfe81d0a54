import os
import resource

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from programs import assert_exact, counting, read_ids

from tfos_feed import DataError, TFCluster, testing
from tfos_feed._worker.batches import shuffling


def blocks_of(sizes):
    return ([np.arange(sum(sizes[:n]), sum(sizes[: n + 1]))] for n in range(len(sizes)))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 60))
def test_a_shuffle_buffer_loses_no_row_and_looks_no_further_than_its_size(sizes, size):
    out = np.concatenate(
        [b[0] for b in shuffling.shuffled(blocks_of(sizes), lambda: [()], size, np.random.default_rng(0))]
    )
    assert sorted(out) == list(range(sum(sizes)))
    assert all(row < place + size for place, row in enumerate(out))


def test_memory_is_bounded_in_a_full_shuffle_of_objects(tmp_path):
    blocks = ([np.array([bytes([n]) * 1000] * 2, object)] for n in range(200))
    rng = np.random.default_rng(0)
    out = [
        block[0] for block in shuffling.fully_shuffled(blocks, lambda: [()], 400, 40_000, str(tmp_path), rng)
    ]
    assert (
        sorted(row[0] for rows in out for row in rows) == sorted([*range(200)] * 2)
        and max(map(len, out)) <= 20
    )


def test_a_full_shuffle_mixes_rows_that_do_not_fit_in_memory(tmp_path):
    rng = np.random.default_rng(0)
    blocks = list(
        shuffling.fully_shuffled(blocks_of([1000] * 20), lambda: [()], 20_000, 20_000, str(tmp_path), rng)
    )
    out = np.concatenate([block[0] for block in blocks])
    assert sorted(out) == list(range(20_000)) and max(block[0].nbytes for block in blocks) <= 20_000
    assert abs(np.corrcoef(out, np.arange(20_000))[0, 1]) < 0.03 and not os.listdir(tmp_path)


def test_a_seeded_shuffle_repeats_and_differs_in_each_epoch(no_leaks):
    options = {"batch_size": 10, "shuffle": 50, "seed": 3}
    first, again = (testing.run_in_process(read_ids, options, range(200), 2) for _ in range(2))
    assert first == again and first[0] != first[1]


def test_cached_epochs_need_no_job_and_are_fully_shuffled(sc, tmp_path):
    rdd = counting(sc.parallelize(range(4001), 3), tmp_path / "scans")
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


def test_validation_is_fed_once_even_in_mid_epoch(sc, tmp_path):
    def main(args, ctx):
        from programs import lockstep

        feed, batches, held_out = ctx.get_data_feed(), [], []
        for step, batch in enumerate(feed.batches(100)):
            batches.append(batch.tolist())
            if step % 30 == 20:
                held_out.append(np.concatenate(list(feed.validation.batches(2))).tolist())
            lockstep(ctx)
        return [batches, held_out]

    validation = counting(sc.parallelize(range(7), 2), tmp_path / "scans")
    report = TFCluster.run(sc, main, None, 2, queue_bytes=1).train(
        sc.parallelize(range(20_000), 4), 1, validation=validation
    )
    assert_exact(report, 20_000, 100, 1)
    assert [sorted(a + b) for a, b in zip(*(r[1] for r in report.results), strict=True)] == [
        list(range(7))
    ] * 3
    assert (tmp_path / "scans").read_text() == "xx"
