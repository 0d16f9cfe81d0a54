"""A step in which each replica computes its own rows. It rests on two rules.

1. Losses, metrics and batch statistics see the whole step's rows. Those that `known.py` lists need only a sum from
   each replica, and any other gets the rows themselves.
2. All else is a mean over the rows: with n of the step's N rows, a replica's gradients, state and logs weigh n/N.

`trial.py` finds out whether the second holds for a model's own code.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfos_feed._core.splitting import LARGE_ROW, Plan
from tfos_feed._tensorflow.aliases import Gradient, TensorNest, Variable
from tfos_feed._tensorflow.exchange import Exchange
from tfos_feed._tensorflow.keras import batch_norm, gathering, internals, known, replica, sharing
from tfos_feed._tensorflow.keras.replica import Arguments, Moments
from tfos_feed._tensorflow.keras.sharing import Pending


def is_unreduced(loss: keras.Loss) -> bool:
    return getattr(loss, "reduction", "") in (None, "none")


def may_be_large(arguments: Arguments) -> bool:
    sizes = (each.shape[1:].num_elements() for each in tf.nest.flatten(arguments) if gathering.has_rows(each))
    return any(size is None or size >= LARGE_ROW for size in sizes)


def single_values(arguments: Arguments) -> tuple[Arguments, tf.Tensor | None]:
    """Of a metric that is given no rows, as a loss's tracker is: its numbers, and their weight if that is a count."""
    numbers = {
        name: value for name, value in arguments.items() if tf.is_tensor(value) and value.dtype != tf.string
    }
    weight = numbers.pop("sample_weight", None)
    return numbers, None if weight is None else tf.cast(weight, tf.float32)


