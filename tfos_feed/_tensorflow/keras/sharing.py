"""What the replicas of a step send one another. It waits until it is needed, so that it shares a collective."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import tensorflow as tf

from tfos_feed._tensorflow.aliases import Gradient, TensorNest, Variable
from tfos_feed._tensorflow.exchange import Exchange
from tfos_feed._tensorflow.keras import internals, replica


@dataclass(frozen=True)
class Pending:
    """`finish` gets the replicas' sum of each of `sums`, and their weighted mean of each of `means`."""

    sums: Sequence[tf.Tensor]
    means: Sequence[tf.Tensor]
    finish: Callable[[list[tf.Tensor], list[tf.Tensor]], object]

    def of_no_rows(self) -> Pending:
        return replace(
            self, sums=list(map(nothing_like, self.sums)), means=list(map(nothing_like, self.means))
        )


def nothing_like(like: Any) -> Any:
    if isinstance(like, tf.IndexedSlices):
        rows = tf.zeros([0, *like.values.shape[1:]], like.dtype)
        return tf.IndexedSlices(
            rows, tf.zeros([0], tf.int64), tf.constant(tf.get_static_value(like.dense_shape))
        )
    return tf.zeros(like.shape, like.dtype)


def send(
    exchange: Exchange, pending: Sequence[Pending], weight: tf.Tensor, has_a_batch: bool = True
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """The first of the sums is the number of replicas that have a batch, be it empty."""
    sums = [value for each in pending for value in each.sums]
    return exchange.sum(
        [tf.constant(float(has_a_batch)), *sums], [value for each in pending for value in each.means], weight
    )


def finish(pending: Sequence[Pending], sums: Sequence[tf.Tensor], means: Sequence[tf.Tensor]) -> None:
    """With what `send` has given."""
    next_sums, next_means = iter(sums[1:]), iter(means)
    with replica.on_all_rows():
        for each in pending:
            each.finish([next(next_sums) for _ in each.sums], [next(next_means) for _ in each.means])


def as_float(tensor: tf.Tensor) -> tf.Tensor:
    tensor = tf.stop_gradient(tf.convert_to_tensor(tensor))
    return tensor if tensor.dtype.is_floating else tf.cast(tensor, tf.float64)


def as_type(mean: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The way back from `as_float`."""
    return tf.cast(mean if tf.as_dtype(dtype).is_floating else tf.round(mean), dtype)


def update(
    stock: Callable[[list[Gradient]], Any], gradients: list[Gradient], variables: Sequence[Variable]
) -> Pending:
    """An optimizer's `apply`. It clips, accumulates and checks for overflow only once it has all rows' gradients."""
    given = [at for at, gradient in enumerate(gradients) if gradient is not None]

    def apply(_: list[tf.Tensor], means: list[tf.Tensor]) -> None:
        found = {at: shaped(mean, variables[at]) for at, mean in zip(given, means, strict=True)}
        stock([found.get(at) for at in range(len(variables))])

    return Pending([], [shaped(gradients[at], variables[at]) for at in given], apply)


def shaped(gradient: Gradient, variable: Variable) -> Any:
    if not isinstance(gradient, tf.IndexedSlices):
        return tf.ensure_shape(gradient, variable.shape)
    rows = tf.ensure_shape(gradient.values, [None, *variable.shape[1:]])
    return tf.IndexedSlices(rows, gradient.indices, tf.constant(list(variable.shape), tf.int64))


def merge(variables: Sequence[keras.Variable]) -> Pending:
    """Gives each variable the mean of its copies."""

    def assign(_: list[tf.Tensor], means: list[tf.Tensor]) -> None:
        for variable, mean in zip(variables, means, strict=True):
            variable.assign(as_type(mean, variable.dtype))

    return Pending([], [as_float(variable.value) for variable in variables], assign)


class SharedStep(replica.Step):
    """A step that leaves all replicas with the same weights, state and logs: their mean, by `weight`."""

    def __init__(self, model: keras.Model, exchange: Exchange, weight: tf.Tensor) -> None:
        self._exchange, self._weight = exchange, weight
        self._state = {id(variable) for variable in internals.shared_weights(model)}
        self._assigned: dict[int, keras.Variable] = {}
        self._pending: list[Pending] = []
        self._results: list[Any] = []  # Metrics' results, which are the same on all replicas already.
        self.sent: list[list[Pending]] = []
        self.metrics: list[keras.Metric] = []  # Those that it updates.

    def assigned(self, variable: keras.Variable) -> None:
        if id(variable) in self._state:
            self._assigned[id(variable)] = variable

    def logs(self, logs: TensorNest) -> TensorNest:
        values = tf.nest.flatten(logs)
        own = [at for at, value in enumerate(values) if not (value is None or self.is_a_result(value))]

        def keep(_: list[tf.Tensor], means: list[tf.Tensor]) -> None:
            for at, mean in zip(own, means, strict=True):
                values[at] = mean

        if own:
            self._pending.append(Pending([], [as_logged(values[at]) for at in own], keep))
        self._flush()
        return tf.nest.pack_sequence_as(
            logs, [None if v is None else tf.convert_to_tensor(v) for v in values]
        )

    def is_a_result(self, value: Any) -> bool:
        return any(value is result for result in self._results)

    def _flush(self) -> None:
        merged = [merge(list(self._assigned.values()))] if self._assigned else []
        pending, self._pending, self._assigned = [*merged, *self._pending], [], {}
        if any(each.sums or each.means for each in pending):
            self.sent.append(pending)
            finish(pending, *send(self._exchange, pending, self._weight))
        elif pending:
            finish(pending, [], [])


def as_logged(value: Any) -> tf.Tensor:
    """A log whose shape follows the batch's counts as its mean."""
    value = as_float(value)
    return value if value.shape.is_fully_defined() else tf.reduce_mean(value)


class WholeStep(SharedStep):
    """Every replica has all rows, so any program is right. The first one's outcome counts, lest they drift apart."""

    def __init__(self, model: keras.Model, exchange: Exchange) -> None:
        super().__init__(model, exchange, tf.constant(float(replica.number() == 0)))

    def update_metric(
        self, stock: Callable[..., Any], metric: keras.Metric, arguments: replica.Arguments
    ) -> Any:
        self.metrics.append(metric)
        with replica.on_all_rows():
            result = stock(**arguments)
        self._assigned.update({id(variable): variable for variable in metric.variables})
        return result

    def apply(
        self, stock: Callable[[list[Gradient]], Any], gradients: list[Gradient], variables: Sequence[Variable]
    ) -> None:
        pending = [update(stock, gradients, variables)]  # Alone, as this may be inside a condition.
        finish(pending, *send(self._exchange, pending, self._weight))
