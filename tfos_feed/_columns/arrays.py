"""A column is one NumPy array with a leading axis of rows. Nothing here changes a value silently.

Strings, bytes and numbers that fit no dtype are objects. A *ragged* column is a flat object array
that holds an array for each row.
"""

import datetime
import decimal
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfos_feed._core import nest
from tfos_feed._core.messages import Nulls
from tfos_feed._core.nest import Path
from tfos_feed.errors import DataError

OBJECT = np.dtype(object)
_NUMERIC = "biufc"


@dataclass(frozen=True)
class Hole:
    """Fills a chunk that has only nulls in a column, and so cannot tell the shape of its rows."""

    fill: Any


def objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, OBJECT, len(values))


def is_ragged(column: np.ndarray) -> bool:
    return column.dtype == OBJECT and column.ndim == 1 and len(column) > 0 and type(column[0]) is np.ndarray


def holds_arrays(column: np.ndarray) -> bool:
    return column.ndim > 1 or is_ragged(column)


def is_hole(column: np.ndarray) -> bool:
    return column.dtype == OBJECT and column.size > 0 and isinstance(column.flat[0], Hole)


def has_no_items(column: np.ndarray) -> bool:
    return all(map(has_no_items, column)) if is_ragged(column) else not column.size


def is_text(column: np.ndarray) -> bool:
    return column.dtype == OBJECT and column.size > 0 and isinstance(column.flat[0], str | bytes)


def kind_of(column: np.ndarray) -> tuple[Any, ...]:
    """Equal for columns that can be joined as they are."""
    first = column.flat[0] if column.dtype == OBJECT and column.size else None
    if isinstance(first, np.ndarray):
        items = next((row for row in column.flat if row.size), first)
        return column.dtype, column.shape[1:], kind_of(items)
    return column.dtype, column.shape[1:], type(first)


def as_ragged(column: np.ndarray) -> np.ndarray:
    return column if column.ndim == 1 else objects(list(column))


