"""Inside a step of `fit` or `evaluate`, each replica works as if it were alone.

`num_replicas_in_sync` reads 1, so Keras scales nothing, and an optimizer updates this replica's copy of the variables
with no word to the others. What does concern the others reaches the thread's `Step`, through `patches.py`.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfos_feed._tensorflow import noise
from tfos_feed._tensorflow.aliases import Gradient, TensorNest, Variable

Arguments = dict[str, Any]  # A call's arguments, by name.
Moments = tuple[tf.Tensor, tf.Tensor]  # A mean and a variance.


class Step:
    """One replica's part in a step. This class leaves all to Keras, which is right where there are no others.

    Each method stands in for a call of Keras's, and `stock` is that call.
    """

    def loss(self, stock: Callable[..., Any], loss: keras.Loss, arguments: Arguments) -> tf.Tensor:
        return stock(**arguments)

    def update_metric(self, stock: Callable[..., Any], metric: keras.Metric, arguments: Arguments) -> Any:
        return stock(**arguments)

    def metric_result(self, stock: Callable[[], Any], metric: keras.Metric) -> Any:
        return stock()

    def added_loss(self, term: tf.Tensor) -> tf.Tensor:
        """What a layer's `add_loss` is to keep."""
        return term

    def moments(
        self, stock: Callable[[], Moments], layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor
    ) -> Moments:
        """The statistics of a `BatchNormalization`."""
        return stock()

    def gradients(self, gradients: list[Gradient], variables: Sequence[Variable]) -> list[Gradient]:
        """What a tape is to give for these variables."""
        return gradients

    def apply(
        self, stock: Callable[[list[Gradient]], Any], gradients: list[Gradient], variables: Sequence[Variable]
    ) -> Any:
        return stock(gradients)

    def assigned(self, variable: keras.Variable) -> None:
        """Told of each assignment to a variable of Keras's."""

    def needs_all_rows(self, because: str) -> None:
        """Told of what cannot be done on a share of the rows."""

    def logs(self, logs: TensorNest) -> TensorNest:
        """Ends the step. `logs` are what `train_step` or `test_step` has returned."""
        return logs


class _State(threading.local):
    step: Step | None = None
    context: Any = None  # TensorFlow's own for this replica, while an `_Alone` hides it.
    trace: object = None  # Stands for the step that is being traced.
    counts_one: bool = False


_thread = _State()


def current() -> Step | None:
    return _thread.step


def context() -> Any:
    """This thread's true replica context. None outside `strategy.run`."""
    return _thread.context or tf.distribute.get_replica_context()


def number() -> int:
    """Among all workers' replicas."""
    return int(tf.get_static_value(context().replica_id_in_sync_group))


def local_number() -> int:
    """Among this worker's replicas."""
    return number() % len(context().strategy.extended.worker_devices)


@contextlib.contextmanager
def alone(step: Step, stream: int = 0) -> Iterator[None]:
    """`stream` is that of its random numbers."""
    with _as(step, context()), noise.stream(stream), _Alone():
        yield


@contextlib.contextmanager
def own_traces() -> Iterator[None]:
    """A `tf.function` that is called inside is traced anew, since what a `Step` does becomes a part of its graph."""
    _thread.trace = object()
    try:
        yield
    finally:
        _thread.trace = None


def trace() -> object:
    return _thread.trace


def counts_one() -> bool:
    """Whether `num_replicas_in_sync` is to read 1."""
    return _thread.step is not None or _thread.counts_one


@contextlib.contextmanager
def counting_one() -> Iterator[None]:
    before, _thread.counts_one = _thread.counts_one, True
    try:
        yield
    finally:
        _thread.counts_one = before


def on_all_rows() -> contextlib.AbstractContextManager[None]:
    """For code that has been given the whole step's rows, or their sum. Every replica runs it alike."""
    return alone(Step())


@contextlib.contextmanager
def together() -> Iterator[Any]:
    """For one of TensorFlow's own collectives."""
    with (true := context()), _as(None, None):
        yield true


@contextlib.contextmanager
def _as(step: Step | None, true_context: Any) -> Iterator[None]:
    before = _thread.step, _thread.context
    _thread.step, _thread.context = step, true_context
    try:
        yield
    finally:
        _thread.step, _thread.context = before


class _Alone(tf.distribute.ReplicaContext):
    """The base class runs a `merge_call` on the spot."""

    def __init__(self) -> None:
        super().__init__(context().strategy, number())

    @property
    def replica_id_in_sync_group(self) -> tf.Tensor:
        return tf.constant(0)

    def all_reduce(self, reduce_op: tf.distribute.ReduceOp, value: Any, options: Any = None) -> Any:
        return self._collective(value)

    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        return self._collective(value)

    def _collective(self, value: Any) -> Any:
        if step := current():
            step.needs_all_rows("it has a collective of its own")
        return value


def own_copy(value: Any) -> Any:
    """This replica's, of a mirrored variable or value."""
    if not isinstance(value, tf.distribute.DistributedValues):
        return value
    return context().strategy.experimental_local_results(value)[local_number()]


def allow_working_alone(extended: Any) -> None:
    """What an optimizer or a variable asks of all replicas is done by the one that asks."""

    def unless_alone(name: str, instead: Callable[..., Any]) -> None:
        stock = getattr(extended, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            if current() is None:
                return stock(*args, **kwargs)
            with _Alone():
                return instead(*args, **kwargs)

        setattr(extended, name, method)

    def call(fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        return fn(*map(own_copy, args), **(kwargs or {}))

    def update(var: Variable, fn: Any, args: Any = (), kwargs: Any = None, group: bool = True) -> Any:
        return call(fn, (var, *args), kwargs)

    unless_alone("call_for_each_replica", call)
    unless_alone("update", update)
    unless_alone("reduce_to", lambda reduce_op, value, *_, **__: value)
    unless_alone("broadcast_to", lambda tensor, *_, **__: tensor)
