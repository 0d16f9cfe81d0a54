"""Promise 10: every way of reading a real table gives the values of `collect()`."""

import datetime as dt
import itertools
import os
import time
from decimal import Decimal

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row
from random_tables import KEYS, Table, rows_of
from values import unbatch

from tfos_feed import DataError, TFCluster, WorkerError, testing

READS = "batches", "dataset"


def frame_of(spark, table):
    partitions = spark.sparkContext.parallelize(table.partitions, len(table.partitions))
    return spark.createDataFrame(partitions.flatMap(iter), table.schema)


def collected(spark, frame):
    """`collect()` does not keep the order of a map's keys, so Spark is asked for that of each set of keys."""
    maps = [(dict.fromkeys(keys, 0),) for count in range(4) for keys in itertools.permutations(KEYS, count)]
    found = spark.createDataFrame(maps, "m map<string, int>").selectExpr("map_keys(m)").collect()
    orders = {frozenset(keys): keys for (keys,) in found}
    assert all(orders[frozenset(keys)] == keys for (keys,) in found)

    def ordered(value):
        if isinstance(value, Row):
            return Row(**{name: ordered(child) for name, child in value.asDict().items()})
        if isinstance(value, dict):
            return {key: ordered(value[key]) for key in orders[frozenset(value)]}
        return list(map(ordered, value)) if isinstance(value, list) else value

    return list(map(ordered, frame.collect()))


@pytest.mark.slow
def test_values_arrive_as_collect_gives_them_in_every_way_of_reading(spark):
    def main(rounds, ctx):
        feed, got = ctx.get_data_feed(), []
        for options, of_rdd in rounds:
            assert feed.next_round() and sorted(feed.extra) == ["rdd", "test"]
            ways = [(feed, options | {"shuffle": 3})] * 2  # The second is from the cache.
            ways += [(feed.validation, options), (feed.extra["test"], options), (feed.extra["rdd"], of_rdd)]
            got.append([rows_of(getattr(rows, read)(3, **how)) for rows, how in ways for read in READS])
        scoring = ctx.get_data_feed(train_mode=False)
        for batch in getattr(scoring, READS[ctx.rank])(3, **options):
            scoring.batch_results(rows_of([batch]))
        return got

    tables = [Table.of(seed, width=12) for seed in range(3)]
    frames = [frame_of(spark, table).cache() for table in tables]
    readings = [
        [t.reading(collected(spark, f), known) for known in (True, False)]
        for t, f in zip(tables, frames, strict=True)
    ]
    with TFCluster.run(spark, main, tuple((frame[0], rdd[0]) for frame, rdd in readings), 2) as cluster:
        for frame in frames:
            extra = {"test": frame.repartition(3), "rdd": frame.rdd}
            report = cluster.train(frame, 4, validation=frame.coalesce(1), extra=extra, cache=True)
        assert cluster.inference(frames[-1]).collect() == readings[-1][0][1]
        results = cluster.shutdown()
    assert [epoch.rows for epoch in report.epochs] == [frames[-1].count()] * 4
    for (frame, rdd), *shares in zip(readings, *results, strict=True):
        read = [sorted(a + b, key=lambda row: row["id"]) for a, b in zip(*shares, strict=True)]
        assert read == [frame[1]] * 8 + [rdd[1]] * 2
    for frame in frames:
        frame.unpersist()


def test_many_columns_of_numbers_keep_their_values_types_nulls_and_order(spark):
    def main(args, ctx):
        batches = list(ctx.get_data_feed().batches(7, fill_null=-5))
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    odd = {
        "float": ["'NaN'", "'-0.0'", "'inf'"],
        "bigint": [2**63 - 1, -(2**63), 0],
        "tinyint": [127, -128, 0],
    }
    columns = [
        f"cast(CASE (id + {n}) % 9 WHEN 0 THEN NULL WHEN 1 THEN cast({values[n % 3]} AS {kind}) "
        f"ELSE cast(id + {n} AS {kind}) END AS {kind}) AS {kind}{n}"
        for n in range(12)
        for kind, values in odd.items()
    ]
    columns[5:5] = "string(id) AS _0", "double(id) AS `select`"
    frame = spark.range(90, numPartitions=3).where("id < 30 OR id > 59").selectExpr("id", *columns)
    rows = frame.collect()
    [got] = TFCluster.run(spark, main, None, 1).train(frame).results
    assert list(got) == frame.columns and (got["float3"].dtype, got["tinyint3"].dtype) == (
        np.float32,
        np.int8,
    )
    for name, values in got.items():
        expected = [
            -5 if row[name] is None or row[name] != row[name] else row[name] for row in rows
        ]  # Or NaN.
        assert repr(values[np.argsort(got["id"])].tolist()) == repr(np.array(expected, values.dtype).tolist())


