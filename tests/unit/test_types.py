"""Promise 10: values arrive as they were sent, or a DataError names the column and the cause."""

import datetime as dt
import itertools
import math
from collections import namedtuple
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row
from values import same, unbatch

from tfos_feed import DataError, testing
from tfos_feed._columns import arrays, from_arrow, from_rows
from tfos_feed._columns.request import Request
from tfos_feed._columns.shaping import Shaper
from tfos_feed._core import dealing
from tfos_feed._core.messages import ColumnSpec
from tfos_feed._core.options import ClusterOptions
from tfos_feed._core.steps import plan
from tfos_feed._feeder import chunks
from tfos_feed._wire.shared_memory import Room
from tfos_feed._worker.batches import batching


def deliver(source, batch_size, **options):
    """Through a feeder's chunks and a worker's batcher, for one worker."""
    shaper = Shaper(Request(batch_size, **options))
    stripes = [chunk.stripe(*dealing.stripe(chunk.rows, 0, 1, 0), Room()) for chunk in source]
    blocks = shaper.blocks(payload.open() for rows, payload in stripes if rows)
    totals = [sum(rows for rows, _ in stripes)]
    made = batching.bundles(
        blocks,
        lambda: shaper.paths,
        batch_size,
        False,
        lambda: plan(totals, 0, batch_size, False),
        shaper.batch_bytes,
    )
    return [
        row for bundle, count, _ in made for batch in shaper.batches(bundle, count) for row in unbatch(batch)
    ]


SCALARS = [
    (st.booleans(), pa.bool_()),
    (st.integers(-128, 127), pa.int8()),
    (st.integers(-(2**63), 2**63 - 1), pa.int64()),
    (st.floats(width=32), pa.float32()),
    (st.floats(), pa.float64()),
    (st.text(), pa.string()),
    (st.binary(), pa.binary()),
    (st.dates(), pa.date32()),
    (st.datetimes(), pa.timestamp("us")),
    (st.decimals(-(10**19), 10**19, places=6), pa.decimal128(38, 6)),
]
ONLY_IN_PYTHON = [(st.integers(-(2**70), 2**70) | st.floats(), None), (st.integers(0, 300), None)]


def array_of(kind, length=None):
    values, arrow = kind
    return st.lists(values, min_size=length or 0, max_size=length or 3), arrow and pa.list_(arrow)


def kinds(scalars):
    leaves = st.recursive(
        st.sampled_from(scalars),
        lambda inner: st.builds(array_of, inner, st.sampled_from([None, 2])),
        max_leaves=3,
    )

    def struct(a, b):
        return st.fixed_dictionaries({"a": a[0], "b": b[0]}), a[1] and b[1] and pa.struct(
            [("a", a[1]), ("b", b[1])]
        )

    return leaves | st.builds(struct, leaves, leaves)


@given(kinds(SCALARS + ONLY_IN_PYTHON), st.integers(1, 5), st.sampled_from([1, 60, 1 << 20]), st.data())
def test_values_arrive_as_they_were_sent_from_an_rdd(kind, batch_size, chunk_bytes, data):
    rows = [{"x": value} for value in data.draw(st.lists(kind[0], min_size=1, max_size=12))]
    assert same(rows, deliver(chunks.of_rows(rows, ColumnSpec(), 1, chunk_bytes), batch_size))


@given(kinds(SCALARS), st.integers(1, 5), st.sampled_from([1, 60, 1 << 20]), st.data())
def test_values_arrive_as_they_were_sent_from_a_dataframe(kind, batch_size, chunk_bytes, data):
    values = data.draw(st.lists(kind[0], min_size=1, max_size=12))
    arrow = pa.table({"x": pa.array(values, kind[1])}).to_batches(max_chunksize=5)
    assert same(
        [{"x": v} for v in values],
        deliver(chunks.of_arrow(arrow, ["x"], ColumnSpec(), 1, chunk_bytes), batch_size),
    )


