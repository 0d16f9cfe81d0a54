"""The results of `cluster.inference` as a DataFrame. Only they can tell its type, so all rows are scored first."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema

from tfos_feed._feeder.inference import open_results
from tfos_feed._spark.connect import shipping
from tfos_feed._spark.connect.pinning import pinned
from tfos_feed._spark.task_errors import data_errors_of_tasks
from tfos_feed.errors import DataError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

Batches = Iterable[pa.RecordBatch]

_COLUMN = "result"
_ALIKE: dict[type, type] = {int: float, bytearray: bytes}
_NO_COLUMN = (
    "Over Spark Connect, results become a column, and these have no one type: {}. Give batch_results numbers, "
    "strings, bytes or arrays, or tuples or dicts of those."
)


def as_frame(rows: DataFrame, score: Callable[[Batches], Batches]) -> DataFrame:
    scoring = shipping.sealed(rows.sparkSession, partial(_scored, score))
    chunks = pinned(rows.mapInArrow(scoring, "kind binary, results binary"))
    with data_errors_of_tasks():
        kinds = {bytes(row.kind) for row in chunks.select("kind").collect()}
    seen = [pa.schema({_COLUMN: kind}) for kind in (pa.null(), *map(pickle.loads, sorted(kinds)))]
    try:
        unified = pa.unify_schemas(seen, promote_options="permissive")
        schema = from_arrow_schema(unified, prefer_timestamp_ntz=True)
    except (pa.ArrowException, TypeError) as error:
        raise DataError(_NO_COLUMN.format(error)) from None
    return chunks.select("results").mapInArrow(partial(_column, unified), schema)


def plain(value: Any, kinds: dict[tuple[str, ...], type], place: tuple[str, ...] = ()) -> Any:
    """As Spark would see it: a tuple is a struct of `_1`, `_2` and so on, unless its fields have names.

    `kinds` gathers the type that each field has had. Arrow would change values to make them alike.
    """
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        plain(value.dtype.type(), kinds, place)  # One number stands for them all.
        return value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        # Python has no finer times, and NumPy would give integers.
        is_too_fine = value.dtype.name in ("datetime64[ns]", "timedelta64[ns]")
        value = (value.astype(f"{value.dtype.kind}8[us]") if is_too_fine else value).tolist()
    if isinstance(value, tuple):
        numbered = [f"_{number + 1}" for number in range(len(value))]
        names = getattr(value, "__fields__", None) or getattr(value, "_fields", numbered)
        if len(set(names)) < len(names):
            raise DataError(_NO_COLUMN.format(f"the fields {list(names)} share a name"))
        value = dict(zip(names, value, strict=True))
    if isinstance(value, Mapping):
        return {str(name): plain(each, kinds, (*place, str(name))) for name, each in value.items()}
    if isinstance(value, list):
        return [plain(each, kinds, place) for each in value]
    kind = _ALIKE.get(type(value), type(value))
    if value is not None and kinds.setdefault(place, kind) is not kind:
        raise DataError(_NO_COLUMN.format(f"{value!r:.40} is unlike the values before it"))
    return value


def _scored(score: Callable[[Batches], Batches], batches: Batches) -> Iterator[pa.RecordBatch]:
    """A row for each chunk."""
    kinds: dict[tuple[str, ...], type] = {}
    for scored in score(batches):
        results = plain(open_results(scored.column(0).to_pylist()), kinds)
        try:
            kind = pa.array(results).type
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(_NO_COLUMN.format(error)) from None
        yield pa.record_batch({"kind": [pickle.dumps(kind)], "results": [pickle.dumps(results)]})


def _column(schema: pa.Schema, batches: Batches) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for chunk in batch.column(0):
            yield pa.record_batch([pa.array(pickle.loads(chunk.as_py()), schema.types[0])], schema=schema)
