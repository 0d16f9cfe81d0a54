"""A column as tensors. A dataset's types are fixed by its first rows, and every later batch is held to them.

A batch crosses into TensorFlow as few flat arrays, and ops give those their shapes, in a graph or at once.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_feed._columns import arrays, casts, shaping, vectors
from tfos_feed._columns.layouts import (
    OBJECT,
    Column,
    Dense,
    Ragged,
    Sparse,
    Text,
    as_array,
    as_dense,
    buffers_of,
    owned,
)
from tfos_feed._core import nest
from tfos_feed._core.advice import Cure, SetOption
from tfos_feed._core.nest import Path
from tfos_feed._tensorflow.aliases import Tensor
from tfos_feed.errors import DataError

_STRING_TYPES = [tf.string, tf.int64, tf.int64]


def _string_arrays(text: Text) -> list[np.ndarray]:
    """One buffer, and where each value lies: a Python object for each would cost ten times as much."""
    offsets, data = buffers_of(text.array)
    offsets = offsets.astype(np.int64, copy=False)
    return [casts.objects([data.tobytes()]), offsets[:-1], offsets[1:] - offsets[:-1]]


def _shaped(tensor: tf.Tensor, *shape: int | None) -> tf.Tensor:
    """A graph does not know the shape of what comes from Python."""
    return tensor if tf.executing_eagerly() else tf.ensure_shape(tensor, shape)


def _strings(given: Iterator[tf.Tensor]) -> tf.Tensor:
    buffer, starts, lengths = (_shaped(next(given), size) for size in (1, None, None))
    return tf.raw_ops.Substr(input=buffer, pos=starts, len=lengths)


def _constants(made: Iterable[np.ndarray], types: Sequence[tf.DType]) -> Iterator[tf.Tensor]:
    """TensorFlow may use an array's memory as it is, so that must lie in no slot."""
    return (tf.constant(owned(array), kind) for array, kind in zip(made, types, strict=True))


@dataclass(frozen=True)
class SparseLayout:
    dtype: np.dtype
    size: int
    group = None

    @property
    def types(self) -> list[tf.DType]:
        return [tf.int64, tf.as_dtype(self.dtype), tf.int64]

    def arrays(self, column: Sparse) -> list[np.ndarray]:
        return [
            vectors.coordinates(column),
            column.values.items,
            np.array([len(column), self.size], np.int64),
        ]

    def tensor(self, given: Iterator[tf.Tensor]) -> Tensor:
        pairs, values, shape = _shaped(next(given), None, 2), _shaped(next(given), None), next(given)
        return tf.SparseTensor(
            pairs, values, shape if tf.executing_eagerly() else tf.stack([shape[0], self.size])
        )