@given(
    st.lists(
        st.tuples(st.floats() | st.integers(-9, 9), st.integers(-(2**33), 2**33) | st.booleans()), min_size=1
    )
)
def test_values_arrive_as_they_were_sent_in_tuples_of_numbers(rows):
    assert same(rows, deliver(chunks.of_rows(rows, ColumnSpec(), 1, 1 << 20), 4))


@given(
    st.lists(st.tuples(st.sampled_from([0, 1.5, 2**70, True]), st.integers(1, 700)), min_size=1, max_size=5),
    st.sampled_from([lambda v: v, lambda v: (v, 1), lambda v: {"x": [v] * (1 + (v == 0))}]),
)
@settings(max_examples=40)
def test_values_arrive_as_they_were_sent_when_their_kind_changes_within_a_chunk(runs, row):
    rows = [row(value) for value, count in runs for _ in range(count)]
    assert same(rows, deliver(chunks.of_rows(rows, ColumnSpec(), 1, 1 << 20), 300))


@given(
    st.lists(st.binary(min_size=2, max_size=2), min_size=3) | st.lists(st.binary(), min_size=3),
    st.sampled_from([pa.binary(), pa.large_binary()]),
    st.integers(1, 3),
)
def test_values_arrive_as_they_were_sent_in_stripes_of_binary(values, kind, workers):
    arrow = pa.table({"x": pa.array(values, kind)}).to_batches(max_chunksize=7)
    got = [[] for _ in range(workers)]
    for chunk in chunks.of_arrow(arrow, ["x"], ColumnSpec(), workers, 50):
        for rank in range(workers):
            rows, payload = chunk.stripe(*dealing.stripe(chunk.rows, rank, workers, 0), Room())
            got[rank] += payload.open()["x"].objects().tolist() if rows else []
    assert got == [values[rank::workers] for rank in range(workers)]
    assert {type(value) for share in got for value in share} == {bytes}


@pytest.mark.parametrize("dtype", ["u1", "bool", ">i4", "f2", "c8", "M8[s]"])
@pytest.mark.parametrize(
    "view", [lambda a: a, np.transpose, lambda a: a[:, ::2], lambda a: a[:0], lambda a: a[0, 0, ...]]
)
def test_values_arrive_as_they_were_sent_in_arrays_of_any_layout(dtype, view):
    rows = list(map(view, np.arange(24).reshape(4, 2, 3).astype(dtype)))
    column = from_rows.convert(rows, ColumnSpec())
    assert column.dtype.isnative and column.flags.writeable
    np.testing.assert_array_equal(column, np.stack(rows), strict=True)


def first_batch(rows, read="batches", size=100, **options):
    def main(args, ctx):
        return list(getattr(ctx.get_data_feed(), read)(size, **options))

    return testing.run_in_process(main, None, rows)[0]


Point = namedtuple("Point", "x y")


def test_a_batch_has_the_shape_of_a_row(no_leaks):
    assert first_batch([1, 2]).tolist() == [1, 2]
    assert first_batch([[1, 2], [3, 4]]).shape == (2, 2)
    assert first_batch([np.ones((2, 3), np.uint8)] * 4).dtype == np.uint8
    assert unbatch(first_batch([[[1, 2], 3]])) == [([1, 2], 3)]
    assert first_batch([Point(1, 2.5)]).y.tolist() == [2.5]
    assert unbatch(first_batch([Row(a=1, b="x"), Row(b="y", a=2)])) == [
        {"a": 1, "b": "x"},
        {"a": 2, "b": "y"},
    ]
    rows = [{"a": 1, "b": 2.5, "v": Vectors.sparse(2, [1], [7]), "unread": object}]
    chosen = first_batch(rows, columns=({"in": "a"}, ["a", "b", "v"], "b"), dtypes={"b": "float32"})
    assert unbatch(chosen) == [({"in": 1}, [1, 2.5, 0, 7], 2.5)] and chosen[2].dtype == np.float32


