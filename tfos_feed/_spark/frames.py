"""A DataFrame as the columns that a task gets from `mapInArrow`. It needs only Spark's public API."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfos_feed._columns import schema, together
from tfos_feed._core.messages import ColumnSpec, Name
from tfos_feed._spark import columns as picking
from tfos_feed._spark.inputs import Source

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from tfos_feed._columns.tables import Heading


class Frame(Source):
    """What is the same for a DataFrame under every engine."""

    has_schema = True

    def __init__(self, frame: DataFrame) -> None:
        self._frame = frame
        self._fields = list(frame.schema.fields)
        self._schema = schema.Schema(self._fields)

    def check(self, form: ColumnSpec) -> None:
        if not form.as_rows:
            schema.picks(self._schema, form)

    def count(self) -> int:
        return int(self._frame.count())

    def columns(self) -> list[Name]:
        return [field.name for field in self._fields]

    def _picked(self, form: ColumnSpec) -> tuple[DataFrame, list[Name], together.Groups | None]:
        """Only what the form asks for, with what `feed_arrow` has to know of it."""
        picks = schema.picks(self._schema, form)
        frame, groups = _grouped(_only(self._frame, picks))
        return frame, [pick.name for pick in picks], groups


def whole_rows(frame: DataFrame) -> tuple[DataFrame, Heading]:
    """All columns, in a form from which a `Table` can make Spark's own rows again."""
    from pyspark.sql.functions import udf

    from tfos_feed._columns.tables import Heading

    fields, columns = list(frame.schema.fields), []
    pickled = udf(lambda value: pickle.dumps(value), "binary", useArrow=False)
    for position, field in enumerate(fields):
        column = picking.column_number(position)
        columns.append(
            (pickled(column) if schema.unsupported(field.dataType) else column).alias(f"p{position}")
        )
    return picking.plainly_named(frame).select(columns), Heading(fields, _binary_type(frame.sparkSession))


def _binary_type(session: SparkSession) -> type:
    setting = "spark.sql.execution.pyspark.binaryAsBytes"  # From Spark 4.1 on.
    return bytes if session.conf.isModifiable(setting) and session.conf.get(setting) == "true" else bytearray


def _only(frame: DataFrame, picks: Sequence[schema.Pick]) -> DataFrame:
    """Under their own names where those will do, since renaming makes Spark copy every row."""
    names = frame.columns
    own = [names[pick.position] for pick in picks if not pick.steps]
    are_plain = all(map(str.isidentifier, names)) and len(set(map(str.lower, names))) == len(names)
    if are_plain and len(set(own)) == len(picks):
        return frame if own == names else frame.select(own)
    frame, columns = picking.picked(frame, picks)
    return frame.select(columns)


def _grouped(frame: DataFrame) -> tuple[DataFrame, together.Groups | None]:
    import pyspark

    groups = together.groups([field.dataType.typeName() for field in frame.schema])
    if groups is None or pyspark.__version__.startswith("3."):
        return frame, None
    return frame.selectExpr(together.expressions(frame.columns, groups)), groups
