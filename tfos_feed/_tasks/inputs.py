"""Columns as the tensors that a model's signature asks for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tfos_feed._columns import arrays, casts, vectors
from tfos_feed._columns.layouts import Column, Sparse
from tfos_feed._core import nest, signature
from tfos_feed._core.advice import Cure, SetOption
from tfos_feed._core.nest import Path
from tfos_feed._core.signature import Spec
from tfos_feed.errors import DataError


@dataclass(frozen=True)
class Input:
    name: str
    spec: Spec
    path: Path  # Of the column.
    pad: int | bool | None

    def cast(self, column: Column) -> Column:
        column = column if self.spec.sparse else arrays.dense(column)
        if isinstance(column, Sparse):
            return Sparse(column.sizes, column.indices, arrays.on_items(self._cast, column.values))
        return arrays.on_items(
            self._cast, column if self.pad is True else arrays.pad(column, self.pad, self.path)
        )

    def row_shapes(self, column: Column) -> list[np.ndarray]:
        """Numbers for each row, which are equal for rows that can share a batch."""
        found: list[np.ndarray] = []
        ends = np.arange(len(column) + 1)
        while arrays.is_ragged(column) and not (self.pad or self.spec.ragged_rank):
            ends, column = column.offsets[ends], column.items
            found.append(np.diff(ends))
        return found

    def tensors(self, column: Column) -> dict[str, Any]:
        import tensorflow as tf

        if self.pad is True:
            column = arrays.pad(column, True, self.path)
        if self.spec.sparse:
            parts = self._sparse(column)
        elif self.spec.ragged_rank:
            parts = self._ragged(column)
        else:
            return {self.name: tf.constant(self._shaped(column, self.spec.shape), self.spec.dtype)}
        if self.spec.parts:
            return {
                name: tf.constant(part, dtype)
                for (name, dtype), part in zip(self.spec.parts, parts, strict=True)
            }
        if self.spec.sparse:
            return {self.name: tf.SparseTensor(*parts)}
        values = tf.constant(parts[0], self.spec.dtype)
        return {self.name: tf.RaggedTensor.from_nested_row_splits(values, parts[1:], validate=False)}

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
                "its values would change" + ". To round them, cast it to double in Spark" * may_round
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
        if not arrays.is_ragged(column):
            return column
        lengths, items = column.lengths, self._dense(column.items)
        if (lengths != lengths[:1]).any():
            raise self._misfit(
                "its arrays differ in length", Cure("Give {}.", SetOption("pad", self.path, "True"))
            )
        return items.reshape(len(column), int(lengths.max(initial=0)), *items.shape[1:])

    def _ragged(self, column: Column) -> list[np.ndarray]:
        """The values, and the offsets along each varying axis."""
        offsets = []
        for _ in range(self.spec.ragged_rank):
            if not arrays.holds_arrays(column):
                raise self._misfit("it has too few axes")
            column = arrays.as_ragged(column)
            offsets.append(column.offsets)
            column = column.items
        shape = self.spec.shape and self.spec.shape[self.spec.ragged_rank :]
        if shape and not len(column):
            return [
                np.empty([size or 0 for size in (0, *shape[1:])], arrays.innermost(column).dtype),
                *offsets,
            ]
        return [self._shaped(column, shape), *offsets]

    def _sparse(self, column: Column) -> list[np.ndarray]:
        if not isinstance(column, Sparse):
            column = vectors.of_dense(self._shaped(column, (None, None)))
        size = int(column.sizes[0])
        if (self.spec.shape or (None,))[-1] not in (None, size):
            raise self._misfit(f"its vectors have the size {size:,}")
        return [vectors.coordinates(column), column.values.items, np.array([len(column), size], np.int64)]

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
