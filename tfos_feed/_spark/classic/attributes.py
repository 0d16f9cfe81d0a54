"""A DataFrame's columns as Spark knows them: by an id, which `df["key"]` and a table's alias go by."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pyspark.sql import Column

from tfos_feed._spark.classic.context import jvm_of

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject
    from pyspark.sql import Column as SparkColumn
    from pyspark.sql import DataFrame


def columns_at(frame: DataFrame, positions: Iterable[int]) -> list[SparkColumn]:
    attributes = _attributes(frame)
    return [_column(frame, attributes.apply(position)) for position in positions]


def as_before(frame: DataFrame, before: DataFrame) -> DataFrame:
    """`frame` starts with copies of the columns of `before`, which become those very columns again."""
    jvm, now, then = jvm_of(frame.sparkSession), _attributes(frame), _attributes(before)
    alias = jvm.org.apache.spark.sql.catalyst.expressions.Alias
    nothing = jvm.PythonUtils.toSeq([])
    columns = columns_at(frame, range(now.size()))
    for position in range(then.size()):
        old = then.apply(position)
        metadata = jvm.scala.Option.apply(old.metadata())
        same = alias(now.apply(position), old.name(), old.exprId(), old.qualifier(), metadata, nothing)
        columns[position] = _column(frame, same)
    return frame.select(*columns)


def _attributes(frame: DataFrame) -> JavaObject:
    return frame._jdf.queryExecution().analyzed().output().toIndexedSeq()


def _column(frame: DataFrame, expression: JavaObject) -> SparkColumn:
    import pyspark

    sql = jvm_of(frame.sparkSession).org.apache.spark.sql
    if pyspark.__version__.startswith("3."):
        return Column(sql.Column(expression))
    return Column(sql.Column(sql.classic.ExpressionColumnNode.apply(expression)))
