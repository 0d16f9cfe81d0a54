"""The compiled loops give what the package gives without them."""

import itertools
import os
import random
import shutil
import sys
import sysconfig
from collections import namedtuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.sql import Row

from tfos_feed import DataError
from tfos_feed._columns import arrays, compiled, from_rows, packing
from tfos_feed._columns.layouts import Ragged, offsets_for
from tfos_feed._columns.packer import Packer
from tfos_feed._columns.request import Request
from tfos_feed._columns.shaping import Shaper
from tfos_feed._core import dealing, nest
from tfos_feed._core.messages import ColumnSpec
from tfos_feed._feeder import chunks
from tfos_feed._wire.shared_memory import Room

CAN_COMPILE = shutil.which(sysconfig.get_config_var("CC").split()[0]) and os.path.exists(
    f"{sysconfig.get_path('include')}/Python.h"
)
# Where there is a compiler, a build that has failed must not go unnoticed.
pytestmark = pytest.mark.skipif(not (compiled.speedups or CAN_COMPILE), reason="There is no C compiler.")

Pair = namedtuple("Pair", "a b")
VALUES = {
    "float": lambda n: n / 8,
    "int": lambda n: (-7) ** (n % 22),
    "pixels": lambda n: [n % 256, 0, 255],
    "ids": lambda n: [n, -1, 1 << 40],
    "matrix": lambda n: [[n / 2, 1.0], [2.0, 3.0]],
    "array": lambda n: np.full((2, 3), n % 100, np.uint8),
    "arrays": lambda n: [np.full(2, n, np.float32)] * 2,
    "scalar": lambda n: np.float32(n),
    "record": lambda n: (n, {"x": n / 4}),
}
ROWS = {
    "tuple": lambda a, b: (a, b),
    "dict": lambda a, b: {"a": a, "b": b},
    "Row": lambda a, b: Row(a=a, b=b),
    "namedtuple": Pair,
    "list": lambda a, b: [a, [b]],
    "alone": lambda a, b: a,
}
ODD_VALUES = [
    *(None, True, 3, 0.5, 1 << 63, "text", np.float64(0.1), np.int32(1), (1, {"y": 0.5}), (1, {"x": 0.5}, 2)),
    *([], [1, 2], [1, 2, 256], [1, 2, -1], [1, 2, 0.5], [1, None, 2], [1, 2, 3, 4], [[0.5], [0.5, 1.0, 2.0]]),
    *(
        np.full((3, 2), 1, np.uint8),
        np.full((2, 3), -1, np.int8),
        np.arange(6, dtype=np.uint8).reshape(3, 2).T,
    ),
    *([np.ones(2, np.int32)] * 2, [np.ones(2, ">f4")] * 2, np.ma.masked_equal(np.ones((2, 3), np.uint8), 1)),
]
ODD_ROWS = [
    lambda a, b: Row(b=b, a=a),
    lambda a, b: {"b": b, "a": a},
    lambda a, b: (a, b, b),
    lambda a, b: None,
]


def described(column):
    if isinstance(column, np.ndarray) and column.dtype == object:
        return list(map(described, column))
    return (column.dtype, column.shape, column.tolist()) if isinstance(column, np.ndarray) else column


def packed(rows, form=ColumnSpec()):  # noqa: B008
    """By a packer for rows like the first."""
    packer = Packer.like(rows[0], from_rows.convert(rows[:1], form))
    count, columns, beyond = packer.pack(iter(rows), len(rows), 1)
    return count, packing.unpacked(columns), beyond


def columns_of(content):
    return nest.transform(lambda _, column: described(column), content)


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("value", VALUES)
def test_rows_that_are_alike_are_all_packed_as_they_are_converted(row, value):
    rows = [ROWS[row](n if row == "list" else VALUES[value](n), VALUES[value](n + 1)) for n in range(30)]
    if (row, value) == ("list", "record"):  # A list of records is taken apart into an array for each field.
        assert Packer.like(rows[0], from_rows.convert(rows, ColumnSpec())) is None
        return
    count, columns, beyond = packed(rows)
    assert (count, beyond) == (30, [])
    assert columns_of(columns) == columns_of(from_rows.convert(rows, ColumnSpec()))


def test_columns_that_are_not_chosen_may_hold_anything():
    rows = [Row(a=n, text="x" * n, b=[n / 2]) for n in range(5)]
    count, columns, _ = packed(rows, form := Request(1, ("b", "a")).form("train"))
    assert count == 5 and columns_of(columns) == columns_of(from_rows.convert(rows, form))


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize("value", VALUES)
def test_a_row_of_another_form_is_left_over_or_packed_as_it_is_converted(row, value):
    usual, left_over = VALUES[value](1), 0
    first = ROWS[row](1 if row == "list" else usual, 1)
    for odd in [*(ROWS[row](odd, 1) for odd in ODD_VALUES), *(odd(usual, 1) for odd in ODD_ROWS)]:
        count, columns, beyond = packed([first, odd])
        assert columns_of(columns) == columns_of(from_rows.convert([first, odd][:count], ColumnSpec()))
        assert list(map(id, beyond)) == [id(odd)][: 2 - count]
        left_over += len(beyond)
    assert left_over > len(ODD_VALUES) // 2


