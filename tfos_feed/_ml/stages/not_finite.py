"""After a fit has come to NaN: which of its columns held NaN or infinity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.sql import functions
from pyspark.sql.types import ArrayType, DataType, DoubleType, MapType, StructType

from tfos_feed._columns.request import PerColumn
from tfos_feed._core import nest
from tfos_feed._core.advice import Cure, SetOption
from tfos_feed._core.nest import Nest
from tfos_feed._ml.scoring import transform
from tfos_feed._spark.columns import picked
from tfos_feed.errors import ClusterError, DataError

if TYPE_CHECKING:
    from pyspark.sql import Column as SparkColumn
    from pyspark.sql import DataFrame


def error_for(what: str, frames: Sequence[DataFrame], names: Nest, fill_null: PerColumn) -> ClusterError:
    """`what` is the sentence from the workers, and `names` is a nest of the columns that were fed."""
    found: dict[str, None] = {}
    for frame in frames:
        picks = transform.picks_of(frame, names, "ml")
        plain, columns = picked(frame, picks)
        tests = (
            _is_bad(column, pick.kind, nest.option_for(fill_null, (pick.name,)) is None)
            for column, pick in zip(columns, picks, strict=True)
        )
        [answers] = plain.select(*map(functions.max, tests)).collect()
        found |= {str(pick.name): None for pick, is_bad in zip(picks, answers, strict=True) if is_bad}
    if not found:
        return ClusterError(
            f"{what} No column held NaN or infinity. Scale the features and the labels, lower the learning rate, or "
            "clip the gradients."
        )
    cure = Cure("Drop such rows in Spark, or fill NaN with {}.", SetOption("fill_null", (next(iter(found)),)))
    return DataError(f"{what} These columns held NaN or infinity: {list(found)}.", cure)._worded_for("ml")


def _is_bad(column: SparkColumn, kind: DataType, counts_nan: bool) -> SparkColumn:
    name = kind.typeName()
    if name in ("float", "double"):
        is_infinite = functions.abs(column) == float("inf")
        return is_infinite | functions.isnan(column) if counts_nan else is_infinite
    if name == "vectorudt":
        for_null = array_to_vector(functions.array(functions.lit(0.0)))
        values = vector_to_array(functions.coalesce(column, for_null))
        return _is_bad(values, ArrayType(DoubleType()), counts_nan)
    if isinstance(kind, ArrayType):
        return functions.exists(column, lambda item: _is_bad(item, kind.elementType, counts_nan))
    if isinstance(kind, MapType):
        return functions.exists(
            functions.map_values(column), lambda item: _is_bad(item, kind.valueType, counts_nan)
        )
    is_bad = functions.lit(False)
    for field in kind.fields if isinstance(kind, StructType) else ():
        is_bad |= _is_bad(column.getField(field.name), field.dataType, counts_nan)
    return is_bad