@dataclass(frozen=True)
class Layout:
    path: Path
    dtype: np.dtype
    varying: int  # How many axes after the batch's differ from row to row.
    inner: tuple[int, ...]  # The axes after those.
    pad: int | bool | None
    text: str | None  # The kind of Arrow's values, if they come as such.

    @property
    def group(self) -> str | None:
        """Columns of single values in one group can cross as one array."""
        is_single = not (self.varying or self.inner or self.pad)
        return (self.text or (None if self.dtype == OBJECT else self.dtype.name)) if is_single else None

    @property
    def types(self) -> list[tf.DType]:
        """Of the arrays from `arrays`. Dates and times are counts of their unit since 1970."""
        if self.text:
            return [*_STRING_TYPES, *[tf.int64] * (1 if self.pad else self.varying)]
        kind = self.dtype.kind
        values = tf.string if kind == "O" else tf.int64 if kind in "mM" else tf.as_dtype(self.dtype)
        return [values] if self.pad else [values] + [tf.int64] * self.varying

    @cached_property
    def _ready(self) -> Any:
        """What a column is like if it can go to TensorFlow as it is."""
        return None if self.dtype.kind in "OmM" else (self.dtype, self.inner, self.varying)

    def arrays(self, column: Column) -> list[np.ndarray]:
        """The values, and for a ragged tensor the offsets along each varying axis."""
        if isinstance(column, np.ndarray) and (column.dtype, column.shape[1:], 0) == self._ready:
            return [column]
        offsets, items = [], column
        for _ in range(self.varying):
            if len(items) and not isinstance(items, Ragged) and items.ndim == 1:
                raise self._other_shape(items)
            items = arrays.as_ragged(items)
            offsets.append(items.offsets if isinstance(items, Ragged) else np.zeros(1, np.int64))
            items = items.items if isinstance(items, Ragged) else items
        values = self.values(items)
        if self.pad:
            for axis in reversed(range(self.varying)):
                values = arrays.pad_items(
                    values, np.diff(offsets[axis]), True if axis else self.pad, self.path
                )
            offsets = [np.array(values.shape, np.int64)] if self.text else []
        return [*(_string_arrays(values) if isinstance(values, Text) else [values]), *offsets]

    def values(self, items: Column) -> Dense:
        if self.text and isinstance(items, Text) and items.shape[1:] == self.inner:
            return items
        if not len(items):
            items = np.empty((0, *self.inner), self.dtype)
        elif not isinstance(items, np.ndarray) or (items.dtype, items.shape[1:], 0) != self._ready:
            items = self._fitted(items)
        if self.dtype == OBJECT:
            self._check_encodable(items)
        if self.text:
            return Text.of_objects(self.text, items)
        return items.astype(np.int64) if self.dtype.kind in "mM" else items

    def tensor(self, given: Iterator[tf.Tensor]) -> Tensor:
        """Takes its own from the tensors of a whole batch."""
        values = _strings(given) if self.text else next(given)
        if self.pad:
            values = tf.reshape(values, next(given)) if self.text else values
            width = None if self.pad is True else self.pad
            return _shaped(values, None, width, *[None] * (self.varying - 1), *self.inner)
        values = tf.reshape(values, [-1, *self.inner]) if self.text and self.inner else values
        values = _shaped(values, None, *self.inner)
        for offsets in reversed([_shaped(next(given), None) for _ in range(self.varying)]):
            values = tf.RaggedTensor.from_row_splits(values, offsets, validate=False)
        return values

    def _check_encodable(self, items: np.ndarray) -> None:
        for text in (each for each in items.flat if isinstance(each, str) and not each.isascii()):
            try:
                text.encode()
            except UnicodeEncodeError:
                raise DataError(
                    f"{nest.label(self.path)} holds {text[:40]!r}, with a lone surrogate, and a tensor's strings are "
                    "UTF-8. Read its file with the right encoding, or feed it as bytes."
                ) from None

    def _fitted(self, items: Column) -> np.ndarray:
        items = arrays.regular(items)
        if isinstance(items, Ragged | Sparse) or items.shape[1:] != self.inner:
            raise self._other_shape(items)
        items = arrays.plain(items)
        if items.dtype == self.dtype != OBJECT:
            return items
        wrong_kind = items.size and (self.dtype == OBJECT) != arrays.is_text(items)
        fitted = None if wrong_kind else casts.exactly(items, self.dtype)
        if fitted is None:
            wider = repr("float64" if items.dtype == OBJECT else items.dtype.name)
            raise DataError(
                f"{nest.label(self.path)} was {'text' if self.dtype == OBJECT else self.dtype} in the first rows, "
                f"and a later row holds {casts.misfit(items, self.dtype)!r}.",
                Cure("Declare its type, as in {}.", SetOption("dtypes", self.path, wider)),
            )
        return fitted

    def _other_shape(self, items: Column) -> DataError:
        rows = arrays.plain(items if isinstance(items, Ragged) else items[:1])
        shape = next((np.shape(row) for row in rows if np.shape(row) != self.inner), "()")
        return DataError(
            f"{nest.label(self.path)} had the shape {self.inner} in the first rows, and a later row has {shape}.",
            Cure(
                "Declare {}, and to get dense tensors add {}.",
                SetOption("dtypes", self.path, repr("ragged")),
                SetOption("pad"),
            ),
        )