class SplitStep(sharing.SharedStep):
    def __init__(
        self,
        model: keras.Model,
        exchange: Exchange,
        rows: tf.Tensor,
        plan: Plan,
        is_stock: bool,
        local_norm: bool,
    ) -> None:
        """`is_stock`: the step is Keras's own. `local_norm`: batch statistics are each replica's."""
        super().__init__(model, exchange, rows)
        self._rows, self._plan, self._is_stock, self._local_norm = rows, plan, is_stock, local_norm
        self._gatherer = gathering.Gatherer(exchange, rows)
        self._graph = tf.compat.v1.get_default_graph()
        self._model, self._terms = model, itertools.count()
        self._of_all_rows: set[Any] = set()  # The ops that give gradients which have been averaged.
        self.wants_a_trial = False
        self.whole_because: str | None = None

    def needs_all_rows(self, because: str) -> None:
        self.whole_because = self.whole_because or because

    def loss(self, stock: Callable[..., Any], loss: keras.Loss, arguments: Arguments) -> tf.Tensor:
        if is_unreduced(loss):
            self.wants_a_trial = True  # What becomes of the rows' losses is the caller's business.
            return stock(**arguments)
        if not self._can_share("a loss", arguments):
            return stock(**arguments)
        is_known = known.is_loss_by_row(loss, arguments.get("y_pred"))
        if not is_known and id(loss) not in self._plan.by_row:
            gathered = self._gather(arguments)
            with replica.on_all_rows():
                value = stock(**gathered)
            if gathering.has_rows(value):
                self.needs_all_rows(f"the loss {loss.name!r} gives more than one value")
            return value
        with replica.on_all_rows():
            value = stock(**arguments)
            if loss.reduction == "sum" and is_known:
                return self._combined(value, None)
            count = _divisor(loss, arguments) if is_known else None
        if count is None and self._is_stock and internals.is_compiled(loss, self._model):
            return value  # Keras's own step only adds it up, so the second rule does the rest.
        return self._combined(value, self._rows if count is None else count)

    def update_metric(self, stock: Callable[..., Any], metric: keras.Metric, arguments: Arguments) -> None:
        self.metrics.append(metric)
        if not self._can_share("a metric", arguments):
            with replica.on_all_rows():
                return stock(**arguments)
        if not any(map(gathering.has_rows, tf.nest.flatten(arguments))):
            return self._pending.append(self._update_with_means(stock, arguments))
        if known.is_metric_by_row(metric, arguments) or id(metric) in self._plan.by_row:
            return self._pending.append(_update_with_sums(stock, metric, arguments))
        gathered = self._gather(arguments)
        return self._pending.append(Pending([], [], lambda *_: stock(**gathered)))

    def metric_result(self, stock: Callable[[], Any], metric: keras.Metric) -> Any:
        if self._can_share("a metric"):
            self._flush()
        with replica.on_all_rows():
            result = stock()
        self._results += tf.nest.flatten(result)
        return result

    def added_loss(self, term: tf.Tensor) -> tf.Tensor:
        self.wants_a_trial = True
        if self._can_share("add_loss") and next(self._terms) in self._plan.summed_terms:
            term = term if term.dtype.is_floating else tf.cast(term, tf.float32)
            return term * tf.cast(self._gatherer.to_own_share, term.dtype)
        return term

    def moments(
        self, stock: Callable[[], Moments], layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor
    ) -> Moments:
        if self._local_norm and not layer.synchronized:
            _, mean, variance = batch_norm.of_own_rows(layer, inputs, mask)
            return mean, variance
        if not self._can_share("a BatchNormalization"):
            return stock()
        return batch_norm.of_all_rows(layer, inputs, mask, self._sum_for_own_rows)

    def apply(
        self, stock: Callable[[list[Gradient]], Any], gradients: list[Gradient], variables: Sequence[Variable]
    ) -> None:
        if any(getattr(variable, "overwrite_with_gradient", False) for variable in variables):
            self.needs_all_rows("it has variables that are overwritten with their gradient, as float8 does")
        if not self._can_share("an optimizer"):
            return
        if not self._is_stock and not self._depend_on_own_rows(gradients):
            with replica.on_all_rows():
                stock(gradients)
            return
        self._pending.append(sharing.update(stock, gradients, variables))
        if not self._is_stock:  # It may go on to use the new weights.
            self._flush()

    def gradients(self, gradients: list[Gradient], variables: Sequence[Variable]) -> list[Gradient]:
        """A step of the user's own may clip or combine them, so it gets those of all rows."""
        if (
            self._is_stock
            or not self._can_share("a gradient tape")
            or not self._depend_on_own_rows(gradients)
        ):
            return gradients
        averaged: list[Gradient] = []
        self._pending.append(sharing.update(averaged.extend, gradients, variables))
        self._flush()

        def twice(gradient: tf.Tensor) -> None:
            self.needs_all_rows("it takes the gradient of a variable's gradient")

        def marked(own: tf.Tensor, of_all: tf.Tensor) -> tf.Tensor:
            if isinstance(own, tf.IndexedSlices):
                self._of_all_rows.add(of_all.indices.op)
                return tf.IndexedSlices(marked(own.values, of_all.values), of_all.indices, of_all.dense_shape)
            mean = tf.custom_gradient(lambda _: (tf.identity(tf.stop_gradient(of_all)), twice))(own)
            self._of_all_rows.add(mean.op)
            return mean

        return [
            None if own is None else marked(own, of_all)
            for own, of_all in zip(gradients, averaged, strict=True)
        ]

    def _depend_on_own_rows(self, gradients: list[Gradient]) -> bool:
        """False if they follow from averaged gradients, variables and constants alone."""
        tensors = tf.nest.flatten([each for each in gradients if each is not None], expand_composites=True)
        ahead, seen = [tensor.op for tensor in tensors if tensor is not None], set(self._of_all_rows)
        while ahead:
            if (op := ahead.pop()) in seen or op.type == "ReadVariableOp":
                continue
            if op.type == "Placeholder" or op.op_def.is_stateful:
                return True
            seen.add(op)
            ahead += [tensor.op for tensor in op.inputs]
        return False

    def _can_share(self, what: str, arguments: Arguments | None = None) -> bool:
        if tf.compat.v1.get_default_graph() is not self._graph:
            self.needs_all_rows(f"it uses {what} inside a condition, a loop or a tf.function")
        elif not gathering.can_gather(arguments):
            self.needs_all_rows(f"it gives {what} a tensor whose number of axes is unknown")
        return self.whole_because is None

    def _gather(self, arguments: Arguments) -> Arguments:
        self.wants_a_trial |= may_be_large(arguments)
        return self._gatherer.gather(arguments)

    def _combined(self, value: tf.Tensor, count: tf.Tensor | None) -> tf.Tensor:
        """The loss of all rows, from each replica's mean over `count` values, or for None from its sum."""
        own = tf.cast(value, tf.float32) if value.dtype.size < 4 else value
        weight = tf.ones_like(own) if count is None else tf.cast(count, own.dtype)
        sent = [self._rows, weight, tf.math.multiply_no_nan(tf.stop_gradient(own), weight)]
        (all_rows, all_weights, total), _ = self._exchange.sum(sent)
        divisor = tf.ones_like(own) if count is None else all_weights
        to_own_share = tf.cast(tf.math.divide_no_nan(all_rows, self._rows), own.dtype)

        @tf.custom_gradient
        def of_all_rows(_: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            factor = tf.math.divide_no_nan(weight, divisor) * to_own_share
            return tf.math.divide_no_nan(total, divisor), lambda gradient: gradient * factor

        return tf.cast(of_all_rows(own), value.dtype)

    def _sum_for_own_rows(self, tensor: tf.Tensor) -> tf.Tensor:
        """A sum that each replica uses for its own rows, so that gradients flow back from all of them."""
        rows = tf.cast(self._rows, tensor.dtype)

        def add_up(value: tf.Tensor) -> tf.Tensor:
            return self._exchange.sum([tf.stop_gradient(value)])[0][0]

        def twice(gradient: tf.Tensor) -> tf.Tensor:
            self.needs_all_rows("it takes the gradient of a gradient through a BatchNormalization")
            return gradient

        @tf.custom_gradient
        def back(gradient: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return tf.math.divide_no_nan(add_up(tf.math.multiply_no_nan(gradient, rows)), rows), twice

        return tf.custom_gradient(lambda value: (add_up(value), lambda gradient: back(gradient)))(tensor)

    def _update_with_means(self, stock: Callable[..., Any], arguments: Arguments) -> Pending:
        numbers, weight = single_values(arguments)
        dtypes = {name: value.dtype for name, value in numbers.items()}
        values = list(map(sharing.as_float, numbers.values()))

        def update(means: Sequence[tf.Tensor], **more: Any) -> None:
            found = {
                name: sharing.as_type(mean, dtypes[name]) for name, mean in zip(dtypes, means, strict=True)
            }
            stock(**arguments | found | more)

        if weight is None:
            return Pending([], values, lambda _, means: update(means))

        def update_by_weight(sums: list[tf.Tensor], _: list[tf.Tensor]) -> None:
            total, *weighed = sums
            update([tf.math.divide_no_nan(v, tf.cast(total, v.dtype)) for v in weighed], sample_weight=total)

        weighed = [tf.math.multiply_no_nan(value, tf.cast(weight, value.dtype)) for value in values]
        return Pending([weight, *weighed], [], update_by_weight)


def added_state(stock: Callable[..., Any], metric: keras.Metric, arguments: Arguments) -> list[tf.Tensor]:
    """What an update would add to each of the metric's variables."""
    zeros = [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in metric.variables]
    with replica.on_all_rows(), keras.StatelessScope(zeros) as scope:
        stock(**arguments)
    added = ((scope.get_current_value(variable), variable.shape) for variable in metric.variables)
    return [tf.ensure_shape(tf.stop_gradient(value), shape) for value, shape in added]


def _update_with_sums(stock: Callable[..., Any], metric: keras.Metric, arguments: Arguments) -> Pending:
    def add(sums: list[tf.Tensor], _: list[tf.Tensor]) -> None:
        for variable, added in zip(metric.variables, sums, strict=True):
            variable.assign_add(added)

    return Pending(added_state(stock, metric, arguments), [], add)


def _divisor(loss: keras.Loss, arguments: Arguments) -> tf.Tensor | None:
    """What Keras has divided one of its own losses by. None if that is in proportion to the rows."""
    y_pred = arguments["y_pred"]
    weights = arguments.get("sample_weight") if loss.reduction == "mean_with_sample_weight" else None
    is_masked = getattr(y_pred, "_keras_mask", None) is not None
    ignores_some = internals.options_of(loss).get("ignore_class") is not None
    has_fixed_rows = y_pred.shape[0] is None and y_pred.shape[1:].is_fully_defined()
    if weights is None and has_fixed_rows and not (is_masked or ignores_some):
        return None

    def ones(y_true: TensorNest, y_pred: TensorNest) -> tf.Tensor:
        values = loss.call(y_true, y_pred)
        counted = tf.ones_like(values, tf.float32)
        counted._keras_mask = getattr(values, "_keras_mask", None)
        return counted

    counter = copy.copy(loss)
    counter.call, counter.reduction = ones, "sum"
    return tf.stop_gradient(counter(arguments["y_true"], y_pred, weights))
