"""What is done with whole columns, whatever their layout.

In a NumPy array, numbers that fit no dtype are objects, and so are strings and bytes that came as objects.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tfos_feed._columns import casts, compiled
from tfos_feed._columns.layouts import (
    OBJECT,
    Column,
    Gaps,
    Ragged,
    Sparse,
    Text,
    buffers_of,
    compiled_for,
    offsets_for,
    owned,
    runs,
)
from tfos_feed._core import nest
from tfos_feed._core.advice import Cure, SetOption
from tfos_feed._core.nest import Path
from tfos_feed.errors import DataError


def is_ragged(column: Column) -> bool:
    return type(column) is Ragged


def holds_arrays(column: Column) -> bool:
    return column.ndim > 1 or is_ragged(column) or _is_opaque(column)


def _is_opaque(column: Column) -> bool:
    """Arrays that differ in rank, such as grey and coloured images, can only be kept as objects."""
    return type(column) is np.ndarray and column.size > 0 and type(column.flat[0]) is np.ndarray


def innermost(column: Column) -> Column:
    while is_ragged(column):
        column = column.items
    return column


def is_text(column: Column) -> bool:
    if type(column) is not np.ndarray:
        return type(column) is Text
    return column.dtype == OBJECT and column.size > 0 and isinstance(column.flat[0], str | bytes)


def kind_of(column: Column) -> tuple[Any, ...]:
    """Equal for columns that can be joined as they are."""
    match column:
        case np.ndarray():
            first = column.flat[0] if column.dtype == OBJECT and column.size else None
            return column.dtype, column.shape[1:], type(first)
        case Text():
            return Text, column.shape[1:]
        case Ragged():
            return Ragged, kind_of(column.items)
        case Sparse():
            return Sparse, column.values.items.dtype
    return Gaps, column.present is not None and kind_of(column.present)


def example(column: Column) -> Column:
    """One small row of the same kind, with an item in it if the column has any."""
    if not is_ragged(column):
        return column[:1].copy()
    items = example(column.items)
    return Ragged(np.array([0, len(items)]), items)


def own(column: Column) -> Column:
    """For rows that have to wait: they then hold neither a slot of shared memory nor a mapped file."""
    match column:
        case np.ndarray():
            return owned(column)
        case Text(kind="string"):
            offsets, data = buffers_of(column.array)
            return Text.of("string", offsets.copy(), data.copy(), column.shape)
        case Text():  # Binary values are mostly large, and then an object for each costs less than another copy.
            return column.objects() if column.size else column.copy()
        case Ragged() | Sparse() | Gaps():
            return type(column)(*(own(getattr(column, name)) for name in column.__slots__))
    return None


def on_items(function: Callable[[Column], Column], column: Column) -> Column:
    return Ragged(column.offsets, on_items(function, column.items)) if is_ragged(column) else function(column)


def as_ragged(column: Column) -> Column:
    if column.ndim == 1:
        return column
    lengths, items = unnest(column)
    return Ragged.of(items, lengths)


def unnest(column: Column) -> tuple[np.ndarray, Column]:
    """Takes the outermost list off each row: its lengths, and one column of all its items."""
    if is_ragged(column):
        return column.lengths, column.items
    column = dense(column)
    if is_ragged(column):
        return unnest(column)
    rows, length, *rest = column.shape
    return np.full(rows, length, np.int64), column.reshape(rows * length, *rest)


def renest(items: Column, lengths: np.ndarray) -> Column:
    """The reverse of `unnest`. Rows of one length give a dense column, unless they are empty."""
    width = int(lengths[0]) if len(lengths) else 0
    if isinstance(items, np.ndarray | Text) and (width or not len(lengths)) and (lengths == width).all():
        return items.reshape(len(lengths), width, *items.shape[1:])
    return Ragged.of(items, lengths)


def regular(column: Column) -> Column:
    """Dense as far as its lengths allow."""
    return renest(regular(column.items), column.lengths) if is_ragged(column) else column


def dense(column: Column) -> Column:
    """With the zeros of its sparse vectors."""
    if is_ragged(column):
        items = dense(column.items)
        return column if items is column.items else renest(items, column.lengths)
    if type(column) is not Sparse:
        return column
    starts = offsets_for(column.sizes)
    values = np.zeros(starts[-1], column.values.items.dtype)
    values[column.indices.items + np.repeat(starts[:-1], column.indices.lengths)] = column.values.items
    return renest(values, column.sizes)


def concat(parts: Sequence[Column], path: Path) -> Column:
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    kinds = set(map(type, parts))
    if kinds == {Gaps}:
        return _concat_gaps(parts, path)
    if kinds == {Sparse}:
        return Sparse(*(concat([getattr(p, name) for p in parts], path) for name in Sparse.__slots__))
    if Sparse in kinds:
        return concat(list(map(dense, parts)), path)
    if Ragged not in kinds and len({part.shape[1:] for part in parts}) == 1:
        return Text.join(parts) if kinds == {Text} else np.concatenate(casts.unify(list(map(plain, parts))))
    if not all(map(holds_arrays, parts)):
        raise DataError(f"{nest.label(path)} holds single values in some rows and arrays in others.")
    if len({_rank(part) for part in parts if len(innermost(part))}) > 1 or any(map(_is_opaque, parts)):
        return np.concatenate([plain(as_ragged(part)) for part in parts])
    lengths, items = zip(*map(unnest, parts), strict=True)
    return Ragged.of(concat(items, path), np.concatenate(lengths))


def _concat_gaps(parts: Sequence[Gaps], path: Path) -> Gaps:
    if parts[0].present is None:
        return Gaps(np.concatenate([part.places for part in parts]), None)
    present = [part.present for part in parts]
    starts = np.cumsum([0, *map(len, present)])  # type: ignore[arg-type]
    places = [np.where(p.places < 0, -1, p.places + start) for p, start in zip(parts, starts, strict=False)]
    return Gaps(np.concatenate(places), concat(present, path))


def _rank(column: Column) -> int:
    return 1 + _rank(column.items) if is_ragged(column) else column.ndim


def truncate(column: Column, count: int) -> Column:
    """The first items of each array, or with a negative count the last."""
    column = as_ragged(column)
    if column.lengths.max(initial=0) <= abs(count):
        return column
    lengths = np.minimum(column.lengths, abs(count))
    starts, offsets = column.offsets[:-1] if count > 0 else column.offsets[1:] - lengths, offsets_for(lengths)
    return Ragged(offsets, column.items[runs(starts, offsets)])


def pad(column: Column, length: int | bool | None, path: Path) -> Column:
    """Fills rows up with zeros or empty strings: to `length`, or if that is True to the longest."""
    if not length:
        return column
    lengths, items = unnest(column)
    return pad_items(pad(items, True, path) if is_ragged(items) else items, lengths, length, path)


def pad_items(items: Column, lengths: np.ndarray, length: int | bool, path: Path) -> Column:
    if type(items) is Text:  # The bytes stay as they are, between more offsets.
        offsets, data = buffers_of(items.array)
        sizes = pad_items(np.diff(offsets).reshape(items.shape), lengths, length, path)
        return Text.of(items.kind, offsets_for(sizes), data, sizes.shape)
    longest = int(lengths.max(initial=0))
    width = longest if length is True else length
    if longest > width:
        raise DataError(
            f"{nest.label(path)} has an array of length {longest}, more than pad={width}.",
            Cure(
                "Nothing is cut off silently: pad further, or give {}.",
                SetOption("truncate", path, str(width)),
            ),
        )
    padded = np.zeros((len(lengths), width, *items.shape[1:]), items.dtype)
    if compiled_for(items):
        compiled.speedups.spread(np.ascontiguousarray(items), lengths, padded)
        return padded
    if is_text(items) or (items.dtype == OBJECT and not items.size):
        padded[...] = items.flat[0][:0] if items.size else ""
    padded[np.arange(width) < lengths[:, None]] = items
    return padded


def plain(column: Column) -> Any:
    """As `batches` hands it out. Only here is an object made for each row."""
    if type(column) is Text:
        return column.objects()
    if type(column) is Sparse:
        from scipy.sparse import csr_array

        parts = column.values.items, column.indices.items, column.indices.offsets.astype(np.int32)
        return csr_array(parts, (len(column), int(column.sizes[0])))
    if type(column) is not Ragged:
        return column
    if is_ragged(items := column.items):
        return casts.objects([plain(regular(items[a:b])) for a, b in pairwise(column.offsets.tolist())])
    items = plain(items)
    if compiled.speedups and type(items) is np.ndarray:
        return compiled.speedups.views(items, np.ascontiguousarray(column.offsets))
    return casts.objects([items[a:b] for a, b in pairwise(column.offsets.tolist())])