def test_arrays_of_unequal_length(no_leaks):
    rows = [{"x": [1, 2], "s": ["a"]}, {"x": [], "s": ["b", "c"]}, {"x": [3], "s": []}]
    assert first_batch(rows)["x"].dtype == object
    assert first_batch(rows, pad=True)["s"].tolist() == [["a", ""], ["b", "c"], ["", ""]]
    assert first_batch(rows, pad={"x": 3})["x"].tolist() == [[1, 2, 0], [0, 0, 0], [3, 0, 0]]
    assert first_batch(rows, "dataset")["x"].to_list() == [[1, 2], [], [3]]
    assert first_batch(rows, "dataset", pad=2)["s"].numpy().tolist() == [
        [b"a", b""],
        [b"b", b"c"],
        [b"", b""],
    ]
    assert first_batch(rows, "dataset", columns="x", map=lambda x: x + 1).to_list() == [[2, 3], [], [4]]
    nested = [[[1], [2, 3]], [], [[4]]]
    assert first_batch([(row,) for row in nested], "dataset")[0].to_list() == nested
    assert first_batch([(row,) for row in nested], "dataset", pad=True)[0].shape == (3, 2, 2)


def test_nulls_are_filled_on_request(no_leaks):
    rows = [{"n": 1.5, "s": "a", "v": [1, None]}, {"n": None, "s": None, "v": None}]
    filled = first_batch(rows, fill_null={"n": -1, "s": "?", "v": 9})
    assert unbatch(filled) == [{"n": 1.5, "s": "a", "v": [1, 9]}, {"n": -1, "s": "?", "v": [9, 9]}]
    assert first_batch([None, None], fill_null=math.inf).tolist() == [math.inf] * 2


def in_chunks_of_their_own(*values, **options):
    most = ClusterOptions(1).chunk_bytes
    rows = [{"big": bytes(most), "x": value} for value in values]
    assert {chunk.rows for chunk in chunks.of_rows(rows, ColumnSpec(as_rows=True), 1, most)} == {0, 1}
    return testing.run_in_process(
        lambda args, ctx: [b.tolist() for b in ctx.get_data_feed().batches(1, columns="x", **options)],
        None,
        rows,
    )


def test_values_do_not_depend_on_where_chunks_are_cut(no_leaks):
    ragged = {"fill_null": 0, "dtypes": {"x": "ragged"}}
    assert unbatch(first_batch([{"x": [7, 8]}, {"x": None}], **ragged)["x"]) == [[7, 8], []]
    assert in_chunks_of_their_own(None, [7, 8], None, pad=2, **ragged) == [[[0, 0]], [[7, 8]], [[0, 0]]]
    assert in_chunks_of_their_own([7, 8], [7, 8], None, fill_null=5) == [[[7, 8]], [[7, 8]], [[5, 5]]]
    assert in_chunks_of_their_own(["a"], [], pad=2) == [[["a", ""]], [["", ""]]]
    with pytest.raises(DataError, match=r"Column 'x' has a null.*another type"):
        in_chunks_of_their_own(None, "a", fill_null=0)
    assert first_batch([{"s": None}, {"s": {"w": None}}], fill_null=0)["s"]["w"].tolist() == [0, 0]
    assert unbatch(first_batch([[[1, 2], None], [[3, 4], 1]], fill_null=0)) == [([1, 2], 0), ([3, 4], 1)]
    assert first_batch([Decimal("1234567890123456800")], dtypes="int64").tolist() == [1234567890123456800]


def test_a_struct_keeps_its_fields_in_a_chunk_that_shows_none(no_leaks):
    def read(*values, **options):
        def main(args, ctx):
            return [unbatch(b["x"])[0] for b in ctx.get_data_feed().batches(1, **options)]

        return testing.run_in_process(main, None, [{"big": bytes(300_000), "x": value} for value in values])

    point = {"a": 1, "b": "one"}
    assert read(point, None, fill_null={"x": 0, "x.b": "?"}) == [point, {"a": 0, "b": "?"}]
    assert read(point, None, fill_null={"x.a": 0, "x.b": "?"}) == [point, {"a": 0, "b": "?"}]
    with pytest.raises(DataError, match=r"'x\.b' has a null"):
        read(point, None, fill_null={"x.a": 0})
    assert read([point], []) == [{"a": [1], "b": ["one"]}, {"a": [], "b": []}]
    with pytest.raises(DataError, match="null or empty in all the first rows, feed a DataFrame"):
        read([], [point])


