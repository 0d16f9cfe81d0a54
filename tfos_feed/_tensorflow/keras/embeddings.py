"""An embedding's cost in a step follows the rows that it touches.

Keras reads the whole table before it picks rows, and TensorFlow copies a table with sparse updates on each read.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import tensorflow as tf

from tfos_feed._tensorflow.keras import replica

if TYPE_CHECKING:
    import keras


def look_up(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor | None:
    """None where Keras has to do it: with LoRA or a cast, the table is a tensor that has been worked out already."""
    table = getattr(layer.embeddings, "value", None)
    if not (isinstance(inputs, tf.Tensor) and isinstance(table, tf.Variable)):
        return None
    ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
    rows = replica.own_copy(table).sparse_read(tf.where(ids < 0, ids + table.shape[0], ids))
    return tf.cast(rows, layer.compute_dtype)
