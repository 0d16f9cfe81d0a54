"""Columns as the tensors that a model's signature asks for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tfos_feed._columns import arrays, casts, vectors
from tfos_feed._columns.layouts import Column, Ragged, Sparse, as_array, as_dense
from tfos_feed._core import nest, signature
from tfos_feed._core.advice import Cure, SetOption
from tfos_feed._core.nest import Path
from tfos_feed._core.signature import Spec
from tfos_feed.errors import DataError

if TYPE_CHECKING:
    import tensorflow as tf


@dataclass(frozen=True)
class Input:
    name: str
    spec: Spec
    path: Path  # Of the column.
    pad: int | bool | None

    def cast(self, column: Column) -> Column:
        column = column if self.spec.sparse else arrays.dense(column)
        if isinstance(column, Sparse):
            return column.with_values(self._cast(column.values.items))
        return arrays.on_items(
            self._cast, column if self.pad is True else arrays.pad(column, self.pad, self.path)
        )

    def row_shapes(self, column: Column) -> list[np.ndarray]:
        """Numbers for each row, which are equal for rows that can share a batch."""
        found: list[np.ndarray] = []
        ends = np.arange(len(column) + 1)
        while isinstance(column, Ragged) and not (self.pad or self.spec.ragged_rank):
            ends, column = column.offsets[ends], column.items
            found.append(np.diff(ends))
        return found

    def tensors(self, column: Column) -> dict[str, tf.Tensor]:
        import tensorflow as tf

        from tfos_feed._tensorflow import tensors

        if self.pad is True:
            column = arrays.pad(column, True, self.path)
        if self.spec.sparse:
            column = self._sparse(column)
            tensor = tensors.tensor_of(
                tensors.SparseLayout(column.values.items.dtype, int(column.sizes[0])), column
            )
        else:
            column = self._ragged(column, self.spec.ragged_rank)
            items = as_dense(arrays.innermost(column))
            layout = tensors.Layout(
                self.path, items.dtype, self.spec.ragged_rank, items.shape[1:], None, None
            )
            tensor = tensors.tensor_of(layout, column)
        if not self.spec.parts:
            return {self.name: tensor}
        parts = tf.nest.flatten(tensor, expand_composites=True)
        return {
            name: tf.cast(part, dtype) for (name, dtype), part in zip(self.spec.parts, parts, strict=True)
        }

    def _cast(self, items: Column) -> np.ndarray:
        items = arrays.plain(items)
        if self.spec.dtype == "string":
            cast = items.astype(object, copy=False) if arrays.is_text(items) or not items.size else None
        else:
            rounds = self.spec.rounds and items.dtype.kind in "iumM" and "float" in self.spec.dtype
            numbers = items.astype(np.int64).astype(np.float64) if rounds else items
            cast = casts.exactly(numbers, np.dtype(self.spec.dtype), rounding=True)
        if cast is None:
            may_round = items.dtype.kind in "iu" and "float" in self.spec.dtype
            raise self._misfit(
                "its values would change",
                Cure("To round them, cast it to double in Spark.") if may_round else None,
            )
        return cast

    def _shaped(self, column: Column, shape: signature.Shape | None) -> np.ndarray:
        values = self._dense(column)
        if shape is None:
            return values
        if (row := signature.fitted(values.shape[1:], shape[1:])) is None:
            options = SetOption("pad", self.path, "length"), SetOption("truncate", self.path, "length")
            can_pad = values.ndim == len(shape) == 2 and self.path[-1] != "..."
            cure = Cure("To change lengths, give {} or {}.", *options) if can_pad else None
            raise self._misfit(f"a row has the shape {values.shape[1:]}", cure)
        return values.reshape(len(values), *row)

    def _dense(self, column: Column) -> np.ndarray:
        if not isinstance(column, Ragged):
            return as_array(column)
        lengths, items = column.lengths, self._dense(column.items)
        if (lengths != lengths[:1]).any():
            raise self._misfit(
                "its arrays differ in length", Cure("Give {}.", SetOption("pad", self.path, "True"))
            )
        return items.reshape(len(column), int(lengths.max(initial=0)), *items.shape[1:])

    def _ragged(self, column: Column, axes: int) -> Column:
        """With so many varying axes, and the signature's shape inside those."""
        if axes:
            column = arrays.as_ragged(column)
            if not isinstance(column, Ragged):
                raise self._misfit("it has too few axes")
            return Ragged(column.offsets, self._ragged(column.items, axes - 1))
        shape = self.spec.shape and self.spec.shape[self.spec.ragged_rank :]
        if shape and self.spec.ragged_rank and not len(column):
            return np.empty([size or 0 for size in (0, *shape[1:])], as_dense(arrays.innermost(column)).dtype)
        return self._shaped(column, shape)

    def _sparse(self, column: Column) -> Sparse:
        if not isinstance(column, Sparse):
            column = vectors.of_dense(self._shaped(column, (None, None)))
        size = int(column.sizes[0])
        if (self.spec.shape or (None,))[-1] not in (None, size):
            raise self._misfit(f"its vectors have the size {size:,}")
        return column

    def _misfit(self, why: str, cure: Cure | None = None) -> DataError:
        label = (
            f"The stack that starts with {self.path[0]!r}"
            if self.path[-1] == "..."
            else nest.label(self.path)
        )
        return DataError(
            f"{label} does not fit the tensor {self.name!r}, a {self.spec.dtype} of shape {self.spec.shape}: {why}.",
            cure,
        )