def in_partitions(*partitions, **options):
    form = Request(1, **options).form("train")
    return deliver([c for rows in partitions for c in chunks.of_rows(rows, form, 1, 1 << 20)], 1, **options)


def test_a_list_of_structs_may_be_empty_or_null_in_all_of_a_partition():
    rows = in_partitions(
        [{"e": [{"a": 1, "b": 2}]}], [{"e": []}, {"e": None}], fill_null=0, dtypes={"e": "ragged"}
    )
    assert rows == [{"e": {"a": [1], "b": [2]}}] + [{"e": {"a": [], "b": []}}] * 2


@pytest.mark.parametrize(
    ("value", "filled"),
    [([1.0, 2.0], [0, 0]), ({"a": 1}, {"a": 0}), (dt.date(2020, 1, 1), dt.date(1970, 1, 1))],
)
def test_leading_nulls_are_filled_like_the_rest_of_the_first_chunk(value, filled):
    assert in_partitions([(None,)] * 1500 + [(value,)], fill_null=0) == [(filled,)] * 1500 + [(value,)]


def test_a_partition_of_only_nulls_does_not_decide_what_later_rows_become():
    moment = np.datetime64("2020-01-01", "ns")
    with pytest.raises(DataError, match=r"mixes 0 and .*2020-01-01.*fill_null"):
        in_partitions([None], [moment], fill_null=0)
    with pytest.raises(DataError, match=r"null in all the first rows.*dtypes='ragged'"):
        in_partitions([None], [[1, 2]], fill_null=0)
    assert in_partitions([None], [[1, 2]], fill_null=[0, 0]) == [[0, 0], [1, 2]]
    assert in_partitions([None], [moment], [None], fill_null=0, dtypes="int64") == [0, moment.item(), 0]
    far = np.datetime64("9999-01-01")  # No one unit holds both.
    assert list(arrays.concat([np.array([moment]), np.array([far])], ())) == [moment, far]


NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


@given(
    st.sampled_from([np.datetime64, np.timedelta64]),
    st.lists(st.tuples(st.integers(1 - 2**63, 2**63 - 1), st.sampled_from(list(NANOSECONDS))), min_size=2),
)
def test_times_of_different_units_keep_their_values(kind, times):
    joined = arrays.concat([np.array([kind(count, unit)]) for count, unit in times], ())
    got = [int(time.astype(np.int64)) * NANOSECONDS[np.datetime_data(time.dtype)[0]] for time in joined]
    assert got == [count * NANOSECONDS[unit] for count, unit in times]


LARGE = 20_000


@given(
    st.integers(1, 64),
    st.integers(0, 63),
    st.sampled_from(
        [(bytes(LARGE), b""), (np.zeros(LARGE, np.uint8), np.zeros(0, np.uint8)), (["x" * LARGE], [])]
    ),
    st.sampled_from([lambda v: v, lambda v: (1, v), lambda v: {"a": (v, 1.5)}, lambda v: Row(a=1, b=v)]),
)
@settings(max_examples=40)
def test_memory_is_bounded_when_a_few_rows_are_most_of_the_bytes(period, phase, values, row):
    large, small = map(row, values)
    rows = (small if (n + phase) % period else large for n in range(10_000))
    for part, _ in chunks.lists_of(rows, 2, itertools.repeat(100_000)):
        assert sum(each is large for each in part) <= 5 + 256 // period + 1


