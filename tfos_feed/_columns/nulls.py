"""What becomes of nulls."""

from __future__ import annotations

import datetime
from typing import Any

import numpy as np

from tfos_feed._columns import arrays, casts, vectors
from tfos_feed._columns.layouts import OBJECT, Column, Gaps, Ragged, Sparse, Text, Unfilled, as_dense
from tfos_feed._core import nest
from tfos_feed._core.advice import Cure, SetOption
from tfos_feed._core.messages import Rules
from tfos_feed._core.nest import Nest, Path
from tfos_feed.errors import DataError


def with_nulls(present: Unfilled | None, null: np.ndarray, rules: Rules, path: Path) -> Unfilled:
    """The rows of `present` where `null` is not set. Single values are filled in here, and arrays in the worker."""
    fill = nest.option_for(rules.fill, path)
    if fill is None and not nest.names_a_field_of(rules.fill, path):
        raise _null_error(path)
    places = np.where(null, -1, np.cumsum(~null) - 1)
    if isinstance(present, Gaps):
        return Gaps(np.append(present.places, -1)[places], present.present)
    gaps = Gaps(places, present)
    return gaps if present is None or arrays.holds_arrays(present) else filled(gaps, fill, present, path)


def in_lists(items: Nest, lengths: np.ndarray, rules: Rules, path: Path) -> Nest:
    """A nest of columns as the items of lists. A null among them is filled like the others in its chunk."""

    def listed(at: Path, leaf: Unfilled) -> Column:
        if isinstance(leaf, Gaps):
            like = leaf.present
            if like is not None and (nest.option_for(rules.varying, at) or not len(like)):
                like = arrays.as_ragged(like)
            leaf = filled(leaf, nest.option_for(rules.fill, at), like, at)
        return arrays.renest(leaf, lengths)

    return nest.transform(listed, items, path)


def filled(gaps: Gaps, fill: Any, like: Column | None, path: Path) -> Column:
    """The fill value takes the shape of the rows in `like`, and their type where it fits."""
    row = _filler(fill, like, path)
    both = row if gaps.present is None else arrays.concat([gaps.present, row], path)
    return both[np.where(gaps.places < 0, len(both) - 1, gaps.places)]


def without_nan(items: Column, fill: Any) -> Column:
    """As in Spark's `fillna`, a number fills NaN too. A whole row as the fill gives its value at that place."""
    if isinstance(items, Sparse):
        return items.with_values(without_nan(items.values.items, fill))
    if not isinstance(items, np.ndarray) or items.dtype.kind != "f":
        return items
    value = np.asarray(fill)
    if value.dtype.kind not in "iuf" or value.shape not in ((), items.shape[1:]):
        return items
    is_nan = np.isnan(items)
    return np.where(is_nan, value.astype(items.dtype), items) if is_nan.any() else items


def _filler(fill: Any, like: Column | None, path: Path) -> Column:
    if fill is None:
        raise _null_error(path)
    if isinstance(fill, datetime.date | datetime.timedelta):
        fill = np.timedelta64(fill) if isinstance(fill, datetime.timedelta) else np.datetime64(fill)
    value = np.asarray(fill)
    if value.dtype.kind in "SU":
        value = np.asarray(fill, OBJECT)
    value = value.astype(value.dtype.newbyteorder("="), copy=False)
    if like is None:
        return value[np.newaxis]
    if isinstance(like, Sparse):
        row = _filler(fill, arrays.dense(like[:1]), path)
        if isinstance(row, np.ndarray) and row.ndim == 2 and row.dtype != OBJECT:
            return vectors.of_dense(row)
        return row
    if isinstance(like, Ragged) and not (value.ndim and value.size):
        return Ragged(np.zeros(2, np.int64), like.items[:0])
    items = as_dense(arrays.innermost(arrays.dense(like)))
    text = arrays.is_text(items) or (items.dtype == OBJECT and not items.size)
    if items.dtype.kind in "mM" and value.dtype.kind in "iu":
        value = value.astype(items.dtype)
    if value.size and (items.size or text or not arrays.holds_arrays(like)) and arrays.is_text(value) != text:
        raise DataError(
            f"{nest.label(path)} has a null, and the fill value {fill!r} is of another type than the column.",
            Cure("Give {}.", SetOption("fill_null", path)),
        )
    fitted = casts.exactly(value, items.dtype, rounding=True)
    value = value if fitted is None else fitted
    row = (value if value.ndim else np.broadcast_to(value, items.shape[1:]))[np.newaxis]
    return Text.of_objects(items.kind, row) if isinstance(items, Text) else row


def _null_error(path: Path) -> DataError:
    cure = Cure("Drop such rows in Spark, or give {}.", SetOption("fill_null", path))
    return DataError(f"{nest.label(path)} has a null.", cure)
