"""NumPy arrays in other types. Nothing here changes a value silently."""

import decimal
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfos_feed._columns.layouts import OBJECT

_NUMERIC = "biufc"


def objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, OBJECT, len(values))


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


def misfit(column: np.ndarray, dtype: np.dtype, rounding: bool = False) -> Any:
    """A value that keeps the column from being `dtype`."""
    values = column.reshape(-1)
    while len(values) > 1:
        half = values[: len(values) // 2]
        values = half if exactly(half, dtype, rounding) is None else values[len(half) :]
    return values.tolist()[0]