@given(st.lists(st.integers(0, 300), max_size=12), st.integers(1, 5))
def test_memory_is_bounded_whatever_the_sizes_of_arrow_batches(sizes, workers):
    ends = np.cumsum([0, *sizes])
    arrow = [pa.record_batch([np.arange(*pair)], ["x"]) for pair in itertools.pairwise(ends)]
    *whole, last = made = list(chunks.of_arrow(arrow, ["x"], ColumnSpec(), workers, 800))
    assert [n for chunk in made for piece in chunk.content for n in piece["x"]] == list(range(ends[-1]))
    assert last.last and last.rows < max(75, 100 - next(filter(None, reversed(sizes)), 0))
    assert all(not c.last and c.rows % workers == 0 and 75 - workers < c.rows < 150 for c in whole)


def test_small_arrow_batches_fill_a_chunk():
    arrow = [pa.record_batch({"x": np.arange(10)})] * 25
    assert [chunk.rows for chunk in chunks.of_arrow(arrow, ["x"], ColumnSpec(), 2, 800)] == [90, 90, 70]


@pytest.mark.parametrize("as_rows", [False, True])
def test_an_rdds_chunks_stay_below_the_size_that_takes_fresh_pages(as_rows):
    rows = itertools.repeat(np.zeros(1 << 16, np.uint8), 1500)
    most = max(chunk.rows for chunk in chunks.of_rows(rows, ColumnSpec(as_rows=as_rows), 2, 30 << 20))
    assert 15 << 20 < most << 16 <= 20 << 20


@given(
    st.lists(st.none() | st.lists(st.none() | st.text("ab"), max_size=4), min_size=1, max_size=8),
    st.integers(0, 7),
)
def test_a_rows_size_follows_its_values_however_they_are_nested_and_sliced(rows, start):
    texts = pa.array(rows, pa.list_(pa.string()))
    flags = pa.array([[True] * len(row or ()) for row in rows], pa.list_(pa.bool_()))
    maps = pa.array(
        [[(n, 0.5) for n in range(len(row or ()))] for row in rows], pa.map_(pa.int32(), pa.float64())
    )
    batch = pa.record_batch({"x": pa.StructArray.from_arrays([texts, flags], "ab"), "y": maps}).slice(start)
    expected = [24 + sum(len(text or "") + 8 + 1 + 12 for text in row or ()) for row in rows[start:]]
    assert from_arrow.whole_row_bytes(batch).tolist() == expected
    assert from_arrow.total_bytes(batch) == sum(expected)


def test_after_a_small_first_chunk_rows_that_have_come_are_dealt_at_once():
    taken = []

    def arrow():
        for number in range(3):
            taken.append(number)
            yield pa.record_batch({"x": np.arange(500_000)})

    made = chunks.of_arrow(arrow(), ["x"], ColumnSpec(), 2, 16 << 20)
    assert [next(made).rows, next(made).rows, taken] == [8192, 500_000 - 8192, [0]]
    assert [chunk.rows for chunk in made] == [1_000_000]


def test_memory_is_bounded_when_nulls_are_filled_up_to_large_arrays():
    request, values = Request(8, fill_null=0), [np.zeros(LARGE, np.uint8)] * 2 + [None] * 5000
    arrow = pa.table({"x": pa.array(values, pa.list_(pa.uint8()))}).to_batches(max_chunksize=2000)
    for source in (
        chunks.of_rows([{"x": value} for value in values], request.form("train"), 1, 1 << 20),
        chunks.of_arrow(arrow, ["x"], request.form("train"), 1, 1 << 20),
    ):
        shaper = Shaper(request)
        stripes = [
            chunk.stripe(slice(0, chunk.rows), None, Room())[1].open() for chunk in source if chunk.rows
        ]
        sizes = [column.nbytes for [column] in shaper.blocks(stripes)]
        assert sum(sizes) == len(values) * LARGE and max(sizes) < 2 << 20


