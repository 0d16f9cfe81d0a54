"""A DataFrame's columns as Spark knows them: by an id, which `df["key"]` and a table's alias go by."""

from typing import Any

from pyspark.sql import Column


def column_at(frame: Any, position: int) -> Any:
    """Whatever its name is, and however many columns have it."""
    return _column(frame, _attributes(frame).apply(position))


def as_before(frame: Any, before: Any) -> Any:
    """`frame` starts with copies of the columns of `before`, which become those very columns again."""
    jvm, now, then = frame.sparkSession._jvm, _attributes(frame), _attributes(before)
    alias = jvm.org.apache.spark.sql.catalyst.expressions.Alias
    nothing = jvm.PythonUtils.toSeq([])
    columns = [column_at(frame, position) for position in range(now.size())]
    for position in range(then.size()):
        old = then.apply(position)
        metadata = jvm.scala.Option.apply(old.metadata())
        same = alias(now.apply(position), old.name(), old.exprId(), old.qualifier(), metadata, nothing)
        columns[position] = _column(frame, same)
    return frame.select(*columns)


def _attributes(frame: Any) -> Any:
    return frame._jdf.queryExecution().analyzed().output()


def _column(frame: Any, expression: Any) -> Any:
    import pyspark

    sql = frame.sparkSession._jvm.org.apache.spark.sql
    if pyspark.__version__.startswith("3."):
        return Column(sql.Column(expression))
    return Column(sql.Column(sql.classic.ExpressionColumnNode.apply(expression)))
