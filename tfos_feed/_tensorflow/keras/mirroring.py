"""Which variables have a copy on each replica, and what those copies hold."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tfos_feed._tensorflow.aliases import Variable
from tfos_feed._tensorflow.keras import internals

T = TypeVar("T")


def is_mirrored(variable: Variable) -> bool:
    return isinstance(internals.tf_variable(variable), tf.distribute.DistributedValues)


def in_scope(strategy: tf.distribute.Strategy, function: Callable[[], T]) -> T:
    """Runs it eagerly under the strategy's scope. A new thread knows nothing of a graph or a replica around it."""

    def run() -> T:
        with strategy.scope():
            return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def making_variables(
    strategy: tf.distribute.Strategy, made: list[Variable]
) -> contextlib.AbstractContextManager[None]:
    """While a step is traced. Its variables are made at once, as the chief's values have to be sent for them."""

    def create(_: Any, initial_value: Any, **options: Any) -> Any:
        if tf.is_symbolic_tensor(initial_value):
            initial_value = tf.get_static_value(initial_value)
        if initial_value is None:
            raise ValueError(
                f"The variable {options.get('name')!r} is made inside a step, from a value of that step."
            )
        kept = ("name", "dtype", "shape", "trainable", "constraint", "synchronization", "aggregation")
        made.append(
            in_scope(strategy, lambda: tf.Variable(initial_value, **{k: options.get(k) for k in kept}))
        )
        return made[-1]

    return tf.variable_creator_scope(create)


def adopt(strategy: tf.distribute.Strategy, variables: Iterable[keras.Variable]) -> None:
    """For the variables of an optimizer or a metric that was made outside the scope."""
    if outside := [variable for variable in variables if not is_mirrored(variable)]:
        in_scope(strategy, lambda: list(map(internals.make_again, outside)))


def prepare_optimizer(
    strategy: tf.distribute.Strategy, optimizer: keras.Optimizer, variables: list[Variable]
) -> None:
    for each in optimizer, getattr(optimizer, "inner_optimizer", optimizer):
        internals.set_strategy(each, strategy)
    adopt(strategy, optimizer.variables)
    if not optimizer.built and variables:
        in_scope(strategy, lambda: internals.build_optimizer(optimizer, variables))


class WholeMetrics:
    """In `fit` and `evaluate`, each replica's copy of a metric holds the state of all rows.

    TensorFlow reads such a variable as the sum of its copies, which a custom loop counts on. So it is made to read
    the first copy for as long as those calls last, and then the others are emptied.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._held: dict[int, tuple[Any, tf.VariableAggregation]] | None = None

    @property
    def is_on(self) -> bool:
        return self._held is not None

    @contextlib.contextmanager
    def during(self, metrics: Iterable[keras.Metric]) -> Iterator[None]:
        """All workers enter it together."""
        if self._held is not None or self._strategy.num_replicas_in_sync == 1:
            yield
            return
        self._held = {}
        try:
            for variable in self._not_held(metrics):
                value = variable.read_value()
                self._hold(variable)
                variable.assign(value)
            yield
        finally:
            held, self._held = self._held, None
            for variable, aggregation in held.values():
                internals.set_aggregation(variable, aggregation)
                if aggregation == tf.VariableAggregation.SUM:
                    self._empty_all_but_the_first(variable)

    def add(self, metrics: Iterable[keras.Metric]) -> None:
        """Those that a step has shown to be its own."""
        for variable in self._not_held(metrics) if self.is_on else ():
            self._hold(variable)

    def _not_held(self, metrics: Iterable[keras.Metric]) -> Iterator[Variable]:
        for variable in (internals.tf_variable(each) for metric in metrics for each in metric.variables):
            is_summed = (
                is_mirrored(variable) and variable.synchronization == tf.VariableSynchronization.ON_READ
            )
            if is_summed and id(variable) not in (self._held or ()):
                yield variable

    def _hold(self, variable: Variable) -> None:
        assert self._held is not None
        self._held[id(variable)] = variable, variable.aggregation
        internals.set_aggregation(variable, tf.VariableAggregation.ONLY_FIRST_REPLICA)

    def _empty_all_but_the_first(self, variable: Variable) -> None:
        copies = self._strategy.experimental_local_results(variable)
        for copy in copies[1:] if self._strategy.extended.should_checkpoint else copies:
            copy.assign(tf.zeros(copy.shape, copy.dtype))
