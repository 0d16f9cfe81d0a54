"""The shuffle buffer, and the full shuffle of cached rows."""

import os

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from programs import read_ids

from tfos_feed import testing
from tfos_feed._worker.batches import shuffling
from tfos_feed._worker.batches.shuffling import Space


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
        block[0]
        for block in shuffling.fully_shuffled(blocks, lambda: [()], 400, Space(40_000, str(tmp_path)), rng)
    ]
    assert (
        sorted(row[0] for rows in out for row in rows) == sorted([*range(200)] * 2)
        and max(map(len, out)) <= 20
    )


def test_a_full_shuffle_mixes_rows_that_do_not_fit_in_memory(tmp_path):
    rng = np.random.default_rng(0)
    blocks = list(
        shuffling.fully_shuffled(
            blocks_of([1000] * 20), lambda: [()], 20_000, Space(20_000, str(tmp_path)), rng
        )
    )
    out = np.concatenate([block[0] for block in blocks])
    assert sorted(out) == list(range(20_000)) and max(block[0].nbytes for block in blocks) <= 20_000
    assert abs(np.corrcoef(out, np.arange(20_000))[0, 1]) < 0.03 and not os.listdir(tmp_path)


@given(st.integers(0, 300), st.integers(1, 4), st.sampled_from([200, 100_000]))
def test_a_sort_gives_every_row_once_in_the_order_of_its_key(tmp_path_factory, rows, workers, memory):
    keys, space = range(7, 7 + rows * workers, workers), Space(memory, str(tmp_path_factory.getbasetemp()))
    stripes = np.array_split(np.random.default_rng(rows).permutation(keys).astype(int), 5)
    given = ([ids] for ids in stripes if len(ids))
    blocks = shuffling.by_last_column(given, lambda: [()], rows, range(7, keys.stop), space)
    assert [key for block in blocks for key in block[0]] == list(keys)


def test_a_seeded_shuffle_repeats_and_differs_in_each_epoch(no_leaks):
    options = {"batch_size": 10, "shuffle": 50, "seed": 3}
    first, again = (testing.run_in_process(read_ids, options, range(200), 2) for _ in range(2))
    assert first == again and first[0] != first[1]
