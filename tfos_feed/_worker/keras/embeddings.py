"""An embedding's cost in a step follows the rows that it touches.

Keras reads the whole table before it picks rows, and TensorFlow copies a table with sparse updates on each read.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from tfos_feed._worker.keras import weighting
from tfos_feed._worker.keras.exchange import local_replica


@functools.cache
def install() -> None:
    stock = keras.layers.Embedding.call

    @functools.wraps(stock)
    @tf.autograph.experimental.do_not_convert
    def call(layer: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if weighting.current() and isinstance(inputs, tf.Tensor) and not (args or kwargs):
            # With LoRA or a cast, the table is a tensor that has been worked out already.
            table = getattr(layer.embeddings, "value", None)
            if isinstance(table, tf.Variable):
                ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
                copies = tf.distribute.get_strategy().experimental_local_results(table)
                own = copies[local_replica() % len(copies)]
                rows = own.sparse_read(tf.where(ids < 0, ids + table.shape[0], ids))
                return tf.cast(rows, layer.compute_dtype)
        return stock(layer, inputs, *args, **kwargs)

    keras.layers.Embedding.call = call
