"""Tries, before the first step, whether a model's own code gives the same on parts of a batch as on the whole.

The trial is a step with no collective and no update. What `split.py` shares exactly is replaced by a stand-in, and
random numbers by a constant, so that only the rest is on trial. Each tensor that the rest hands over is a *claim*.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from tfos_feed._core import splitting
from tfos_feed._core.splitting import Rule
from tfos_feed._worker.keras import gathering, internals, known, replica, sharing, split
from tfos_feed._worker.keras.replica import Arguments, Moments
from tfos_feed._worker.tf_data import slicing

_MOST_GATHERED_BYTES = 1 << 30
_GRADIENT_NOISE = (
    1e-2  # A gradient that should be 0 is rounding of the others, at most this share of their tolerance.
)


@dataclass(frozen=True)
class Claim:
    rule: Rule
    about: str  # For the user.
    # A split step rests on the first two. The others only choose how it is done.
    kind: Literal["needed", "gradient", "term", "size", "by row"] = "needed"
    owner: int = 0  # A term's number, or the id of a loss or a metric.


class TrialStep(replica.Step):
    def __init__(self, model: keras.Model, rows: tf.Tensor) -> None:
        self._rows, self._graph = rows, tf.compat.v1.get_default_graph()
        self._state = {id(variable) for variable in model.weights}
        self._assigned: dict[int, keras.Variable] = {}
        self._results: list[Any] = []
        self._terms = 0
        self._tensors: list[tf.Tensor] = []
        self.claims: list[Claim] = []
        self.metrics: list[keras.Metric] = []

    def loss(self, stock: Callable[..., Any], loss: keras.Loss, arguments: Arguments) -> Any:
        if loss.reduction in (None, "none"):
            return stock(**arguments)
        about = f"the loss {loss.name!r}"
        is_known = known.is_loss_by_row(loss, arguments["y_pred"])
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
        self.metrics.append(metric)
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
        elif split.is_metric_by_row(metric, arguments):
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
        self._terms += 1
        return term * tf.zeros_like(term)

    def moments(self, stock: Callable[[], Moments], layer: Any, inputs: tf.Tensor, mask: Any) -> Moments:
        self._claim_rows(Rule.ANY_ORDER, f"the layer {layer.name!r}", inputs)
        return tf.cast(layer.moving_mean, inputs.dtype), tf.cast(layer.moving_variance, inputs.dtype)

    def apply(
        self, stock: Callable[[list[Any]], Any], gradients: list[Any], variables: Sequence[Any]
    ) -> None:
        for gradient, variable in zip(gradients, variables, strict=True):
            if isinstance(gradient, tf.IndexedSlices):  # A table may be too large to fill in.
                marks = tf.sin(1 + tf.cast(gradient.indices, tf.float64))
                gradient = tf.tensordot(marks, tf.cast(gradient.values, tf.float64), [[0], [0]])
            if gradient is not None:
                name = getattr(variable, "path", variable.name)
                self._claim(Claim(Rule.MEAN, f"the gradient of {name!r}", "gradient"), gradient)

    def assigned(self, variable: keras.Variable) -> None:
        if id(variable) in self._state:
            self._assigned[id(variable)] = variable

    def logs(self, logs: Any) -> list[tf.Tensor]:
        """Gives the claims' tensors."""
        for variable in self._assigned.values():
            self._claim(Claim(Rule.MEAN, f"the update of {variable.path!r}"), variable.value)
        for path, value in keras.tree.flatten_with_path(logs):
            if value is not None and not any(value is result for result in self._results):
                self._claim(
                    Claim(Rule.MEAN, f"the log {'/'.join(map(str, path))!r}"), sharing.as_logged(value)
                )
        return self._tensors

    def _claim(self, claim: Claim, tensor: Any) -> None:
        if (
            tf.compat.v1.get_default_graph() is self._graph
        ):  # In any other, the split step gives up by itself.
            tensor = sharing.as_float(tensor)
            self.claims.append(claim)
            self._tensors.append(tf.cast(tensor, tf.float32) if tensor.dtype.size < 4 else tensor)

    def _claim_rows(self, rule: Rule, about: str, nest: Any) -> None:
        for tensor in _numbers(nest):
            self._claim(Claim(rule, f"what {about} is given"), tensor)

    def _claim_by_row(
        self, rule: Rule, about: str, owner: Any, arguments: Arguments, values: list[Any]
    ) -> None:
        size = sum(tf.size(each, tf.int64) for each in _numbers(arguments))
        self._claim(Claim(Rule.SUM, about, "size", id(owner)), size)
        for value in values:
            self._claim(Claim(rule, about, "by row", id(owner)), value)


def _numbers(nest: Any) -> Iterator[tf.Tensor]:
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
        if draws and output.dtype.is_floating and "Shuffle" not in op_type:
            return tf.zeros_like(output) + 0.95  # Above any usual rate of dropout, which would drop all.
        return None

    return internals.replacing_ops(constant)


