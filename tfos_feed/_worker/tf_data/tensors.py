"""A column as tensors. A dataset's types are fixed by its first rows, and every later batch is held to them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_feed._columns import arrays
from tfos_feed._core import nest
from tfos_feed._core.nest import Path
from tfos_feed._worker.batches import shaping
from tfos_feed.errors import DataError


@dataclass(frozen=True)
class Layout:
    path: Path
    dtype: np.dtype
    varying: int  # How many axes after the batch's differ from row to row.
    inner: tuple[int, ...]  # The axes after those.
    pad: int | bool | None

    @classmethod
    def of(
        cls, column: np.ndarray, path: Path, all_ragged: bool = False, pad: int | bool | None = None
    ) -> "Layout":
        varying = 0
        while arrays.is_ragged(column) or (column.ndim > 1 and (all_ragged or (pad and not varying))):
            varying, column = varying + 1, arrays.unnest(column, path)[1]
        if column.dtype == object and column.size and not arrays.is_text(column):
            raise DataError(
                f"{nest.label(path)} holds {shaping.misfit(column, np.dtype(np.float64))!r}, which no tensor type "
                f"holds exactly. Cast it in Spark, or round decimals with "
                f"{nest.how_to_set('dtypes', path, repr('float64'))}."
            )
        return cls(path, column.dtype, varying, column.shape[1:], pad)

    @property
    def types(self) -> list[Any]:
        """Of the arrays from `arrays`. Dates and times are counts of their unit since 1970."""
        values = (
            tf.string
            if self.dtype == object
            else tf.int64
            if self.dtype.kind in "mM"
            else tf.as_dtype(self.dtype)
        )
        return [values] if self.pad else [values] + [tf.int64] * self.varying

    @cached_property
    def _ready(self) -> Any:
        """What a column is like if it can go to TensorFlow as it is."""
        return None if self.dtype.kind in "OmM" else (self.dtype, self.inner, self.varying)

    def arrays(self, column: np.ndarray) -> list[np.ndarray]:
        """The values, and for a ragged tensor the lengths along each varying axis."""
        if (column.dtype, column.shape[1:], 0) == self._ready:
            return [column]
        lengths, items = [], column
        for _ in range(self.varying):
            if items.size and items.ndim == 1 and not arrays.is_ragged(items):
                raise self._other_shape(items)
            each, items = arrays.unnest(items, self.path) if len(items) else (np.zeros(0, np.int64), items)
            lengths.append(each)
        if not len(items):
            items = np.empty((0, *self.inner), self.dtype)
        if items.dtype != self.dtype or items.shape[1:] != self.inner or self.dtype == object:
            items = self._fitted(items)
        if self.dtype.kind in "mM":
            items = items.astype(np.int64)
        if not self.pad:
            return [items, *lengths]
        for axis in reversed(range(self.varying)):
            width = True if axis else self.pad
            items = shaping.pad_items(items, lengths[axis], width, self.path)
        return [items]

    def tensor(self, given: Iterator[Any]) -> Any:
        """Takes its own from the tensors of a whole batch."""
        values = next(given)
        if self.pad:
            width = None if self.pad is True else self.pad
            return tf.ensure_shape(values, [None, width, *[None] * (self.varying - 1), *self.inner])
        values.set_shape([None, *self.inner])
        lengths = [tf.ensure_shape(next(given), [None]) for _ in range(self.varying)]
        return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False) if lengths else values

    def _fitted(self, items: np.ndarray) -> np.ndarray:
        if arrays.is_ragged(items) and len({row.shape for row in items}) == 1:
            lengths, inner = arrays.unnest(items, self.path)
            items = arrays.renest(inner, lengths)
        if arrays.is_ragged(items) or items.shape[1:] != self.inner:
            raise self._other_shape(items)
        wrong_kind = items.size and (self.dtype == object) != arrays.is_text(items)
        fitted = None if wrong_kind else arrays.exactly(items, self.dtype)
        if fitted is None:
            wider = nest.how_to_set(
                "dtypes", self.path, repr("float64" if items.dtype == object else items.dtype.name)
            )
            raise DataError(
                f"{nest.label(self.path)} was {'text' if self.dtype == object else self.dtype} in the first rows, "
                f"and a later row holds {shaping.misfit(items, self.dtype)!r}. Declare its type, as in {wider}."
            )
        return fitted

    def _other_shape(self, items: np.ndarray) -> DataError:
        rows = items if arrays.is_ragged(items) else items[:1]
        shape = next((np.shape(row) for row in rows if np.shape(row) != self.inner), "()")
        return DataError(
            f"{nest.label(self.path)} had the shape {self.inner} in the first rows, and a later row has {shape}. "
            f"Declare {nest.how_to_set('dtypes', self.path, repr('ragged'))}, and to get dense tensors add pad=."
        )


class BatchLayout:
    """Each array costs the same to hand to TensorFlow, so columns of single numbers go as one for each dtype."""

    def __init__(self, layouts: list[Layout]) -> None:
        groups: dict[object, list[tuple[int, Layout]]] = {}
        for place, layout in enumerate(layouts):
            single = not (layout.varying or layout.inner or layout.pad or layout.dtype == object)
            groups.setdefault(layout.dtype.name if single else place, []).append((place, layout))
        self._groups = list(groups.values())
        self.types = [kind for group in self._groups for kind in group[0][1].types]

    def arrays(self, block: shaping.Block) -> list[np.ndarray]:
        made = []
        for group in self._groups:
            own = [array for place, layout in group for array in layout.arrays(block[place])]
            made += own if len(group) == 1 else [np.array(own)]
        return made

    def tensors(self, made: list[Any]) -> list[Any]:
        """A tensor for each column, from the tensors that `arrays` has become."""
        given, tensors = iter(made), {}
        for group in self._groups:
            own = given if len(group) == 1 else iter(tf.unstack(next(given), len(group)))
            tensors.update({place: layout.tensor(own) for place, layout in group})
        return [tensors[place] for place in sorted(tensors)]


def as_tensor(column: np.ndarray, path: Path) -> Any:
    layout = Layout.of(column, path)
    return layout.tensor(map(tf.constant, layout.arrays(column), layout.types))
