"""Promise 12: the order of a shuffle, and the rest of an epoch after any interruption."""

import decimal
import itertools
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfos_feed._core import dealing, permutation, row_sets
from tfos_feed._core.checkpoint import Manifest, NewerFormatError, Rest
from tfos_feed._core.inputs import Input, Numbered
from tfos_feed._core.messages import ColumnSpec, Deal, PartitionDigest, ShuffleKey, Terms
from tfos_feed._feeder.numbering import Numbering
from tfos_feed._worker.passes.trail import Trail, Trained

TOTALS = st.integers(1, 300) | st.sampled_from([65_536, 65_537, 100_003, 131_072])


@given(TOTALS, st.integers(0, 2**64), st.integers(0, 9), st.integers(0, 5))
def test_every_row_gets_a_place_of_its_own_and_a_cached_one_stays_with_its_worker(
    total, entropy, epoch, lanes
):
    numbers = np.arange(total)
    first, later = (
        permutation.places(ShuffleKey(entropy, 0, *how), total, numbers) for how in [(), (epoch, lanes)]
    )
    assert (np.sort(first) == numbers).all() and (np.sort(later) == numbers).all()
    assert not lanes or (first % lanes == later % lanes).all()
    assert (
        permutation.places(ShuffleKey(entropy, 0), total, numbers[total // 2 :]) == first[total // 2 :]
    ).all()


def test_the_places_are_those_that_checkpoints_have_been_written_with():
    cases = [(ShuffleKey(1, 0), 1000), (ShuffleKey(1, 2), 10**12), (ShuffleKey(1, 0, 3, 2), 1000)]
    assert [permutation.places(shuffle, total, np.arange(3)).tolist() for shuffle, total in cases] == [
        [34, 715, 92],
        [686014746653, 416378818486, 983308237290],
        [446, 917, 270],
    ]


def test_all_orders_of_a_few_rows_are_equally_likely():
    seen = Counter(tuple(permutation.places(ShuffleKey(7, epoch), 4, np.arange(4))) for epoch in range(4800))
    assert len(seen) == 24 and sum((count - 200) ** 2 / 200 for count in seen.values()) < 50  # p = 0.001


@pytest.mark.parametrize("total", [70_000, 1 << 17, 1_000_003])
def test_a_rows_place_says_nothing_of_its_neighbours_its_worker_or_the_next_epoch(total):
    numbers = np.arange(total)
    first, second = (permutation.places(ShuffleKey(0, epoch), total, numbers) for epoch in range(2))
    coarse = [
        each * 16 // total for each in (numbers, first, second, np.roll(first, 1), np.roll(first, 1024))
    ]
    pairs = [
        *itertools.combinations(coarse, 2),
        (numbers % 16, first % 16),
        (first % 16, np.roll(first, 1) % 16),
    ]
    for one, other in pairs:
        counts = np.bincount(16 * one + other, minlength=256)
        assert ((counts - total / 256) ** 2 / (total / 256)).sum() < 330  # p = 0.00001


def shares_of(partitions, numbered, rng):
    """Each worker's (id, row) pairs, from feeders that run in any order."""
    while True:
        numbered.start_run()
        workers, lengths = numbered.workers, [0] * len(partitions)
        shares, ledger = [[] for _ in range(workers)], dealing.Ledger(workers)
        for number in rng.sample(range(len(partitions)), len(partitions)):
            terms = numbered.terms(number)
            numbering = Numbering(
                terms, number, lambda mark, changed, n=number: numbered.input.see(n, mark, changed)
            )
            rows = list(numbering.rows(partitions[number], ColumnSpec()))
            ids, lengths[number] = numbering.ids(len(rows)), numbering.mark.rows
            ranks = permutation.ranks(ids, terms.skip, workers)
            if not numbered.by_place:
                ranks, cursor = np.arange(len(rows)) % workers, ledger.tail(number, len(rows))
                tail = len(rows) - len(rows) % workers
                ranks[tail:] = (ranks[tail:] + cursor) % workers
            for rank, share in enumerate(shares):
                share += [(ids[at], rows[at]) for at in np.flatnonzero(ranks == rank)]
        if numbered.has_dealt(lengths):
            return [sorted(share) if numbered.by_place else rng.sample(share, len(share)) for share in shares]


@given(
    st.lists(st.integers(0, 60), min_size=1, max_size=6),
    st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 6]), st.integers(0, 4), st.integers(0, 5)), min_size=1, max_size=4
    ),
    st.sampled_from([None, ShuffleKey(5, 0), ShuffleKey(5, 0, 2, 3)]),
    st.randoms(use_true_random=False),
)
def test_every_row_once_after_any_interruptions_on_any_numbers_of_workers(lengths, attempts, shuffle, rng):
    ends = list(itertools.accumulate([*lengths, 13], initial=0))
    partitions, rest, batches = [range(*pair) for pair in itertools.pairwise(ends)], None, []
    for workers, steps, ahead in [*attempts, (rng.choice([1, 2, 3, 6]), None, 0)]:
        deal, size = Deal(shuffle, resumes=rest is not None), 6 // workers
        numbered = Numbered(deal, Input(), rest, workers)
        shares, places = shares_of(partitions, numbered, rng), []
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        steps = (
            -(-len(max(shares, key=len)) // size)
            if steps is None
            else min(steps, len(shares[-1]) // size - 2)
        )
        batches += [sorted(row for s in shares for _, row in s[n * size :][:size]) for n in range(steps)]
        for share in shares if steps > 0 else ():
            (trail := Trail()).begin(Trained(1, 0, deal.resumes, size, shuffle, numbered.skip))
            for start in range(0, min(len(share), (steps + ahead) * size), size):
                trail.hand_out(np.array([each for each, _ in share[start:][:size]]), False)
            for _ in range(steps):
                trail.step()
            places.append(trail.tell())
        if places and all(places):
            done = rest.done if rest else {}
            for place in places:
                done = row_sets.union(done, place.done)
            rest = Rest(
                shuffle,
                numbered.skip + sum(p.rows for p in places),
                done,
                None,
                numbered.input.marks,
                True,
                6,
            )
            rest = Manifest.from_json(Manifest(0, "", "", 0, 0, 1, rest).to_json().encode()).rest
    assert sorted(itertools.chain(*batches)) == list(range(ends[-1]))
    if shuffle:
        undisturbed = np.argsort(permutation.places(shuffle, ends[-1], np.arange(ends[-1]))).tolist()
        assert batches == [sorted(undisturbed[start : start + 6]) for start in range(0, ends[-1], 6)]


def test_steps_belong_to_the_older_pass_while_tf_data_has_run_on_into_the_next():
    trail = Trail()
    for number in range(3):  # The first is only looked at.
        trail.begin(Trained(number, number, False, 1))
        trail.hand_out(np.array([0]), False)
        if number == 1:
            trail.step()
            trail.hand_out(np.array([1]), False)
            trail.hand_out(np.array([2]), True)
    told = [
        (place.number, place.rows, place.finished)
        for _ in range(3)
        for place in [trail.step() or trail.tell()]
    ]
    assert told == [(1, 2, False), (1, 3, True), (2, 1, False)]


def marks_of(rows, expected):
    told = []
    numbering = Numbering(Terms(True, expected), 0, lambda *news: told.append(news))
    assert list(numbering.rows(rows, ColumnSpec())) == rows
    numbering.end()
    return told


@given(st.integers(1, 3000), st.data())
def test_any_change_in_the_rows_that_were_seen_is_noticed(count, data):
    rows = [(n, "text " * 30) for n in range(count)]
    mark, _ = data.draw(st.sampled_from(marks_of(rows, PartitionDigest())))
    at = data.draw(st.integers(0, mark.rows - 1))
    assert not marks_of([(n, "".join(text)) for n, text in rows], mark)[-1][1]
    for other in [*rows[:at], (-1, rows[0][1]), *rows[at + 1 :]], rows[:at] + rows[at + 1 :], rows[:at]:
        assert marks_of(other, mark)[-1][1]
    assert not mark.is_last or marks_of([*rows, rows[0]], mark)[-1][1]


def test_only_a_manifest_that_cannot_be_parsed_is_damaged():
    text = Manifest(1, "a", "b", 0, 1, 5, Rest(None, 0, row_sets.of(np.arange(9)), 1, {}, True, 6)).to_json()
    assert Manifest.from_json(text.encode()).moment == (1, 5)
    for damaged in "", "[]", text[:-9], text.replace('"cursor"', '"c"'), text.replace('"0": "e', '"0": "f'):
        assert Manifest.from_json(damaged.encode()) is None
    with pytest.raises(NewerFormatError):
        Manifest.from_json(b'{"format": 4}')


TABLE = pa.table(
    {
        "id": pa.array(range(12)),
        "flag": [True, False, None] * 4,
        "name": ["", "é", None, "abc"] * 3,
        "items": pa.array([[1.5, None], [], None] * 4, pa.list_(pa.float32())),
        "inner": [{"a": 1, "b": ["x"]}, None, {"a": None, "b": []}] * 4,
        "map": pa.array([[("k", 1)], None, []] * 4, pa.map_(pa.string(), pa.int32())),
        "price": pa.array([decimal.Decimal("1.25"), None] * 6, pa.decimal128(9, 2)),
    }
)


def arrow_marks(table, cuts, expected):
    told, bounds = [], [0, *sorted(cuts), len(table)]
    numbering = Numbering(Terms(True, expected), 0, lambda *news: told.append(news))
    parts = (table.slice(start, stop - start) for start, stop in itertools.pairwise(bounds))
    list(numbering.batches(batch for part in parts for batch in part.to_batches()))
    return told


@given(st.lists(st.integers(0, 12)), st.lists(st.integers(0, 12)), st.data())
def test_marks_depend_on_the_values_and_not_on_arrows_batches(cuts, other_cuts, data):
    mark, _ = data.draw(st.sampled_from(arrow_marks(TABLE, cuts, PartitionDigest())))
    assert not arrow_marks(TABLE, other_cuts, mark)[-1][1]
    name = data.draw(st.sampled_from(TABLE.column_names))
    moved = TABLE.set_column(TABLE.column_names.index(name), name, TABLE[name].take([*range(1, 12), 0]))
    assert arrow_marks(moved, other_cuts, mark)[-1][1]
    assert not arrow_marks(moved, other_cuts, PartitionDigest(mark.rows, None))[-1][1]


def test_the_checksums_that_checkpoints_hold_never_change():
    rows = [{"id": n, "x": np.float32([n, 1]), "words": ["a"] * (n % 3), "raw": b"\xff"} for n in range(999)]
    assert (
        arrow_marks(TABLE, [], PartitionDigest())[-1][0].checksum,
        marks_of(rows, PartitionDigest())[-1][0].checksum,
    ) == (
        4243910868,
        1927691195,
    )
