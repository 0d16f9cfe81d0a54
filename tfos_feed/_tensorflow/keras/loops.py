"""A custom loop under `strategy.run`. It keeps TensorFlow's rule: the replicas' gradients are summed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tfos_feed._tensorflow import noise
from tfos_feed._tensorflow.aliases import Gradient, Variable
from tfos_feed._tensorflow.keras import batch_norm, replica, sharing
from tfos_feed._tensorflow.keras.team import Team, team_of_replica

if TYPE_CHECKING:
    import keras


def own_noise() -> contextlib.AbstractContextManager[None]:
    """Around a draw of a seed. A step of `fit` has chosen its stream already."""
    is_in_a_loop = replica.current() is None and team_of_replica() is not None
    return noise.stream(replica.number()) if is_in_a_loop else contextlib.nullcontext()


def merge_statistics(team: Team) -> None:
    """After a step in which each replica has normalised its own rows."""
    layers = team.with_own_statistics.values()
    pending = [sharing.merge([each for layer in layers for each in layer.non_trainable_weights])]
    sharing.finish(pending, *sharing.send(team.exchange, pending, tf.constant(1.0)))


def apply(
    team: Team,
    stock: Callable[[list[Gradient]], Any],
    gradients: list[Gradient],
    variables: Sequence[Variable],
) -> None:
    """Keras checks for overflow, accumulates and clips first, and sums last. Here the sum comes first."""
    if team.replicas > 1 and any(getattr(each, "overwrite_with_gradient", False) for each in variables):
        raise ValueError(
            "A custom loop sums the replicas' gradients, which is wrong for variables that are overwritten with "
            "theirs, as float8's scales are. Train this model with fit."
        )
    pending = sharing.update(stock, gradients, variables)
    _, sums = team.exchange.sum([], pending.means)
    sharing.finish([pending], [], sums)


def moments(team: Team, layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor) -> replica.Moments:
    if layer.synchronized or not team.local_norm:
        return batch_norm.of_all_rows(
            layer, inputs, mask, lambda own: replica.context().all_reduce("SUM", own)
        )
    team.with_own_statistics[id(layer)] = layer
    count, mean, variance = batch_norm.of_own_rows(layer, inputs, mask)
    # A replica without rows leaves its moving statistics as they are.
    moving_mean, moving_variance = (
        tf.cast(each, mean.dtype) for each in (layer.moving_mean, layer.moving_variance)
    )
    return tf.where(count > 0, mean, moving_mean), tf.where(count > 0, variance, moving_variance)
