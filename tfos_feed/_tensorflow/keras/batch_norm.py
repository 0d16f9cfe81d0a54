"""The statistics of a `BatchNormalization`, over one replica's rows or over all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import tensorflow as tf

from tfos_feed._tensorflow.keras.replica import Moments

if TYPE_CHECKING:
    import keras


def of_own_rows(
    layer: keras.layers.BatchNormalization, inputs: tf.Tensor, mask: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """For each channel the number of values, their mean and their variance. Without values, all are 0."""
    axes = [axis for axis in range(inputs.shape.rank) if axis != layer.axis % inputs.shape.rank]
    if mask is None:
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs), axes)), inputs.dtype)
    else:
        mask = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
        count = tf.reduce_sum(tf.cast(mask, inputs.dtype), axes, keepdims=True)

    def mean_of(values: tf.Tensor) -> tf.Tensor:
        counted = values if mask is None else tf.where(mask, values, tf.zeros_like(values))
        return tf.math.divide_no_nan(tf.reduce_sum(counted, axes, keepdims=True), count)

    mean = mean_of(inputs)
    variance = mean_of(tf.math.squared_difference(inputs, tf.stop_gradient(mean)))
    channels = layer.moving_mean.shape
    return tf.reshape(count + tf.zeros_like(mean), channels), *(
        tf.reshape(v, channels) for v in (mean, variance)
    )


def of_all_rows(
    layer: keras.layers.BatchNormalization,
    inputs: tf.Tensor,
    mask: tf.Tensor,
    add_up: Callable[[tf.Tensor], tf.Tensor],
) -> Moments:
    """`add_up` sums one tensor over the replicas. That is in doubles, as the variance is a difference of squares."""
    count, mean, variance = (tf.cast(each, tf.float64) for each in of_own_rows(layer, inputs, mask))
    count, total, squares = tf.unstack(
        add_up(tf.stack([count, count * mean, count * (variance + mean * mean)]))
    )
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.maximum(tf.math.divide_no_nan(squares, count) - mean * mean, 0)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