def tensor_of(layout: Layout | SparseLayout, column: Any) -> Tensor:
    """Not in a graph. The tensor is dense, ragged or sparse."""
    return layout.tensor(_constants(layout.arrays(column), layout.types))


def _layout_of(column: Column, path: Path, all_ragged: bool = False, pad: int | bool | None = None) -> Any:
    if isinstance(column, Sparse):
        return SparseLayout(column.values.items.dtype, int(column.sizes[0]))
    varying = 0
    # An axis inside empty arrays has not shown its length.
    while isinstance(column, Ragged) or (
        column.ndim > 1
        and (all_ragged or (pad and not varying) or (not len(column) and 0 in as_dense(column).shape[1:]))
    ):
        varying, column = varying + 1, arrays.unnest(column)[1]
    column = as_dense(column)
    if column.dtype == OBJECT and column.size and not arrays.is_text(column):
        if arrays.holds_arrays(column.reshape(-1)):
            raise DataError(f"{nest.label(path)} holds arrays that differ in their number of axes.")
        misfit = casts.misfit(as_array(column), np.dtype(np.float64))
        raise DataError(
            f"{nest.label(path)} holds {misfit!r}, which no tensor type holds exactly.",
            Cure("Cast it in Spark, or round decimals with {}.", SetOption("dtypes", path, repr("float64"))),
        )
    if column.dtype.type in (np.longdouble, np.clongdouble):
        raise DataError(
            f"{nest.label(path)} is of type {column.dtype}, which no tensor has.",
            Cure("Convert it in Spark, or round it with {}.", SetOption("dtypes", path, repr("float64"))),
        )
    return Layout(path, column.dtype, varying, column.shape[1:], pad, getattr(column, "kind", None))


_Group = list[tuple[int, Any]]  # Layouts, each with its column's place in a block.


def _arrays_of(group: _Group, block: shaping.Block) -> list[np.ndarray]:
    place, first = group[0]
    if len(group) == 1:
        return list(first.arrays(block[place]))
    if first.text:
        return _string_arrays(Text.join([layout.values(block[place]) for place, layout in group]))
    return [np.concatenate([layout.arrays(block[place])[0] for place, layout in group])]


class BatchLayout:
    """Each array costs the same to hand to TensorFlow, so columns of single values go as one for each dtype."""

    def __init__(self, layouts: list[Any]) -> None:
        groups: dict[object, _Group] = {}
        for place, layout in enumerate(layouts):
            groups.setdefault(layout.group or place, []).append((place, layout))
        self._groups = list(groups.values())
        made = [place for group in self._groups for place, _ in group]
        self._order = sorted(range(len(made)), key=made.__getitem__)
        self.types = [kind for group in self._groups for kind in group[0][1].types]

    @classmethod
    def of(cls, first: shaping.Block, shaper: shaping.Shaper) -> BatchLayout:
        columns = zip(map(arrays.own, first), shaper.paths, shaper.pads, strict=True)
        return cls([_layout_of(c, path, shaper.declared(path).ragged, pad) for c, path, pad in columns])

    def arrays(self, block: shaping.Block) -> list[np.ndarray]:
        return [array for group in self._groups for array in _arrays_of(group, block)]

    def at_once(self, block: shaping.Block) -> list[Tensor]:
        """A tensor for each column, where there is no graph."""
        with tf.device("CPU:0"):  # As tf.data's are.
            return self.tensors(_constants(self.arrays(block), self.types))

    def tensors(self, made: Iterable[tf.Tensor]) -> list[Tensor]:
        """A tensor for each column, from the tensors that `arrays` has become."""
        given = iter(made)
        tensors: list[Tensor] = []
        for group in self._groups:
            whole = group[0][1].tensor(given)
            tensors += tf.raw_ops.Split(axis=0, value=whole, num_split=len(group)) if group[1:] else [whole]
        return [tensors[place] for place in self._order]


def as_tensor(column: Column, path: Path) -> Tensor:
    return tensor_of(_layout_of(column, path), column)
