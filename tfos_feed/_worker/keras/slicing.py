"""The rows of a batch of tensors, be they dense, ragged or sparse."""

from typing import Any

import tensorflow as tf


def rows(batch: Any) -> Any:
    """A plain number where it is known while tracing."""
    columns = (each for each in tf.nest.flatten(batch) if getattr(getattr(each, "shape", None), "rank", 0))
    first = next(columns, None)
    if first is None:
        return 1
    if first.shape[0] is not None:
        return first.shape[0]
    return first.nrows(tf.int64) if isinstance(first, tf.RaggedTensor) else tf.shape(first, tf.int64)[0]


def part(batch: Any, number: Any, parts: int) -> Any:
    if parts == 1:
        return batch
    start, end = ((rows(batch) * n + parts - 1) // parts for n in (number, number + 1))

    def cut(column: Any) -> Any:
        if not isinstance(column, tf.SparseTensor):
            return column if column is None else column[start:end]
        inner = column.dense_shape[1:]
        size = tf.concat([tf.cast([end - start], tf.int64), inner], 0)
        sliced = tf.sparse.slice(column, tf.concat([tf.cast([start], tf.int64), 0 * inner], 0), size)
        sliced.set_shape([None, *column.shape[1:]])
        return sliced

    return tf.nest.map_structure(cut, batch)


def empty(specs: Any) -> Any:
    def like(spec: Any) -> Any:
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