def test_values_arrive_as_they_were_sent_through_a_dataset_of_many_columns(no_leaks):
    import tensorflow as tf

    def row(n):
        day, text = dt.date(1970, 1, 1) + dt.timedelta(n), str(n)
        return n, n / 2, day, -n, [n, n], text, np.float32(n), n / 4, day, n % 2 == 0, text * 2, n > 9

    def main(args, ctx):
        dataset = ctx.get_data_feed().dataset(7)
        iterator = iter(dataset)
        batches = [next(iterator), tf.function(lambda it: next(it), autograph=False)(iterator), *iterator]
        assert all(s.is_compatible_with(t) for s, t in zip(dataset.element_spec, batches[0], strict=True))
        return [each for batch in batches for each in unbatch(tuple(column.numpy() for column in batch))]

    assert testing.run_in_process(main, None, map(row, range(200))) == [
        (n, n / 2, n, -n, [n, n], b"%d" % n, n, n / 4, n, n % 2 == 0, b"%d" % n * 2, n > 9)
        for n in range(200)
    ]


def test_a_column_that_is_chosen_twice_is_two_arrays(no_leaks):
    def main(args, ctx):
        return any(np.shares_memory(x, y) for x, y in ctx.get_data_feed().batches(2, columns=(0, 0)))

    assert not testing.run_in_process(main, None, [(1.0,)] * 100)


MANY = 20_000  # More rows than the first chunk has.


@pytest.mark.parametrize(
    ("rows", "read", "options", "message"),
    [
        ([{"x": 1}, {"x": None}], "batches", {}, "Column 'x' has a null.*fill_null"),
        ([{"x": "a"}, {"x": None}], "batches", {"fill_null": 0}, "Column 'x'.*another type"),
        ([{"x": 1}], "batches", {"columns": "y"}, r"no column 'y'.*\['x'\]"),
        ([{"x": 1}], "batches", {"dtypes": {"y": int}}, r"dtypes names the column 'y'.*\['x'\]"),
        ([{"x": 1}, {"x": "a"}], "batches", {}, "Column 'x' mixes int and str"),
        ([{"x": {1}}], "batches", {}, "Column 'x' holds values of type set"),
        ([(1, 2), (1, 2, 3)], "batches", {}, "fields of the rows differ"),
        ([{"x": 300}], "batches", {"dtypes": "uint8"}, "Column 'x' holds 300"),
        ([{"x": -1}], "batches", {"dtypes": "uint64"}, "Column 'x' holds -1"),
        ([{"x": 1.5}], "batches", {"dtypes": "int32"}, r"Column 'x' holds 1\.5"),
        ([{"x": 1e300}], "batches", {"dtypes": "float32"}, r"Column 'x' holds 1e\+300"),
        ([{"x": 2**24 + 1}], "batches", {"dtypes": "float32"}, "Column 'x' holds 16777217"),
        ([{"x": 2**53 + 1, "y": 0.5}], "batches", {"columns": ["x", "y"]}, "No one dtype"),
        ([{"x": [1, 2, 3]}], "batches", {"pad": 2}, "Column 'x' has an array of length 3"),
        ([{"x": 1}] * MANY + [{"x": 0.5}], "dataset", {}, r"0\.5.*dtypes=\{'x': 'float64'\}"),
        ([{"x": 1}] * MANY + [{"x": 2**70}], "dataset", {}, "Column 'x' was int64.*dtypes="),
        ([{"x": [1]}] * MANY + [{"x": [1, 2]}], "dataset", {}, r"dtypes=\{'x': 'ragged'\}"),
    ],
)
def test_what_does_not_fit_is_a_data_error_that_names_the_column(no_leaks, rows, read, options, message):
    with pytest.raises(DataError, match=message):
        first_batch(rows, read, **options)


def test_a_later_row_fits_once_it_is_declared(no_leaks):
    def main(args, ctx):
        return list(ctx.get_data_feed().dataset(1000, dtypes={"x": "float64", "v": "ragged int32"}))[-1]

    last = testing.run_in_process(main, None, [{"x": 1, "v": [1]}] * MANY + [{"x": 0.5, "v": [1, 2]}])
    assert (
        last["x"].numpy().tolist() == [0.5] and last["v"].to_list() == [[1, 2]] and last["v"].dtype == "int32"
    )
