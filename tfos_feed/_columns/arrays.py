"""What is done with whole columns, whatever their layout.

In a NumPy array, numbers that fit no dtype are objects, and so are strings and bytes that came as objects.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tfos_feed._columns import casts, compiled
from tfos_feed._columns.layouts import (
    OBJECT,
    Column,
    Dense,
    Gaps,
    Ragged,
    Sparse,
    Text,
    Unfilled,
    are_all,
    as_array,
    as_dense,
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


def holds_arrays(column: Column) -> bool:
    return column.ndim > 1 or isinstance(column, Ragged) or _is_opaque(column)


def _is_opaque(column: Column) -> bool:
    """Arrays that differ in rank, such as grey and coloured images, can only be kept as objects."""
    return isinstance(column, np.ndarray) and column.size > 0 and type(column.flat[0]) is np.ndarray


def innermost(column: Column) -> Dense | Sparse:
    while isinstance(column, Ragged):
        column = column.items
    return column


def is_text(column: Column) -> bool:
    if not isinstance(column, np.ndarray):
        return isinstance(column, Text)
    return column.dtype == OBJECT and column.size > 0 and isinstance(column.flat[0], str | bytes)


def kind_of(column: Unfilled) -> tuple[object, ...]:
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
    if not isinstance(column, Ragged):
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
        case Ragged():
            return _own_ragged(column)
    return Sparse(owned(column.sizes), _own_ragged(column.indices), _own_ragged(column.values))


def _own_ragged(column: Ragged) -> Ragged:
    return Ragged(owned(column.offsets), own(column.items))


def on_items(function: Callable[[Column], Column], column: Column) -> Column:
    return (
        Ragged(column.offsets, on_items(function, column.items))
        if isinstance(column, Ragged)
        else function(column)
    )


def as_ragged(column: Column) -> Column:
    if column.ndim == 1:
        return column
    lengths, items = unnest(column)
    return Ragged.of(items, lengths)


def unnest(column: Column) -> tuple[np.ndarray, Column]:
    """Takes the outermost list off each row: its lengths, and one column of all its items."""
    if isinstance(column, Ragged):
        return column.lengths, column.items
    column = dense(column)
    if isinstance(column, Ragged):
        return unnest(column)
    rows, length, *rest = column.shape
    return np.full(rows, length, np.int64), column.reshape(rows * length, *rest)


def renest(items: Column, lengths: np.ndarray) -> Dense | Ragged:
    """The reverse of `unnest`. Rows of one length give a dense column, unless they are empty."""
    width = int(lengths[0]) if len(lengths) else 0
    if isinstance(items, np.ndarray | Text) and (width or not len(lengths)) and (lengths == width).all():
        return items.reshape(len(lengths), width, *items.shape[1:])
    return Ragged.of(items, lengths)


def regular(column: Column) -> Column:
    """Dense as far as its lengths allow."""
    return renest(regular(column.items), column.lengths) if isinstance(column, Ragged) else column


def dense(column: Column) -> Dense | Ragged:
    """With the zeros of its sparse vectors."""
    if isinstance(column, Ragged):
        items = dense(column.items)
        return column if items is column.items else renest(items, column.lengths)
    if not isinstance(column, Sparse):
        return column
    starts = offsets_for(column.sizes)
    values = np.zeros(starts[-1], column.values.items.dtype)
    values[column.indices.items + np.repeat(starts[:-1], column.indices.lengths)] = column.values.items
    return renest(values, column.sizes)


def concat(parts: Sequence[Column], path: Path) -> Column:
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if are_all(parts, Sparse):
        sizes = np.concatenate([part.sizes for part in parts])
        indices = _concat_ragged([part.indices for part in parts], path)
        return Sparse(sizes, indices, _concat_ragged([part.values for part in parts], path))
    kinds = set(map(type, parts))
    if Sparse in kinds:
        return concat(list(map(dense, parts)), path)
    if Ragged not in kinds and len({as_dense(part).shape[1:] for part in parts}) == 1:
        if are_all(parts, Text):
            return Text.join(parts)
        return np.concatenate(casts.unify(list(map(plain, parts))))
    if not all(map(holds_arrays, parts)):
        raise DataError(f"{nest.label(path)} holds single values in some rows and arrays in others.")
    if len({_rank(part) for part in parts if len(innermost(part))}) > 1 or any(map(_is_opaque, parts)):
        return np.concatenate([plain(as_ragged(part)) for part in parts])
    return _concat_ragged(parts, path)


def _concat_ragged(parts: Sequence[Column], path: Path) -> Ragged:
    lengths, items = zip(*map(unnest, parts), strict=True)
    return Ragged.of(concat(items, path), np.concatenate(lengths))


def concat_gaps(parts: Sequence[Gaps], path: Path) -> Gaps:
    """All or none of them have rows that are present."""
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    present = [part.present for part in parts if part.present is not None]
    if not present:
        return Gaps(np.concatenate([part.places for part in parts]), None)
    starts = np.cumsum([0, *map(len, present)])
    places = [np.where(p.places < 0, -1, p.places + start) for p, start in zip(parts, starts, strict=False)]
    return Gaps(np.concatenate(places), concat(present, path))


def _rank(column: Column) -> int:
    return 1 + _rank(column.items) if isinstance(column, Ragged) else column.ndim


def truncate(column: Ragged, count: int) -> Ragged:
    """The first items of each array, or with a negative count the last."""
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
    items = pad(items, True, path) if isinstance(items, Ragged) else items
    return pad_items(as_dense(items), lengths, length, path)


def pad_items(items: Dense, lengths: np.ndarray, length: int | bool, path: Path) -> Dense:
    if isinstance(items, Text):  # The bytes stay as they are, between more offsets.
        offsets, data = buffers_of(items.array)
        sizes = as_array(pad_items(np.diff(offsets).reshape(items.shape), lengths, length, path))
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
    if isinstance(column, Text):
        return column.objects()
    if isinstance(column, Sparse):
        from scipy.sparse import csr_array

        parts = column.values.items, column.indices.items, column.indices.offsets.astype(np.int32)
        return csr_array(parts, (len(column), int(column.sizes[0])))
    if not isinstance(column, Ragged):
        return column
    if isinstance(items := column.items, Ragged):
        return casts.objects([plain(regular(items[a:b])) for a, b in pairwise(column.offsets.tolist())])
    items = plain(items)
    if compiled.speedups and isinstance(items, np.ndarray):
        return compiled.speedups.views(items, np.ascontiguousarray(column.offsets))
    return casts.objects([items[a:b] for a, b in pairwise(column.offsets.tolist())])
