"""Ragged arrays, strings, vectors and maps: the same values however the rows are cut, dealt and read."""

import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyspark.ml.linalg import SparseVector, Vectors, VectorUDT
from pyspark.sql import Row, types
from pyspark.sql.pandas.types import to_arrow_type
from random_tables import Table, rows_of
from values import unbatch

from tfos_feed import DataError, testing
from tfos_feed._columns import from_rows, schema, sizes, tables
from tfos_feed._columns.request import Request
from tfos_feed._columns.shaping import Shaper
from tfos_feed._core import dealing, nest, steps
from tfos_feed._core.messages import ColumnSpec
from tfos_feed._feeder import chunks
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.shared_memory import Room
from tfos_feed._worker.batches import batching, shuffling
from tfos_feed._worker.batches.batching import Batch


def arrow_of(rows, struct):
    def stored(value):
        if isinstance(value, dict):
            return [(key, stored(child)) for key, child in value.items()]
        if hasattr(value, "toArray"):
            return VectorUDT().serialize(value)
        if isinstance(value, list):
            return list(map(stored, value))
        return tuple(map(stored, value)) if isinstance(value, tuple) else value

    arrays = [pa.array([stored(r[n]) for r in rows], to_arrow_type(f.dataType)) for n, f in enumerate(struct)]
    return pa.record_batch(arrays, struct.names)


def chunks_of(rows, form, struct, workers, chunk_bytes):
    if not struct:
        return chunks.of_rows(rows, form, workers, chunk_bytes)
    picks, batch = schema.picks(schema.Schema(struct.fields), form), arrow_of(rows, struct)
    names = [pick.name for pick in picks]
    picked = pa.record_batch([tables.inside(batch[p.position], p.steps) for p in picks], names)
    return chunks.of_arrow([picked], names, form, workers, chunk_bytes)


def stripes_of(partitions, form, struct=None, workers=1, chunk_bytes=1 << 20):
    """By rank."""
    shares, ledger = [[] for _ in range(workers)], dealing.Ledger(workers)
    for number, rows in enumerate(partitions):
        for chunk in chunks_of(rows, form, struct, workers, chunk_bytes):
            cursor = ledger.tail(number, len(rows)) if chunk.last else 0
            for rank, share in enumerate(shares):
                count, payload = chunk.stripe(*dealing.stripe(chunk.rows, rank, workers, cursor), Room())
                share += [payload.open()] if count else []
    return shares


def bundles_of(stripes, request, shaper, read_ahead=1 << 20):
    blocks, size = shaper.blocks(stripes, read_ahead), request.batch_size
    if request.shuffle:
        blocks = shuffling.shuffled(blocks, lambda: shaper.paths, request.shuffle, np.random.default_rng(0))
    total = sum(len(next(nest.leaves(stripe))[1]) for stripe in stripes)
    plan = steps.plan([total], 0, size, False) if total else steps.Plan(0, ())
    made = batching.bundles(blocks, lambda: shaper.paths, size, False, lambda: plan, shaper.batch_bytes)
    return ((bundle, count) for bundle, count, _ in made)


def arrays_of(stripes, request, read_ahead=1 << 20):
    shaper = Shaper(request)
    return (
        batch for each in bundles_of(stripes, request, shaper, read_ahead) for batch in shaper.batches(*each)
    )


def batches(partitions, struct=None, size=2, read_ahead=1 << 20, **options):
    request = Request(size, **options)
    return list(arrays_of(*stripes_of(partitions, request.form("train"), struct), request, read_ahead))


def tensors(stripes, request):
    from tfos_feed._tensorflow.tensors import BatchLayout

    shaper, layout = Shaper(request), None
    for bundle, count in bundles_of(stripes, request, shaper):
        layout = layout or BatchLayout.of(Batch(bundle, count).block(), shaper)
        for number in range(count):
            yield shaper.build(layout.at_once(Batch(bundle, count, number).block()))


@given(
    st.integers(0, 2**32), st.booleans(), st.integers(1, 3), st.integers(1, 4), st.sampled_from([0, 1, 3, 50])
)
@settings(max_examples=300)
def test_values_do_not_depend_on_how_rows_are_cut_dealt_and_read(seed, has_schema, workers, size, shuffle):
    table = Table.of(seed, width=3)
    options, expected = table.reading([row for rows in table.partitions for row in rows], has_schema)
    request, struct = Request(size, shuffle=shuffle, **options), table.schema if has_schema else None
    shares = stripes_of(table.partitions, request.form("train"), struct, workers, [1, 200, 1 << 20][seed % 3])
    made = [batch for own in shares for batch in arrays_of(own, request)]
    assert rows_of(made) == expected
    assert rows_of(batch for own in shares for batch in tensors(own, request)) == expected
    if has_schema:
        assert len({tuple((c.dtype, c.ndim) for _, c in nest.leaves(batch)) for batch in made}) == 1


