"""Tries, before the first step, whether a model's own code gives the same on parts of a batch as on the whole.

The trial is a step with no collective and no update. What `split.py` shares exactly is replaced by a stand-in, and
random numbers by a constant, so that only the rest is on trial. Each tensor that the rest hands over is a *claim*.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfos_feed._core.splitting import Claim, Rule
from tfos_feed._tensorflow.aliases import Gradient, TensorNest, Variable
from tfos_feed._tensorflow.keras import gathering, internals, known, replica, sharing, split
from tfos_feed._tensorflow.keras.replica import Arguments, Moments


class TrialStep(replica.Step):
    def __init__(self, model: keras.Model, rows: tf.Tensor, summed_terms: frozenset[int] | None) -> None:
        """`summed_terms` is None until a first trial has shown which terms of `add_loss` are sums."""
        self._summed_terms = summed_terms
        self._rows, self._graph = rows, tf.compat.v1.get_default_graph()
        self._state = {id(variable) for variable in internals.shared_weights(model)}
        self._assigned: dict[int, keras.Variable] = {}
        self._results: list[Any] = []
        self._terms = 0
        self._tensors: list[tf.Tensor] = []
        self.claims: list[Claim] = []
        self._metrics: list[keras.Metric] = []

    @property
    def state(self) -> list[keras.Variable]:
        """The variables that a split step would keep equal on all replicas."""
        return [
            *self._assigned.values(),
            *(variable for metric in self._metrics for variable in metric.variables),
        ]

    def loss(self, stock: Callable[..., Any], loss: keras.Loss, arguments: Arguments) -> tf.Tensor:
        if split.is_unreduced(loss):
            return stock(**arguments)
        about = f"the loss {loss.name!r}"
        is_known = known.is_loss_by_row(loss, arguments.get("y_pred"))
        self._claim_rows(Rule.ANY_ORDER if is_known else Rule.ROWS, about, arguments)
        with replica.on_all_rows():
            value = stock(**arguments)
        if not is_known and split.may_be_large(arguments):
            self._claim_by_row(Rule.MEAN, about, loss, arguments, [value])
        # Always 1, with a gradient that is a mean over the rows.
        floats = [each for each in _numbers(arguments) if each.dtype.is_floating]
        total = sum(tf.reduce_sum(tf.sin(tf.cast(each, tf.float32))) for each in floats) / (100 * self._rows)
        return tf.cast(1 + (total - tf.stop_gradient(total)), value.dtype)

    def update_metric(self, stock: Callable[..., Any], metric: keras.Metric, arguments: Arguments) -> None:
        self._metrics.append(metric)
        about = f"the metric {metric.name!r}"
        with replica.on_all_rows():
            stock(**arguments)  # It may build the metric.
        if not any(map(gathering.has_rows, tf.nest.flatten(arguments))):
            numbers, weight = split.single_values(arguments)
            for value in numbers.values():
                weighed = value if weight is None else tf.cast(value, tf.float32) * weight
                self._claim(
                    Claim(Rule.MEAN if weight is None else Rule.SUM, f"what {about} is given"), weighed
                )
            if weight is not None:
                self._claim(Claim(Rule.SUM, f"the weight that {about} is given"), weight)
        elif known.is_metric_by_row(metric, arguments):
            self._claim_rows(Rule.ANY_ORDER, about, arguments)
        else:
            self._claim_rows(Rule.ROWS, about, arguments)
            if split.may_be_large(arguments):
                self._claim_by_row(
                    Rule.SUM, about, metric, arguments, split.added_state(stock, metric, arguments)
                )

    def metric_result(self, stock: Callable[[], Any], metric: keras.Metric) -> Any:
        with replica.on_all_rows():
            result = stock()
        self._results += tf.nest.flatten(result)
        return result

    def added_loss(self, term: tf.Tensor) -> tf.Tensor:
        for rule in Rule.MEAN, Rule.SUM:
            claim = Claim(rule, "a term of add_loss", "term", self._terms)
            self._claim(claim, tf.reduce_sum(tf.cast(term, tf.float64)))
        number, self._terms = self._terms, self._terms + 1
        if self._summed_terms is None:
            return term * tf.zeros_like(term)
        return tf.cast(term, tf.float32) / self._rows if number in self._summed_terms else term

    def moments(
        self, stock: Callable[[], Moments], layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor
    ) -> Moments:
        self._claim_rows(Rule.ANY_ORDER, f"the layer {layer.name!r}", inputs)
        return tf.cast(layer.moving_mean, inputs.dtype), tf.cast(layer.moving_variance, inputs.dtype)

    def apply(
        self, stock: Callable[[list[Gradient]], Any], gradients: list[Gradient], variables: Sequence[Variable]
    ) -> None:
        self._claim_gradients(gradients, variables)

    def gradients(self, gradients: list[Gradient], variables: Sequence[Variable]) -> list[Gradient]:
        self._claim_gradients(gradients, variables)
        return [
            None if each is None else sharing.nothing_like(sharing.shaped(each, variable))
            for each, variable in zip(gradients, variables, strict=True)
        ]

    def assigned(self, variable: keras.Variable) -> None:
        if id(variable) in self._state:
            self._assigned[id(variable)] = variable

    def logs(self, logs: TensorNest) -> list[tf.Tensor]:
        """Gives the claims' tensors."""
        for variable in self._assigned.values():
            self._claim(Claim(Rule.MEAN, f"the update of {variable.path!r}"), variable.value)
        for path, value in keras.tree.flatten_with_path(logs):
            if value is not None and not any(value is result for result in self._results):
                self._claim(
                    Claim(Rule.MEAN, f"the log {'/'.join(map(str, path))!r}"), sharing.as_logged(value)
                )
        return self._tensors

    def _claim(self, claim: Claim, tensor: tf.Tensor) -> None:
        if (
            tf.compat.v1.get_default_graph() is self._graph
        ):  # In any other, the split step gives up by itself.
            tensor = sharing.as_float(tensor)
            self.claims.append(claim)
            self._tensors.append(tf.cast(tensor, tf.float32) if tensor.dtype.size < 4 else tensor)

    def _claim_gradients(self, gradients: list[Gradient], variables: Sequence[Variable]) -> None:
        for gradient, variable in zip(gradients, variables, strict=True):
            if isinstance(gradient, tf.IndexedSlices):  # A table may be too large to fill in.
                marks = tf.sin(1 + tf.cast(gradient.indices, tf.float64))
                gradient = tf.tensordot(marks, tf.cast(gradient.values, tf.float64), [[0], [0]])
            if gradient is not None:
                name = getattr(variable, "path", variable.name)
                self._claim(Claim(Rule.MEAN, f"the gradient of {name!r}", "gradient"), gradient)

    def _claim_rows(self, rule: Rule, about: str, nest: TensorNest) -> None:
        for tensor in _numbers(nest):
            self._claim(Claim(rule, f"what {about} is given"), tensor)

    def _claim_by_row(
        self, rule: Rule, about: str, owner: Any, arguments: Arguments, values: list[Any]
    ) -> None:
        size = sum(tf.size(each, tf.int64) for each in _numbers(arguments))
        self._claim(Claim(Rule.SUM, about, "size", id(owner)), size)
        for value in values:
            self._claim(Claim(rule, about, "by row", id(owner)), value)


def _numbers(nest: TensorNest) -> Iterator[tf.Tensor]:
    for leaf in tf.nest.flatten(nest):
        if gathering.has_rows(leaf) and leaf.dtype != tf.string:
            yield leaf if isinstance(leaf, tf.Tensor) else getattr(leaf, "flat_values", leaf.values)


def without_noise() -> contextlib.AbstractContextManager[None]:
    """While tracing. A row is to get the same "random" numbers wherever in a batch it lies."""

    def constant(op_type: str, inputs: Sequence[tf.Tensor], output: tf.Tensor) -> tf.Tensor | None:
        if op_type in ("RandomUniformInt", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2"):
            lowest = inputs[-2]
            return tf.zeros_like(output) + lowest
        draws = op_type.startswith(("Random", "StatelessRandom")) or "TruncatedNormal" in op_type
        if draws and output.dtype.is_floating and "ShuffleKey" not in op_type:
            return tf.zeros_like(output) + 0.95  # Above any usual rate of dropout, which would drop all.
        return None

    return internals.replacing_ops(constant)