def test_batches_that_are_kept_stay_as_they_were_while_later_stripes_reuse_the_shared_memory(spark):
    def main(args, ctx):
        batches = list(ctx.get_data_feed().batches(50))
        rows = [row for batch in batches for row in zip(*batch.values(), strict=True)]
        return sorted(
            n for n, x, ids, text, data in rows
            if (x == n).all() and ids.tolist() == [n] * (n % 50) and text.encode() == data == b"%400d" % n
        )  # fmt: skip

    text = "lpad(string(id), 400)"
    frame = spark.range(40_000, numPartitions=2).selectExpr(
        "id",
        "array_repeat(float(id), 100)",
        "array_repeat(id, int(id % 50))",
        text,
        f"binary({text}) AS data",
    )
    [intact] = TFCluster.run(spark, main, None, 1, queue_bytes=4 << 20).train(frame).results
    assert intact == list(range(40_000))


def test_next_batch_scores_the_rows_of_a_dataframe_as_its_rdd_has_them(spark):
    def shown(value):
        """With every type. The JVM gives a map's keys in no particular order."""
        if isinstance(value, dict):
            return sorted((repr(key), shown(child)) for key, child in value.items())
        if isinstance(value, list | tuple):
            return type(value).__name__, getattr(value, "__fields__", None), list(map(shown, value))
        return repr(value)

    def main(args, ctx):
        feed = ctx.get_data_feed(train_mode=False)
        while not feed.should_stop():
            feed.batch_results(list(map(shown, feed.next_batch(2))))

    more = [
        "timestamp'2024-11-03 05:30:00Z' AS at",
        "array(timestamp_ntz'1969-01-01 00:00:00.000001', null) AS times",
        "interval '-1 02:03:04.5' day to second AS span",
        "cast(id / 3 AS decimal(30, 10)) AS exact",
        "cast(X'63616FE9' AS string) AS dirty",
        "float(0.1) AS id",
        "null AS nothing",
        "named_struct('a', 1, 'a', date'2020-01-01') AS doubled",
        "map(date'2020-01-01', X'00') AS `by.day`",
    ]
    frame = frame_of(spark, Table.of(7, width=12)).selectExpr("*", *more)
    with TFCluster.run(spark, main, None, 1) as cluster:
        assert cluster.inference(frame).collect() == frame.rdd.map(shown).collect()


def test_scoring_gives_the_types_and_times_of_training_in_any_zone(spark):
    def main(args, ctx):
        os.environ["TZ"] = "America/New_York"
        time.tzset()
        [trained] = ctx.get_data_feed().batches(4, columns=args)
        feed = ctx.get_data_feed(train_mode=False)
        for batch in feed.batches(4, columns=args):
            feed.batch_results([(trained, batch)])

    frame = spark.sql(
        "SELECT timestamp'2024-07-01 12:00:00Z' at, float(0.5) f, tinyint(7) i, 1.5 d, null unread"
    )
    with TFCluster.run(spark, main, ("at", "f", "i", "d"), 1) as cluster:
        cluster.train(frame, 1)
        [(trained, scored)] = cluster.inference(frame).collect()
    assert unbatch(scored) == [(dt.datetime(2024, 7, 1, 12), 0.5, 7, Decimal("1.5"))]
    assert [column.dtype for column in scored] == [column.dtype for column in trained]


def test_only_the_named_fields_are_read_from_parquet(spark, tmp_path):
    def main(args, ctx):
        return unbatch(*ctx.get_data_feed().batches(9, columns=("s.a", "m.1"), fill_null={"m": "?"}))

    frame = spark.range(2).selectExpr(
        "named_struct('a', id, 'b', interval 1 year) s", "map(id, string(id)) m"
    )
    frame.coalesce(1).write.parquet(str(tmp_path / "rows"))
    [rows] = TFCluster.run(spark, main, None, 1).train(spark.read.parquet(str(tmp_path / "rows"))).results
    assert rows == [(0, "?"), (1, "1")]