@given(st.integers(0, 2**32), st.booleans(), st.integers(1, 3))
@settings(max_examples=200)
def test_values_do_not_depend_on_the_worker_that_a_shuffle_gives_them_to(seed, has_schema, workers):
    table = Table.of(seed, width=3)
    options, expected = table.reading([row for rows in table.partitions for row in rows], has_schema)
    request, total = Request(3, **options), sum(map(len, table.partitions))
    places, stripes = np.random.default_rng(seed).permutation(total), []
    struct = table.schema if has_schema else None
    for rows in table.partitions:
        for chunk in chunks_of(rows, request.form("train"), struct, workers, [1, 200, 1 << 20][seed % 3]):
            ids, places = np.split(places, [chunk.rows])
            for rank in range(workers):
                count, payload = chunk.with_ids(ids).chosen(ids % workers == rank, Room())
                stripes += [Payload(*map(bytes, payload.parts)).open()] if count else []
    assert rows_of(arrays_of([stripe["rows"] for stripe in stripes], request)) == expected


@given(st.integers(0, 2**32), st.integers(1, 3))
@settings(max_examples=100)
def test_batches_from_memory_that_is_only_lent_are_the_user_s_to_keep_and_change(seed, size):
    table = Table.of(seed, width=3)
    options, expected = table.reading([row for rows in table.partitions for row in rows], True)
    request, lent = Request(size, **options), []

    def in_lent_memory(stripe):
        pickled = pickle.dumps(stripe, 5, buffer_callback=(buffers := []).append)
        lent.extend(own := [bytearray(each.raw()) for each in buffers])
        return pickle.loads(pickled, buffers=[memoryview(each).toreadonly() for each in own])

    def leaves(value):
        if hasattr(value, "indptr"):
            return [value.data, value.indices, value.indptr]
        inner = value.flat if isinstance(value, np.ndarray) and value.dtype == object else ()
        return [value, *(leaf for each in inner for leaf in leaves(each))] * isinstance(value, np.ndarray)

    [stripes] = stripes_of(table.partitions, request.form("train"), table.schema)
    made = list(arrays_of(list(map(in_lent_memory, stripes)), request))
    for memory in lent:
        memory[:] = b"\xff" * len(memory)
    assert rows_of(made) == expected
    assert all(
        a.flags.writeable for batch in made for _, column in nest.leaves(batch) for a in leaves(column)
    )


@pytest.mark.parametrize("read", [arrays_of, tensors])
def test_a_row_that_does_not_fit_fails_its_own_batch_and_no_earlier_one(read):
    request, got = Request(2, columns=("x",), pad=2), []
    rows = [Row(x=[1.0] * (3 if n == 13 else n % 3)) for n in range(30)]
    with pytest.raises(DataError, match="length 3, more than pad=2"):
        got.extend(read(*stripes_of([rows], request.form("train"), one_column(FLOATS)), request))
    assert len(got) == 6


def test_a_bundle_does_not_hold_many_batches_that_padding_has_made_large():
    def counts(rows, kind, **options):
        request = Request(4, columns=("x",), **options)
        [stripes] = stripes_of([[Row(x=row) for row in rows]], request.form("train"), one_column(kind))
        return list(bundles_of(stripes, request, shaper := Shaper(request))), shaper

    bundles, _ = counts([[]] * 20 + [[[0.5] * 1000]] * 4 + [[]] * 20, types.ArrayType(FLOATS), pad=100)
    assert {count for _, count in bundles} == {1}


def test_long_and_ragged_rows_may_be_of_a_type_that_is_not_numpy_s_own():
    from ml_dtypes import float8_e5m2

    for lengths in (200, 200), (1, 3):
        rows = [np.ones(length, float8_e5m2) for length in lengths]
        [batch] = values_of([rows], pad=200)
        assert batch.dtype == float8_e5m2 and (batch != 0).sum(1).tolist() == list(lengths)


def one_column(kind):
    return types.StructType().add("x", kind)


