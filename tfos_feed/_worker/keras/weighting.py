"""Each row weighs the same in a step of `fit` or `evaluate`, however the rows lie on the replicas.

Keras gives each of R replicas a loss of its own mean over R. With n of the step's N rows, a replica's
gradients and logged loss are then weighed by nR/N, in the step's one collective. A loss that is no mean
over rows (a sum, or a mean over what a mask leaves) is scaled beforehand so that this comes out right,
which takes a small collective of its own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfos_feed._worker import stacks
from tfos_feed._worker.keras import caveats, internals


@dataclass
class Step:
    """One replica's part in a step, while that is traced."""

    rows: Any
    by_rows: bool  # The loss is known to be scaled as Keras does it.
    held: list[Any] | None  # Updates that wait to share a collective with the metrics, if they may.

    @property
    def weight(self) -> Any:
        return self.rows if self.by_rows else None


def current() -> Step | None:
    return getattr(tf.distribute.get_replica_context(), "_tfos_step", None)


@contextlib.contextmanager
def tracing(step: Step, model: Any) -> Iterator[None]:
    context = tf.distribute.get_replica_context()
    context._tfos_step = step
    context.all_reduce = functools.partial(_all_reduce, context.all_reduce, step)
    for metric in internals.output_loss_metrics(model):
        # Keras weighs these by the batch's static size, and by 1 where that is unknown.
        vars(metric).setdefault("update_state", functools.partial(_update_by_rows, metric.update_state))
    try:
        yield
    finally:
        del context._tfos_step, context.all_reduce


def _update_by_rows(stock: Callable[..., Any], values: Any, sample_weight: Any = None) -> Any:
    step = current()
    return stock(values, sample_weight=step.rows if step else sample_weight)


def _all_reduce(
    stock: Callable[..., Any], step: Step, reduce_op: Any, value: Any, options: Any = None
) -> Any:
    """Gradients that flow back through it, as in a synchronised BatchNormalization, change their replica."""

    def with_gradient(change: Callable[[Any, Any], Any], tensor: Any) -> Any:
        @tf.custom_gradient
        def same(x: Any) -> Any:
            return tf.identity(
                x
            ), lambda back: change(back, tf.cast(step.rows, x.dtype)) if step.by_rows else back

        return same(tensor) if isinstance(tensor, tf.Tensor) and tensor.dtype.is_floating else tensor

    sent = tf.nest.map_structure(functools.partial(with_gradient, tf.math.divide_no_nan), value)
    summed = stock(reduce_op, sent, options)
    return tf.nest.map_structure(functools.partial(with_gradient, tf.math.multiply_no_nan), summed)


def reduce_loss(
    stock: Callable[..., Any],
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    loss, step = stock(values, sample_weight, mask, reduction, dtype), current()
    strategy = tf.distribute.get_strategy()
    replicas = strategy.num_replicas_in_sync
    if step is None or replicas == 1:
        return loss
    if reduction in (None, "none"):
        if step.held is not None:
            strategy._caution(caveats.UNREDUCED_LOSS)
            return loss * _share(loss, step, None)
        return loss
    step.by_rows = True
    is_one_value, loss = loss.shape.rank == 0 == tf.convert_to_tensor(values).shape.rank, tf.reduce_sum(loss)
    counted = sample_weight if reduction == "mean_with_sample_weight" else None
    if reduction == "sum":
        loss *= _share(loss, step, None)
    elif is_one_value:
        strategy._caution(caveats.ONE_VALUE_LOSS)
        loss /= replicas
    elif mask is not None or counted is not None:
        loss *= _share(loss, step, stock(tf.ones_like(values), counted, mask, "sum", "float32"))
    if stacks.is_inside("update_state"):  # A loss that serves as a metric is to be the whole step's.
        weighed = tf.math.multiply_no_nan(tf.cast(loss, tf.float32), step.rows)
        (total, rows), _ = strategy._exchange.sum([weighed, step.rows])
        return tf.cast(total * replicas / rows, loss.dtype)
    # What a layer adds with add_loss is divided by the replicas later.
    return loss * replicas if stacks.is_in_a_layer() else loss


def _share(loss: Any, step: Step, divisor: Any) -> Any:
    """The factor for a loss that has been divided by `divisor` and by the replicas; or for None, by neither."""
    strategy = tf.distribute.get_strategy()
    own = tf.constant(1.0) if divisor is None else tf.stop_gradient(tf.reduce_sum(divisor))
    (total, rows), _ = strategy._exchange.sum([own, step.rows])
    return tf.cast(tf.math.divide_no_nan(own * rows, total * step.rows), loss.dtype)


def layers_that_sum_their_activity(model: Any) -> list[Any]:
    """Older versions of Keras 3 sum an activity regularizer over the rows, and newer ones take the mean."""
    if not (
        layers := [each for each in internals.layers_of(model) if getattr(each, "activity_regularizer", None)]
    ):
        return []
    probe = keras.layers.Identity(activity_regularizer=tf.reduce_sum, name="probe")
    probe(tf.ones([2, 1]))
    return layers if float(probe.losses[0]) == 2 else []


@contextlib.contextmanager
def activity_of_all_rows(layers: list[Any]) -> Iterator[None]:
    def scaled(regularizer: Callable[[Any], Any], output: Any) -> Any:
        loss, step = regularizer(output), current()
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        return loss * _share(loss, step, None) * replicas if step else loss

    own = [(layer, layer.activity_regularizer) for layer in layers]
    for layer, regularizer in own:
        layer.activity_regularizer = functools.partial(scaled, regularizer)
    try:
        yield
    finally:
        for layer, regularizer in own:
            layer.activity_regularizer = regularizer


@functools.cache
def mend_batch_normalization() -> None:
    """A replica without rows has no mean. It gets a row of zeros, and its moving statistics are put back."""
    stock = keras.layers.BatchNormalization.call

    @functools.wraps(stock)
    @tf.autograph.experimental.do_not_convert
    def call(layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        strategy = tf.distribute.get_strategy()
        if not (training and layer.trainable and hasattr(strategy, "_exchange")):
            return stock(layer, inputs, training, mask)
        if layer.synchronized and mask is None:
            return stock(layer, inputs, training, mask)
        strategy._caution(caveats.MASKED_BATCH_NORM if layer.synchronized else caveats.BATCH_NORM)
        if inputs.shape[0] or strategy.num_replicas_in_sync == 1 or tf.distribute.in_cross_replica_context():
            return stock(layer, inputs, training, mask)
        rows = tf.shape(inputs)[0]

        def with_a_row(tensor: Any) -> Any:
            return tf.pad(tensor, [[0, tf.cast(rows == 0, tf.int32)]] + [[0, 0]] * (tensor.shape.rank - 1))

        statistics = [(each, tf.identity(each.value)) for each in layer.non_trainable_weights]
        outputs = stock(layer, with_a_row(inputs), training, None if mask is None else with_a_row(mask))
        for variable, before in statistics:
            variable.assign(tf.where(rows == 0, before, variable.value))
        return tf.ensure_shape(outputs[:rows], inputs.shape)

    keras.layers.BatchNormalization.call = call