@pytest.mark.parametrize(
    ("read", "error", "message"),
    [
        (lambda feed: feed.batches(2, columns="s.z"), DataError, r"no column 's\.z'.*\['a'\]"),
        (lambda feed: feed.batches(2, truncate={"id": 3}), DataError, "'id' holds no arrays"),
        (
            lambda feed: feed.extra["test"].batches(2, dtypes={"s.a": "sparse"}),
            DataError,
            r"'s\.a' holds no ML vec",
        ),
        (lambda feed: feed.extra["tset"].batches(2), WorkerError, r"no extra input 'tset'.*\['test'\]"),
    ],
)
def test_what_the_schema_shows_is_refused_before_any_job_runs(spark, read, error, message):
    cluster = TFCluster.run(spark, lambda args, ctx: list(read(ctx.get_data_feed())), None, 1)
    frame, jobs = (
        spark.range(4).where("assert_true(id < 0) IS NULL").selectExpr("id", "struct(id AS a) AS s"),
        spark.sparkContext.statusTracker().getJobIdsForGroup,
    )
    before = max(jobs())
    with pytest.raises(error, match=message):
        cluster.train(frame, extra={"test": frame})
    assert max(jobs()) == before + 1  # The one that shows the failure in Spark.


def sparse_model(keras):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((1 << 18,), sparse=True), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.slow
def test_sparse_vectors_fit_as_in_one_process_on_several_replicas_and_adapt_sees_what_training_sees(spark):
    def main(args, ctx):
        import keras
        import tensorflow as tf

        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
        )
        feed, options = ctx.get_data_feed(), {"columns": ("x", "y"), "dtypes": {"x": "sparse float32"}}
        with ctx.strategy().scope():
            model, lookups = (
                sparse_model(keras),
                {name: keras.layers.StringLookup() for name in ("seen", "m.k")},
            )
        feed.adapt(lookups, truncate={"seen": -1}, fill_null="none")
        dataset, held_out = feed.dataset(4, **options), feed.validation.dataset(3, **options)
        assert dataset.element_spec[0] == tf.SparseTensorSpec([None, 1 << 18], tf.float32)
        history = model.fit(dataset, validation_data=held_out, epochs=2, shuffle=False, verbose=0).history
        return (
            model.get_weights(),
            history["val_loss"],
            [set(each.get_vocabulary()) for each in lookups.values()],
        )

    import keras
    import scipy.sparse

    vectors = [Vectors.sparse(1 << 18, {n: 1.0, 9999 * n + 99: 0.5}) for n in range(16)]
    vectors[3] = Vectors.dense(vectors[3].toArray())
    rows = [
        Row(
            x=x,
            y=float(n % 3),
            seen=["old", f"new {n % 2}"] if n else None,
            m={"k": "v"} if n % 2 else {"l": "w"},
        )
        for n, x in enumerate(vectors)
    ]
    frame = spark.createDataFrame(spark.sparkContext.parallelize(rows, 1), samplingRatio=1.0)
    report = TFCluster.run(spark, main, None, 2).train(frame, 2, validation=frame, cache=True)
    x, y = scipy.sparse.csr_matrix([each.toArray() for each in vectors], dtype="float32"), np.arange(16.0) % 3
    alone = sparse_model(keras)
    history = alone.fit(x, y, 8, 2, shuffle=False, validation_data=(x, y), verbose=0).history
    for weights, losses, vocabularies in report.results:
        for got, wanted in zip([*weights, losses], [*alone.get_weights(), history["val_loss"]], strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5)
        assert vocabularies == [{"[UNK]", "new 0", "new 1"}, {"[UNK]", "v", "none"}]


def test_fill_null_also_fills_nan_in_every_kind_of_column(no_leaks):
    nan = float("nan")

    def main(fill, ctx):
        [batch] = ctx.get_data_feed().batches(9, fill_null=fill, dtypes={"sparse": "sparse"})
        batch["sparse"] = batch["sparse"].toarray()
        return {name: [np.asarray(row).tolist() for row in column] for name, column in batch.items()}

    rows = [
        {"one": nan, "pair": [nan, 1.0], "some": [nan], "sparse": Vectors.sparse(2, [1], [nan])},
        {"one": None, "pair": [2.0, nan], "some": [3.0, nan], "sparse": Vectors.sparse(2, [0], [4.0])},
    ]
    filled = {"one": [7, 7], "pair": [[7, 1], [2, 7]], "some": [[7], [3, 7]], "sparse": [[0, 7], [4, 0]]}
    assert testing.run_in_process(main, 7, rows) == filled
    by_name = testing.run_in_process(main, {"one": 1, "pair": [8, 9]}, rows)
    assert by_name["pair"] == [[8, 1], [2, 9]] and np.isnan(by_name["some"][0][0])