def values_of(partitions, kind=None, **options):
    rows = [[Row(x=value) for value in values] for values in partitions]
    return batches(rows, kind and one_column(kind), columns="x", **options)


FLOATS, STRINGS = types.ArrayType(types.FloatType()), types.ArrayType(types.StringType())


@pytest.mark.parametrize("first", [[[], []], [None, None]])
def test_a_schema_decides_the_type_and_rank_of_empty_and_null_partitions(first):
    partitions, kind = [first, [[[1, 2]], [[3, 4], [5, 6]]], first], types.ArrayType(FLOATS)
    made = values_of(partitions, kind, pad=3, fill_null=0)
    assert [(batch.dtype, batch.shape) for batch in made] == [(np.float32, (2, 3, 2))] * 3
    [alone] = values_of([first], kind, pad=3, fill_null=0)
    assert (alone.dtype, alone.shape) == (np.float32, (2, 3, 0))
    [text] = values_of([first], STRINGS, pad=2, fill_null="?")
    assert text.tolist() == [["", ""]] * 2


@pytest.mark.parametrize("kind", [FLOATS, None])
def test_a_null_array_is_filled_alike_wherever_the_partitions_are_cut(kind):
    def read(*partitions, **options):
        return [
            row for batch in values_of(partitions, kind, fill_null=7, **options) for row in unbatch(batch)
        ]

    assert read([None], [[1, 2]], [None]) == read([None, [1, 2], None]) == [[7, 7], [1, 2], [7, 7]]
    assert read([[1], [1, 2]], [[3], None]) == read([[1], [1, 2], [3], None]) == [[1], [1, 2], [3], []]
    with pytest.raises(DataError, match=r"'x' has nulls.*differ in length.*dtypes=\{'x': 'ragged'\}"):
        read([[3], None], [[1, 2]])
    with pytest.raises(DataError, match=r"'x' is null in all the first rows.*dtypes=\{'x': 'ragged'\}"):
        read([None], [[1, 2]], read_ahead=0)


@pytest.mark.parametrize("kind", [STRINGS, None])
def test_truncate_comes_before_pad(kind):
    tokens = [[["a", "b", "c"], ["d"], []]]
    assert unbatch(*values_of(tokens, kind, size=3, truncate=2)) == [["a", "b"], ["d"], []]
    assert unbatch(*values_of(tokens, kind, size=3, truncate={"x": -2}, pad=2)) == [
        ["b", "c"],
        ["d", ""],
        ["", ""],
    ]


def test_arrays_that_differ_in_shape_or_rank_stay_whole():
    for shapes in [(2, 3, 3), (4, 1, 3), (2, 3, 3)], [(2, 3), (2, 3, 3), (1, 2)]:
        images = [np.arange(np.prod(shape), dtype=np.uint8).reshape(shape) for shape in shapes]
        for partitions in [images], [[image] for image in images]:
            for got, sent in zip(*values_of(partitions, size=3), images, strict=True):
                np.testing.assert_array_equal(got, sent, strict=True)


WIDE = 1 << 18


@pytest.mark.parametrize("kind", [VectorUDT(), None])
def test_memory_follows_the_stored_values_of_sparse_vectors(kind):
    rows = [Row(x=Vectors.sparse(WIDE, {n: 1.0, WIDE - 1: 2.0})) for n in range(3000)]
    for dtypes, most in ("sparse float32", 200_000), (None, 4 * 8 * WIDE):
        request = Request(4, dtypes=dtypes)
        [stripes] = stripes_of([rows], request.form("train"), kind and one_column(kind))
        assert len(stripes) < 5 and sum(sizes.of_column(stripe["x"]) for stripe in stripes) < 200_000
        assert sizes.of_column(*next(Shaper(request).blocks(stripes))) <= most
    [batch] = batches([rows], kind and one_column(kind), 3000, columns="x", dtypes="sparse float32")
    assert (type(batch).__name__, batch.shape, batch.dtype, batch.nnz) == (
        "csr_array",
        (3000, WIDE),
        "float32",
        6000,
    )


def test_a_wide_vector_that_is_read_dense_gets_one_warning(no_leaks, caplog):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        return [sum(len(batch["narrow"]) for batch in feed.batches(2, **options)) for options in args]

    rows = [{"wide": Vectors.sparse(WIDE, {n: 1.0}), "narrow": Vectors.sparse(9, {})} for n in range(5)]
    assert testing.run_in_process(main, [{"dtypes": {"wide": "sparse"}}], rows) == [5] and not caplog.messages
    assert testing.run_in_process(main, [{}, {}], rows, 2) == [5, 5]
    [warning] = caplog.messages
    assert "262,144" in warning and "dtypes={'wide': 'sparse'}" in warning


