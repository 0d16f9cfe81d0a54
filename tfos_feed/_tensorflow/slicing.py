"""The rows of a batch of tensors, be they dense, ragged or sparse."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_feed._tensorflow.aliases import SpecNest, Tensor, TensorNest


def rows(batch: TensorNest) -> tf.Tensor:
    """A plain number where it is known while tracing."""
    columns = (each for each in tf.nest.flatten(batch) if getattr(getattr(each, "shape", None), "rank", 0))
    first = next(columns, None)
    if first is None:
        return 1
    if first.shape[0] is not None:
        return first.shape[0]
    return first.nrows(tf.int64) if isinstance(first, tf.RaggedTensor) else tf.shape(first, tf.int64)[0]


def part(batch: TensorNest, number: tf.Tensor, parts: int) -> TensorNest:
    if parts == 1:
        return batch
    return cut(batch, *((rows(batch) * n + parts - 1) // parts for n in (number, number + 1)))


def cut(batch: TensorNest, start: tf.Tensor, end: tf.Tensor) -> TensorNest:
    def of_column(column: Tensor) -> Tensor:
        if not isinstance(column, tf.SparseTensor):
            return column if column is None or column.shape.rank == 0 else column[start:end]
        inner = column.dense_shape[1:]
        size = tf.concat([tf.cast([end - start], tf.int64), inner], 0)
        sliced = tf.sparse.slice(column, tf.concat([tf.cast([start], tf.int64), 0 * inner], 0), size)
        sliced.set_shape([None, *column.shape[1:]])
        return sliced

    return tf.nest.map_structure(of_column, batch)


def empty(specs: SpecNest) -> TensorNest:
    def like(spec: tf.TypeSpec) -> Tensor:
        if not hasattr(spec, "shape"):
            return None
        shape = [0, *(size or 0 for size in spec.shape[1:])] if spec.shape.rank else []
        zeros = tf.zeros(shape, spec.dtype)
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensor.from_tensor(
                zeros, ragged_rank=spec.ragged_rank, row_splits_dtype=spec.row_splits_dtype
            )
        return tf.sparse.from_dense(zeros) if isinstance(spec, tf.SparseTensorSpec) else zeros

    return tf.nest.map_structure(like, specs)


def widened(tensor: tf.Tensor, row_shape: Any) -> tf.Tensor:
    """With zeros, or empty strings, at the end of each axis but the first."""
    lacking = tf.concat(
        [tf.zeros([1], tf.int64), tf.cast(row_shape, tf.int64) - tf.shape(tensor, tf.int64)[1:]], 0
    )
    paddings = tf.stack([tf.zeros_like(lacking), lacking], 1)
    return tf.pad(tensor, paddings, constant_values=tf.zeros([], tensor.dtype))


def open_axes(specs: SpecNest) -> list[tuple[int, int]]:
    """The number of each dense tensor, with each axis after its first whose length may differ from batch to batch."""
    return [
        (number, axis)
        for number, spec in enumerate(tf.nest.flatten(specs))
        if isinstance(spec, tf.TensorSpec)
        for axis in range(1, spec.shape.rank or 0)
        if spec.shape[axis] is None
    ]


def for_any_rows(specs: SpecNest) -> SpecNest:
    def relaxed(spec: tf.TypeSpec) -> tf.TypeSpec:
        if not hasattr(spec, "shape"):
            return None
        shape = [None, *spec.shape[1:]] if spec.shape.rank else spec.shape
        if isinstance(spec, tf.RaggedTensorSpec):
            return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
        return (tf.SparseTensorSpec if isinstance(spec, tf.SparseTensorSpec) else tf.TensorSpec)(
            shape, spec.dtype
        )

    return tf.nest.map_structure(relaxed, specs)


def without_optionals(nest: TensorNest) -> TensorNest:
    """Of a batch or its specs. A missing input travels through `tf.data` as an empty Optional, and becomes None."""
    return tf.nest.map_structure(lambda each: each if hasattr(each, "shape") else None, nest)


def common_spec(specs: list[SpecNest]) -> SpecNest:
    """The narrowest that fits them all, or None."""

    def common(first: tf.TypeSpec, *others: Any) -> tf.TypeSpec:
        if any((other is None) != (first is None) for other in others):
            raise ValueError
        if first is not None and (first := first.most_specific_common_supertype(others)) is None:
            raise ValueError
        return first

    with contextlib.suppress(TypeError, ValueError):
        return tf.nest.map_structure(common, *specs)
    return None


def as_tensors(batch: TensorNest) -> TensorNest:
    return tf.nest.map_structure(
        lambda each: tf.constant(each) if isinstance(each, np.ndarray) else each, batch
    )


def spec_of(batch: TensorNest) -> SpecNest:
    return tf.nest.map_structure(lambda each: None if each is None else tf.type_spec_from_value(each), batch)