def unnest(column: np.ndarray, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Takes the outermost list off each row: its lengths, and one column of all its items."""
    if column.ndim > 1:
        rows, length, *rest = column.shape
        return np.full(rows, length, np.int64), column.reshape(rows * length, *rest)
    return np.fromiter(map(len, column), np.int64, len(column)), concat(list(column), path)


def renest(items: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The reverse of `unnest`. Rows of one length give a dense column."""
    if len(lengths) and (lengths == lengths[0]).all() and not is_ragged(items):
        return items.reshape(len(lengths), int(lengths[0]), *items.shape[1:])
    ends = np.cumsum(lengths).tolist()
    return objects([items[start:end] for start, end in zip([0, *ends], ends, strict=False)])


def exactly(column: np.ndarray, dtype: np.dtype, rounding: bool = False) -> np.ndarray | None:
    """The column as `dtype`, or None if that changes a value. `rounding` lets fractions lose digits."""
    if column.dtype == dtype:
        return column
    if dtype == OBJECT:
        return _as_objects(column)
    if column.size == 0:
        return column.astype(dtype)
    source, target = column.dtype.kind, dtype.kind
    if source == "O":
        return _objects_exactly(column, dtype, rounding)
    if source in "mM" and target in "iuf":
        return exactly(column.astype(np.int64), dtype)
    if source != target and not (source in _NUMERIC[:-1] and target in _NUMERIC):
        return None
    try:
        return _round_trip(column, dtype, rounding)
    except OverflowError:  # A time that the unit cannot hold. Before NumPy 2.5, it wraps around.
        return None


def _round_trip(column: np.ndarray, dtype: np.dtype, rounding: bool) -> np.ndarray | None:
    source, target = column.dtype.kind, dtype.kind
    with np.errstate(all="ignore"):
        result = column.astype(dtype)
        if rounding and source == target == "f":
            same = np.isinf(result) == np.isinf(column)
        else:
            back = (result.real if target == "c" != source else result).astype(column.dtype)
            same = (back == column) | ((back != back) & (column != column))
            if source in "iu":
                # A cast can wrap around, or saturate, there and back.
                same &= (result.real < 0) == (column < 0)
                if target == "f":
                    same &= result.astype(np.float64) < float(np.iinfo(column.dtype).max + 1)
    return result if same.all() else None


def _as_objects(column: np.ndarray) -> np.ndarray:
    """NumPy would turn a time that Python's types cannot hold into a bare integer."""
    is_time = column.dtype.kind in "mM"
    return objects(list(column.flat)).reshape(column.shape) if is_time else column.astype(OBJECT)


def _objects_exactly(column: np.ndarray, dtype: np.dtype, rounding: bool) -> np.ndarray | None:
    values = column.ravel().tolist()
    if dtype.kind not in _NUMERIC or not all(isinstance(v, numbers.Number | np.bool_) for v in values):
        return None
    try:
        with np.errstate(all="ignore"):
            result = np.array([v.item() if isinstance(v, np.generic) else v for v in values], dtype)
    except (OverflowError, TypeError, ValueError):
        return None
    for before, after in zip(values, result.tolist(), strict=True):
        if isinstance(before, np.generic):
            before = before.item()
        if before == after or (before != before and after != after):
            continue
        if dtype.kind != "f" or isinstance(before, int) or not np.isfinite(after):
            return None
        # A decimal survives if the double prints as the same digits.
        digits = isinstance(before, decimal.Decimal) and abs(after) < 2**53
        if not (rounding or (digits and decimal.Decimal(repr(after)) == before)):
            return None
    return result.reshape(column.shape)


def unify(parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The same values in one dtype that holds them all, which at worst is `object`."""
    dtypes = {part.dtype for part in parts if part.size} or {parts[0].dtype}
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) == 1 or kinds <= set(_NUMERIC):
        common = np.result_type(*dtypes)
        converted = [each for part in parts if (each := exactly(part, common)) is not None]
        if len(converted) == len(parts):
            return converted
    return list(map(_as_objects, parts))


def concat(parts: Sequence[np.ndarray], path: Path) -> np.ndarray:
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shapes = {None if is_ragged(part) else part.shape[1:] for part in parts}
    if len(shapes) == 1:
        return np.concatenate(unify(parts))
    if () in shapes:
        raise DataError(f"{nest.label(path)} holds single values in some rows and arrays in others.")
    return np.concatenate([as_ragged(part) for part in parts])


def filler(fill: Any, rows: int, like: np.ndarray | None, path: Path) -> np.ndarray:
    """`rows` rows of a fill value, in the shape of the column `like`, and in its dtype where that fits."""
    if fill is None:
        raise _null_error(path)
    if isinstance(fill, datetime.date | datetime.timedelta):
        fill = np.timedelta64(fill) if isinstance(fill, datetime.timedelta) else np.datetime64(fill)
    value = np.asarray(fill)
    if value.dtype.kind in "SU":
        value = np.asarray(fill, OBJECT)
    if like is not None:
        items = like
        while is_ragged(items):
            items = unnest(items, path)[1]
        if value.ndim == 0 and is_ragged(like):
            return objects([items.reshape(-1)[:0]] * rows)
        text = is_text(items) or (items.dtype == OBJECT and not items.size)
        if items.dtype.kind in "mM" and value.dtype.kind in "iu":
            value = value.astype(items.dtype)
        if value.size and (items.size or text) and is_text(value) != text:
            raise DataError(
                f"{nest.label(path)} has a null, and the fill value {fill!r} is of another type than the "
                f"column. Give {nest.how_to_set('fill_null', path, '...')}."
            )
        fitted = exactly(value, items.dtype, rounding=True)
        value = value if fitted is None else fitted
        if value.ndim == 0:
            value = np.broadcast_to(value, like.shape[1:])
    return np.repeat(value[np.newaxis], rows, axis=0)


def with_nulls(present: np.ndarray | None, null: np.ndarray, nulls: Nulls, path: Path) -> np.ndarray:
    """Puts the fill value where `null` is set, and the rows of `present` elsewhere."""
    fill = nest.option_for(nulls.fill, path)
    if fill is None and not nest.names_a_field_of(nulls.fill, path):
        raise _null_error(path)
    if present is None or is_hole(present):
        return objects([Hole(fill)] * len(null))
    if nest.option_for(nulls.varying, path) and len(present):
        present = as_ragged(present)
    both = concat([present, filler(fill, int(null.sum()), present, path)], path)
    return both[np.argsort(np.argsort(null, kind="stable"))]


def _null_error(path: Path) -> DataError:
    return DataError(
        f"{nest.label(path)} has a null. Drop such rows in Spark, or give "
        f"{nest.how_to_set('fill_null', path, '...')}."
    )
