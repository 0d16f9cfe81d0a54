"""What `columns=` has picked, as columns of a DataFrame. It needs only Spark's public API."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfos_feed._columns.schema import Pick, Step

if TYPE_CHECKING:
    from pyspark.sql import Column, DataFrame


def plainly_named(frame: "DataFrame") -> "DataFrame":
    """`mapInArrow` cannot resolve dotted or doubled names."""
    return frame.toDF(*(f"c{position}" for position in range(len(frame.columns))))


def column_number(position: int) -> "Column":
    """Of a frame that is plainly named."""
    from pyspark.sql.functions import col

    return col(f"c{position}")


def picked(frame: "DataFrame", picks: Sequence[Pick]) -> tuple["DataFrame", list["Column"]]:
    """The rows under plain names, and what is picked as columns of those."""
    columns = (inside(column_number(pick.position), pick.steps) for pick in picks)
    return plainly_named(frame), [column.alias(f"p{number}") for number, column in enumerate(columns)]


def inside(column: "Column", steps: tuple[Step, ...]) -> "Column":
    from pyspark.sql.functions import transform

    if not steps:
        return column
    (way, name), rest = steps[0], steps[1:]
    if way == "each":
        return transform(column, lambda item: inside(item, rest))
    return inside(column.getField(name) if way == "field" else column[name], rest)