def unchecked_vector(size, indices):
    vector = SparseVector(99, [], [])
    vector.size, vector.indices, vector.values = size, np.array(indices, np.int32), np.ones(len(indices))
    return vector


SPARSE = {"dtypes": {"x": "sparse"}}
POINT = types.StructType().add("a", "long")
BY_NUMBER = types.MapType(types.ByteType(), types.LongType())


@pytest.mark.parametrize("has_schema", [True, False])
@pytest.mark.parametrize(
    ("kind", "values", "options", "message"),
    [
        (VectorUDT(), [unchecked_vector(3, [3])], {}, "'x' has a sparse vector with an index beyond"),
        (VectorUDT(), [unchecked_vector(3, [-1])], SPARSE, "'x' has a sparse vector with an index beyond"),
        (
            VectorUDT(),
            [unchecked_vector(3, [2, 1])],
            SPARSE,
            "'x' has a sparse vector whose indices do not rise",
        ),
        (
            VectorUDT(),
            [Vectors.dense(1, 2), Vectors.sparse(3, {})],
            SPARSE,
            "'x' has vectors of size 2 and of size 3",
        ),
        (VectorUDT(), [Vectors.dense(1, 2)], {**SPARSE, "columns": ["x"]}, "'x' is declared sparse.*stacked"),
        (VectorUDT(), [None], {**SPARSE, "fill_null": 0}, "'x' is null in all the first rows"),
        (FLOATS, [[1.0]], SPARSE, "'x' holds no ML vectors"),
        (types.LongType(), [1], {"truncate": {"x": 2}}, "'x' holds no arrays, so truncate"),
        (types.StringType(), ["a"], {"dtypes": {"x": "int64"}}, "'x' holds text"),
        (FLOATS, [[1.0]], {"truncate": {"y": 2}}, "truncate names the column 'y'"),
        (FLOATS, [[1.0]], {"truncate": {"y": 2}, "columns": "x"}, "no column 'y'"),
        (POINT, [Row(a=1)], {"columns": "x.b"}, r"no column 'x\.b'.*\['a'\]"),
        (POINT, [Row(a=1)], {"columns": "x.a.b"}, r"no column 'x\.a\.b'.*no field or key 'b'"),
        (BY_NUMBER, [{1: 1}], {"columns": "x.2"}, r"'x\.2' has a null.*fill_null=\{'x\.2'"),
    ],
)
def test_bad_input_is_a_data_error_that_names_the_column(has_schema, kind, values, options, message):
    with pytest.raises(DataError, match=message):
        batches([[Row(x=value) for value in values]], one_column(kind) if has_schema else None, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truncate": {"x": 0}}, "truncate of the column 'x'"),
        ({"truncate": 1.5}, "truncate must be"),
        ({**SPARSE, "pad": {"x": 3}}, "'x' is declared sparse"),
        ({"dtypes": "sparse string"}, "cannot hold that type"),
    ],
)
def test_options_that_cannot_apply_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        Request(1, **options)


@pytest.mark.parametrize("has_schema", [True, False])
def test_a_column_of_exactly_that_name_wins_and_a_structs_options_reach_its_fields(has_schema):
    struct = types.StructType().add("s", types.StructType().add("a", "long").add("b", "long"))
    struct.add("s.a", "long").add("m", BY_NUMBER)
    rows = [Row(**{"s": Row(a=1, b=2), "s.a": 3, "m": {7: 8}})]
    [got] = batches(
        [rows], struct if has_schema else None, columns=("s.a", "s.b", "m.7"), dtypes={"s": "int8"}
    )
    assert [(column.tolist(), column.dtype) for column in got] == [
        ([3], "int64"),
        ([2], "int8"),
        ([8], "int64"),
    ]


def test_only_the_named_keys_of_an_rdds_dicts_are_looked_at():
    stripe = from_rows.convert([{"m": {"k": 1, "other": object}}], Request(1, "m.k").form("train"))
    assert list(stripe) == ["m.k"] and stripe["m.k"].tolist() == [1]


def test_a_string_that_is_not_utf_8_is_a_data_error():
    batch = pa.record_batch([pa.array([b"caf\xe9"]).view(pa.string())], ["x"])
    with pytest.raises(DataError, match="'x' has a string that is not UTF-8"):
        list(chunks.of_arrow([batch], ["x"], Request(1).form("train"), 1, 1 << 20))