def shares_of(rows, workers, chunk_bytes):
    shares = [[] for _ in range(workers)]
    try:
        for chunk in chunks.of_rows(rows, ColumnSpec(), workers, chunk_bytes):
            assert chunk.last or chunk.rows % workers == 0
            for rank, share in enumerate(shares):
                count, payload = chunk.stripe(*dealing.stripe(chunk.rows, rank, workers, 0), Room())
                share += [payload.open()] if count else []
        blocks = [list(Shaper(Request(1)).blocks(share)) for share in shares]
        return [
            [described(arrays.plain(arrays.concat(c, ()))) for c in zip(*own, strict=True)] for own in blocks
        ]
    except DataError:
        return DataError


@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(4, 200), st.sampled_from([1, 300, 2000]))
@settings(max_examples=300)
def test_workers_get_the_same_rows_with_the_packer_as_without(seed, workers, count, chunk_bytes):
    rng = random.Random(seed)
    row, value = rng.choice(list(ROWS.values())), rng.choice(list(VALUES.values()))
    rows = [row(value(n), n) for n in range(count)]
    for place in rng.sample(range(count), rng.randrange(3)):
        rows[place] = row(rng.choice(ODD_VALUES), place)
    with_it = shares_of(rows, workers, chunk_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "speedups", None)
        assert shares_of(rows, workers, chunk_bytes) == with_it


def test_the_packer_takes_over_again_after_a_row_of_another_form(monkeypatch):
    converted, convert = [], from_rows.convert
    monkeypatch.setattr(
        from_rows, "convert", lambda rows, form: converted.extend(rows) or convert(rows, form)
    )
    rows = [(n if n == 5000 else n / 2,) for n in range(10_000)]
    made = list(chunks.of_rows(rows, ColumnSpec(), 2, 1600))
    assert sum(chunk.rows for chunk in made) == 10_000 and max(chunk.rows for chunk in made) <= 150
    assert rows[5000] in converted and len(converted) <= 300


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_what_the_input_raises_passes_through_the_packer(error):
    def rows():
        yield from range(1000)
        raise error

    with pytest.raises(error):
        list(chunks.of_rows(rows(), ColumnSpec(), 2, 160))


def test_nothing_keeps_a_row_or_the_items_of_a_view_alive():
    row, odd, items = {"a": [np.ones(2)], "b": (1.5,)}, {"a": [np.ones(3)], "b": (1.5,)}, np.arange(5)
    watched = [row, row["a"], row["a"][0], row["b"], odd, odd["a"][0], items, items.dtype]
    packed([row, row, odd])
    before = list(map(sys.getrefcount, watched))
    for _ in range(50):
        packed([row, row, odd])
        arrays.plain(Ragged(np.array([0, 2, 5]), items))
    assert list(map(sys.getrefcount, watched)) == before


@given(st.lists(st.integers(0, 4), max_size=6), st.sampled_from(["i1", "f8", "O", "M8[s]"]), st.booleans())
def test_views_are_the_slices_of_their_items(lengths, dtype, writeable):
    offsets = offsets_for(np.array(lengths, np.int64))
    items = np.arange(offsets[-1] * 4).astype(dtype).reshape(-1, 4)[:, ::2]
    items.flags.writeable = writeable
    views = compiled.speedups.views(items, offsets)
    assert described(views) == [described(items[a : a + n]) for a, n in zip(offsets, lengths, strict=False)]
    assert all(view.flags.writeable == writeable for view in views)


@pytest.mark.parametrize("offsets", [[0, 6], [-1, 2], [3, 2]])
def test_offsets_beyond_the_items_are_refused(offsets):
    items, offsets, first = np.zeros(5, np.uint8), np.array(offsets), np.array([0])
    for call in [
        lambda: compiled.speedups.views(items, offsets),
        lambda: compiled.speedups.gather([(offsets, items, first)], np.empty(6, np.uint8)),
        lambda: compiled.speedups.gather([(np.array([0, 5]), items, offsets)], np.empty(10, np.uint8)),
        lambda: compiled.speedups.measure([(np.array([0, 5]), items, offsets)], np.zeros(3, np.int32)),
        lambda: compiled.speedups.measure([(offsets, items, slice(None))], np.zeros(2, np.int32)),
        lambda: compiled.speedups.spread(items, offsets, np.empty((2, 2), np.uint8)),
    ]:
        with pytest.raises(ValueError, match="offsets"):
            call()


@given(
    st.integers(0, 2**32),
    st.sampled_from([3, 40, 3000]),
    st.sampled_from(["u1", "f8"]),
    st.lists(st.slices(12) | st.lists(st.integers(0, 11)).map(lambda rows: np.array(rows, int)), max_size=4),
)
def test_rows_are_gathered_and_nothing_else_is_written(seed, longest, dtype, chosen):
    rng, pieces, rows = np.random.default_rng(seed), [], []
    for place in chosen:
        offsets = offsets_for(rng.integers(longest, size=12)).astype(rng.choice(["i4", "i8"]))
        values = rng.integers(1, 256, offsets[-1]).astype(dtype)
        pieces.append((offsets, values, place))
        rows += [values[offsets[n] : offsets[n + 1]] for n in np.arange(12)[place]]
    expected, start = np.concatenate([np.empty(0, dtype), *rows]), rng.integers(70)
    ends, memory = np.full(len(rows) + 1, 9, rng.choice(["i4", "i8"])), np.zeros(len(expected) + 150, dtype)
    compiled.speedups.measure(pieces, ends)
    assert ends.tolist() == [0, *itertools.accumulate(map(len, rows))]
    compiled.speedups.gather(pieces, memory[start:][: len(expected)])
    assert memory.tolist() == [0] * start + expected.tolist() + [0] * (150 - start)