def run(
    strategy: Any, step: Callable[[Any], list[tf.Tensor]], variables: Sequence[Any], batches: Sequence[Any]
) -> list[list[np.ndarray]]:
    """The claims' values for each batch. `variables` are left as they were.

    One that is still 0 is given a value meanwhile, since a new model's zeros would hide the terms that they multiply.
    """
    copies = {
        id(own): own for each in variables for own in strategy.experimental_local_results(each)
    }.values()
    before = [(variable, variable.read_value()) for variable in copies]
    try:
        outcomes = []
        for batch in batches:
            for variable, value in before:
                variable.assign(_not_zero(value))
            outcomes.append([tensor.numpy() for tensor in step(batch)])
        return outcomes
    finally:
        for variable, value in before:
            variable.assign(value)


def _not_zero(value: tf.Tensor) -> tf.Tensor:
    is_a_counter = value.dtype.is_integer and value.shape.rank == 0
    if not (value.dtype.is_floating or is_a_counter) or np.any(value.numpy()):
        return value
    if is_a_counter:
        return tf.ones_like(value)
    return tf.cast(np.random.default_rng(0).uniform(0.05, 0.1, value.shape), value.dtype)


def batches_for(batch: Any) -> list[Any]:
    """The whole, and then its parts. The shortest rows come first, so that the parts differ as much as they can."""
    rows = min(int(slicing.rows(batch)), splitting.TRIAL_ROWS)
    batch = slicing.cut(batch, 0, rows)
    columns = list(filter(gathering.has_rows, tf.nest.flatten(batch)))
    if columns and not any(isinstance(column, tf.SparseTensor) for column in columns):
        order = tf.argsort(sum(map(_lengths, columns)), stable=True)
        batch = tf.nest.map_structure(
            lambda each: tf.gather(each, order) if gathering.has_rows(each) else each, batch
        )
    return [slicing.cut(batch, part.start, part.stop) for part in (slice(0, rows), *splitting.parts(rows))]


def _lengths(column: Any) -> tf.Tensor:
    """Each row's words, or its values that are not 0."""
    if column.dtype == tf.string:
        column = tf.strings.length(tf.strings.split(column))
    return tf.reduce_sum(
        tf.cast(column != tf.zeros([], column.dtype), tf.int32), list(range(1, column.shape.rank))
    )


def verdicts(
    model: keras.Model, claims: Sequence[Claim], outcomes: list[list[np.ndarray]], rows: Sequence[int]
) -> list[bool]:
    """Whether each claim holds. `outcomes` and `rows` are those of `batches_for`."""
    whole, *parts = outcomes
    is_half = any("16" in str(layer.compute_dtype) for layer in internals.layers_of(model))
    # A GPU multiplies with 10 bits, and picks its kernel by the batch's size.
    tolerance = 3e-2 if is_half else 3e-3 if tf.config.get_visible_devices("GPU") else 2e-4
    gradients = [value for claim, value in zip(claims, whole, strict=True) if claim.kind == "gradient"]
    noise = _GRADIENT_NOISE * tolerance * max(map(splitting.magnitude, gradients), default=0)

    def holds(claim: Claim, of_whole: np.ndarray, *of_parts: np.ndarray) -> bool:
        if claim.kind == "size":
            return bool(of_whole / rows[0] >= split.LARGE_ROW)
        floor = noise if claim.kind == "gradient" else 0
        return splitting.holds(
            claim.rule, np.asarray(of_whole), list(map(np.asarray, of_parts)), rows[1:], tolerance, floor
        )

    return list(map(holds, claims, whole, *parts))


def plan(claims: Sequence[Claim], holding: Sequence[bool]) -> split.Plan:
    found = list(zip(claims, holding, strict=True))
    for claim, holds in found:
        if claim.kind in ("needed", "gradient") and not holds:
            is_per_row = claim.rule in (Rule.ROWS, Rule.ANY_ORDER)
            fault = "depends on the other rows of the batch" if is_per_row else "is no mean over the rows"
            return split.Plan(whole_because=f"{claim.about} {fault}")
    terms = {(claim.owner, claim.rule): holds for claim, holds in found if claim.kind == "term"}
    if any(terms[number, Rule.MEAN] == terms[number, Rule.SUM] for number, _ in terms):
        return split.Plan(whole_because="a term of add_loss is not plainly a mean or a sum over the rows")
    summed = {number for (number, rule), holds in terms.items() if holds and rule is Rule.SUM}
    tried = {claim.owner for claim in claims if claim.kind == "by row"}
    failed = {claim.owner for claim, holds in found if claim.kind in ("size", "by row") and not holds}
    return split.Plan(frozenset(summed), frozenset(tried - failed))


def refuse_large_gathers(
    claims: Sequence[Claim], values: Sequence[Any], scale: float, found: split.Plan
) -> None:
    """`values` are the claims' in the trial, and a step has `scale` times its rows."""
    for claim, value in zip(claims, values, strict=True):
        nbytes = 4 * float(value) * scale if claim.kind == "size" else 0
        if nbytes > _MOST_GATHERED_BYTES and claim.owner not in found.by_row:
            raise ValueError(
                f"For one process's result, {claim.about} has to see all rows of a step together, and those are "
                f"{nbytes / 2**30:.1f} GiB. The limit is 1 GiB. Use one of Keras's own losses or metrics (with "
                "sample weights or ignore_class to leave values out), give a value for each row, or use a "
                "smaller batch."
            )
