"""Promise 10, for a real DataFrame."""

import datetime as dt
import math
from decimal import Decimal

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import types
from values import same, unbatch

from tfos_feed import DataError, TFCluster

COLUMNS = {
    "byte": (types.ByteType(), [1, -128], "int8"),
    "short": (types.ShortType(), [1, -300], "int16"),
    "int": (types.IntegerType(), [1, 2**31 - 1], "int32"),
    "long": (types.LongType(), [1, 2**63 - 1], "int64"),
    "float": (types.FloatType(), [0.5, math.nan], "float32"),
    "double": (types.DoubleType(), [0.1, math.inf], "float64"),
    "bool": (types.BooleanType(), [True, False], "bool"),
    "a.string": (types.StringType(), ["", "日本語 ☃\0"], "object"),
    "binary": (types.BinaryType(), [b"a\0\0", b""], "object"),
    "date": (types.DateType(), [dt.date(1969, 1, 2), dt.date(2030, 5, 6)], "datetime64[D]"),
    "time": (types.TimestampNTZType(), [dt.datetime(2020, 1, 2, 3, 4, 5, 6)] * 2, "datetime64[us]"),
    "decimal": (types.DecimalType(10, 2), [Decimal("0.10"), Decimal("-12345678.91")], "float64"),
    "matrix": (types.ArrayType(types.ArrayType(types.IntegerType())), [[[1], [2]], [[3], [4]]], "int32"),
    "ragged": (types.ArrayType(types.FloatType()), [[1.0], [2.0, 3.0]], "object"),
}


@pytest.mark.slow
@pytest.mark.connect
def test_every_column_type_from_a_real_dataframe(spark):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        chosen = {name: name for name in [*COLUMNS, "struct", "vector", "utc"]}
        tensors = next(iter(feed.dataset(2, columns=("binary", "date", "ragged", "a.string"))))
        filled = next(feed.batches(2, columns=("null", "null vector"), fill_null=7))
        return (
            next(feed.batches(2, columns=chosen)),
            [t.to_list() if hasattr(t, "to_list") else t.numpy().tolist() for t in tensors],
            filled,
        )

    more = {
        "struct": (types.StructType().add("n", "long"), [(1,), (2,)]),
        "vector": (VectorUDT(), [Vectors.dense(1, 2, 3), Vectors.sparse(3, [2], [9])]),
        "utc": (
            types.TimestampType(),
            [dt.datetime(2020, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=2)))] * 2,
        ),
        "null": (types.IntegerType(), [None, 1]),
        "null vector": (VectorUDT(), [Vectors.sparse(2, [], []), None]),
        "unread": (types.MapType(types.StringType(), types.LongType()), [{}, None]),
    }
    every = {**COLUMNS, **more}
    schema = types.StructType([types.StructField(name, column[0]) for name, column in every.items()])
    frame = spark.createDataFrame(
        list(zip(*(column[1] for column in every.values()), strict=True)), schema
    ).coalesce(1)
    [(batch, tensors, filled)] = TFCluster.run(spark, main, None, 1).train(frame).results
    for name, (_, values, dtype) in COLUMNS.items():
        assert same(values, unbatch(batch[name])) and batch[name].dtype == dtype, name
    assert batch["struct"]["n"].tolist() == [1, 2] and batch["vector"].tolist() == [[1, 2, 3], [0, 0, 9]]
    assert batch["utc"][0] == np.datetime64("2019-12-31T22:00")
    assert tensors == [[b"a\0\0", b""], [-364, 22040], [[1], [2, 3]], [b"", "日本語 ☃\0".encode()]]
    assert unbatch(filled) == [(7, [0, 0]), (1, [7, 7])] and filled[0].dtype == np.int32


@pytest.mark.parametrize(
    ("columns", "message"), [(None, "Column 'm' is of type map<bigint,void>"), ("idd", r"\['id', 'm'\]")]
)
def test_a_dataframes_columns_are_refused_before_any_job_runs(spark, columns, message):
    cluster = TFCluster.run(
        spark, lambda args, ctx: list(ctx.get_data_feed().batches(2, columns=columns)), None, 1
    )
    jobs = spark.sparkContext.statusTracker().getJobIdsForGroup
    before = max(jobs())
    with pytest.raises(DataError, match=message):
        cluster.train(
            spark.range(4).where("assert_true(id < 0) IS NULL").selectExpr("id", "map(id, null) as m")
        )
    assert max(jobs()) == before + 1  # The one that shows the failure in Spark.