def test_a_null_number_is_not_filled_with_text_in_a_partition_of_only_nulls():
    with pytest.raises(DataError, match=r"'x' has a null.*another type"):
        values_of([[None]], types.LongType(), fill_null="?")


@pytest.mark.parametrize("eager_first", [0, 2])
def test_a_graph_and_a_loop_in_python_get_the_same_tensors_from_one_iterator(no_leaks, eager_first):
    import tensorflow as tf

    def main(args, ctx):
        dataset = ctx.get_data_feed().dataset(2, dtypes={"v": "sparse"})
        iterator, in_graph = iter(dataset), tf.function(lambda it: next(it), autograph=False)
        mixed = [*(next(iterator) for _ in range(eager_first)), in_graph(iterator), *iterator]
        for batch in mixed:
            tf.nest.map_structure(
                lambda s, t: s.is_compatible_with(t) or pytest.fail(), dataset.element_spec, batch
            )
        return [rows_of(each) for each in (mixed, dataset, dataset.map(lambda batch: batch))]

    rows = [{"id": n, "h": [n] * (n % 3), "v": Vectors.sparse(2, {n % 2: n})} for n in range(9)]
    assert (
        testing.run_in_process(main, None, rows, 3) == [[r | {"v": list(r["v"].toArray())} for r in rows]] * 3
    )


@pytest.mark.parametrize("shapes", [[(128, 128)] * 3, [(2,), (3,), (1,)]], ids=["dense", "ragged"])
@pytest.mark.parametrize("options", [{}, {"dtypes": ">f8"}], ids=["as they are", "declared"])
def test_values_arrive_as_they_were_sent_in_either_byte_order(shapes, options):
    rows, request = [np.full(shape, n + 0.5, ">f4") for n, shape in enumerate(shapes)], Request(3, **options)
    [stripes] = stripes_of([rows], request.form("train"))
    [arrays], [tensor] = arrays_of(stripes, request), tensors(stripes, request)
    assert all(row.dtype.isnative for row in arrays)
    assert (
        [row.numpy().tolist() for row in tensor]
        == [row.tolist() for row in arrays]
        == [r.tolist() for r in rows]
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [(["fine", "é", "a\udc80"], "lone surrogate"), ([np.longdouble(1)] * 3, "no tensor has")],
)
def test_what_no_tensor_holds_is_a_data_error_that_names_the_column(values, message):
    request = Request(2)
    with pytest.raises(DataError, match=f"Column 'x' .*{message}"):
        list(tensors(*stripes_of([[{"x": value} for value in values]], request.form("train")), request))


@pytest.mark.timeout(40)  # It takes a few seconds, and took minutes while time grew with the columns' square.
@pytest.mark.parametrize("has_schema", [False, True])
def test_twenty_thousand_columns_with_options_by_name(has_schema):
    names = [f"c{n}" for n in range(20_000)]
    inner = types.StructType([types.StructField(name, types.DoubleType()) for name in names[:2000]])
    struct = types.StructType([*(types.StructField(name, types.DoubleType()) for name in names)]).add(
        "s", inner
    )
    kind, inner_kind = Row(*names, "s"), Row(*inner.names)
    rows = [kind(*[row + 0.5] * len(names), inner_kind(*[1.0] * len(inner))) for row in range(3)]
    chosen = names + [f"s.{name}" for name in inner.names]
    options = {
        "columns": chosen,
        "fill_null": dict.fromkeys(chosen, 0),
        "dtypes": dict.fromkeys(chosen, "float32"),
    }
    [batch] = batches([rows], struct if has_schema else None, size=3, **options)
    assert batch.dtype == np.float32 and batch.sum(1).tolist() == [12_000, 32_000, 52_000]


@pytest.mark.parametrize("kind", ["array", "bytes"])
def test_memory_is_bounded_by_two_chunks_in_a_feeder_of_large_rows(kind):
    size, workers = 20 << 20, 2
    rows = (np.zeros(size, np.uint8) if kind == "array" else bytes(size) for _ in range(10))
    tracemalloc.start()
    for chunk in chunks.of_rows(rows, ColumnSpec(), workers, 1 << 20):
        for rank in range(workers):
            chunk.stripe(*dealing.stripe(chunk.rows, rank, workers, 0), Room())
        del chunk
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.1 * workers * size
