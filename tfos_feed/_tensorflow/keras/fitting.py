"""What goes on around Keras's `fit` and `evaluate`: checks, the shuffle, and one model to start from."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from tfos_feed._tensorflow import dataset as datasets
from tfos_feed._tensorflow.aliases import Logs, TensorNest
from tfos_feed._tensorflow.dataset import Reading
from tfos_feed._tensorflow.keras import check_layers, internals, known, mirroring, starting, steps, writers
from tfos_feed._tensorflow.keras.replica import Arguments
from tfos_feed._tensorflow.keras.team import Team, team_of
from tfos_feed._tensorflow.keras.tracing import Kind


@dataclass
class Call:
    """A `fit` or an `evaluate` that is running."""

    kind: Kind
    data: Any
    epoch_iterator: Any = None
    restore_seed: Callable[[], object] = lambda: None
    callbacks: list[keras.callbacks.Callback] = field(
        default_factory=list
    )  # As they were given, and the `History`.
    active_callbacks: list[keras.callbacks.Callback] = field(
        default_factory=list
    )  # Without those that another worker writes for.
    last: list[keras.callbacks.Callback] = field(
        default_factory=list
    )  # Callbacks that have asked to come after all those.


class _Calls(threading.local):
    def __init__(self) -> None:
        self.running: list[Call] = []


_calls = _Calls()


def running_fit() -> Call:
    return next(call for call in reversed(_calls.running) if call.kind == "train")


def fit(stock: Callable[..., Any], model: keras.Model, arguments: Arguments) -> Any:
    """For Keras 2 as well, whose steps are its own."""
    ours, data = team_of(model.distribute_strategy), arguments["x"]
    sources = datasets.sources_of(data)
    spans_workers = isinstance(model.distribute_strategy, tf.distribute.MultiWorkerMirroredStrategy)
    if sources and sources[0].link.has_peers and not spans_workers:
        starting.refuse_separate_models(model)
    writers.check_file_systems(_listed(arguments["callbacks"]))
    if ours:
        check_layers.check_before_fit(ours, model, data)
    with contextlib.ExitStack() as stack:
        call = stack.enter_context(_running(Call("train", data)))
        has_our_steps = bool(ours) and isinstance(model, keras.Model)
        if sources:
            shuffled = _to_shuffle(data, arguments["validation_data"]) if arguments["shuffle"] else []
            alone = None if sources[0].link.has_peers else internals.global_seed()
            seed = starting.shuffle_seed(ours) if ours else alone
            for source in sources:
                stack.enter_context(source.read_as(Reading(source in shuffled, seed, has_our_steps)))
            arguments["shuffle"] = False  # Or Keras warns that it cannot.
        if ours and has_our_steps:
            stack.enter_context(_on_team(model, ours))
            if arguments["shuffle"] and ours.workers > 1 and not isinstance(data, tf.data.Dataset):
                call.restore_seed = stack.enter_context(_seeded(starting.array_seed(ours)))
            arguments["x"] = _for_steps(model, data)
            arguments["validation_data"] = _for_steps(model, arguments["validation_data"])
        if isinstance(model, keras.Model):
            arguments["callbacks"] = stack.enter_context(_callbacks(arguments, call, ours))
        return stock(**arguments)


def evaluate(stock: Callable[..., Any], model: keras.Model, arguments: Arguments) -> Any:
    ours, data = team_of(model.distribute_strategy), arguments["x"]
    has_our_steps = bool(ours) and isinstance(model, keras.Model)
    with contextlib.ExitStack() as stack:
        for source in datasets.sources_of(data):
            stack.enter_context(source.read_as(Reading(omits_padding=has_our_steps)))
        if ours and has_our_steps:
            if not _calls.running:
                starting.take_weights(model, ours)
            stack.enter_context(_on_team(model, ours))
            arguments["x"] = _for_steps(model, data)
        stack.enter_context(_running(Call("test", data)))
        return stock(**arguments)


def build(stock: Callable[[], None], model: keras.Model, epoch_iterator: Any, batch: TensorNest) -> None:
    """In place of Keras's peek at a batch, from which it builds a model that is under a strategy."""
    call = _calls.running[-1] if _calls.running and epoch_iterator is not None else Call("test", None)
    call.epoch_iterator = epoch_iterator
    call.restore_seed()
    if (ours := team_of(model.distribute_strategy)) is None:
        with contextlib.ExitStack() as stack:
            for source in datasets.sources_of(call.data):
                stack.enter_context(source.peeked_at())
            return stock()
    if epoch_iterator is not None and not all(layer.built for layer in internals.layers_of(model)):
        function = getattr(model, f"make_{call.kind}_function")() or getattr(model, f"{call.kind}_function")
        dataset = internals.dataset_of(epoch_iterator)
        if isinstance(function, steps.Steps) and not model.run_eagerly:
            function.program_for(dataset).build()
        elif known.overrides(model, "call"):
            x, _, _ = keras.utils.unpack_x_y_sample_weight(
                internals.specs_by_replica(dataset.element_spec)[0]
            )
            mirroring.in_scope(ours.strategy, lambda: model(keras.tree.map_structure(_symbol, x)))
    if model.optimizer is not None and (call.kind == "train" or batch is not None):
        starting.check_weights_are_mirrored(model)
        mirroring.prepare_optimizer(ours.strategy, model.optimizer, model.trainable_variables)


def make_variables(model: keras.Model) -> None:
    """Those that the running fit's first step would make: of layers, optimizers and metrics."""
    dataset = internals.dataset_of(running_fit().epoch_iterator)
    specs, function = internals.specs_by_replica(dataset.element_spec)[0], model.train_function
    if model.run_eagerly:
        mirroring.in_scope(model.distribute_strategy, lambda: internals.build_from_specs(model, specs))
    elif isinstance(function, steps.Steps):
        function.program_for(dataset).build()
    else:
        step = tf.function(lambda batch: model.distribute_strategy.run(model.train_step, (batch,)))
        step.get_concrete_function(specs)


def _symbol(spec: tf.TypeSpec) -> keras.KerasTensor:
    return keras.KerasTensor(spec.shape, spec.dtype.name) if hasattr(spec, "shape") else None


@contextlib.contextmanager
def _running(call: Call) -> Iterator[Call]:
    _calls.running.append(call)
    try:
        yield call
    finally:
        _calls.running.pop()


def _to_shuffle(data: Any, validation: Any) -> list[datasets.Source]:
    shuffled = [source for source in datasets.sources_of(data) if not source.has_own_order]
    for each in data, validation:
        if method := datasets.method_that_goes_by_order(each, shuffled):
            raise ValueError(
                f"fit would shuffle the feed's rows anew in each epoch, and {method} goes by their order. To keep the "
                "order, give fit shuffle=False; to shuffle all the same, give feed.dataset shuffle=True. To set rows "
                "aside, split them in Spark, and give train(..., validation=...)."
            )
    return shuffled


def _on_team(model: keras.Model, ours: Team) -> contextlib.AbstractContextManager[None]:
    metrics = [*model.metrics, *(metric for each in steps.steps_of(model) for metric in each.metrics)]
    return ours.whole_metrics.during(metrics)


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[Callable[[], object]]:
    """Gives a function that ends it early."""
    with contextlib.ExitStack() as stack:
        if seed is not None:
            stack.callback(tf.random.set_seed, internals.global_seed())
            tf.random.set_seed(seed)
        yield stack.close


def _for_steps(model: keras.Model, data: Any) -> Any:
    """A program that makes its own `train_function` gets TensorFlow's iterator."""
    takes_own_batches = all(
        not known.overrides(model, f"make_{kind}_function")
        and isinstance(getattr(model, f"{kind}_function"), steps.Steps | None)
        for kind in ("train", "test")
    )
    return datasets.for_steps(data) if takes_own_batches and datasets.sources_of(data) else data


def _listed(callbacks: Any) -> list[keras.callbacks.Callback]:
    is_a_list = any(kind.__name__ == "CallbackList" for kind in type(callbacks).__mro__)  # Keras 2's too.
    return list(callbacks.callbacks if is_a_list else keras.tree.flatten(callbacks or []))


@contextlib.contextmanager
def _callbacks(arguments: Arguments, call: Call, ours: Team | None) -> Iterator[keras.callbacks.Callback]:
    given = arguments["callbacks"]
    is_a_list, before = isinstance(given, keras.callbacks.CallbackList), _listed(given)
    has_history = is_a_list or any(isinstance(each, keras.callbacks.History) for each in before)
    call.callbacks = before if has_history else [*before, keras.callbacks.History()]
    call.active_callbacks, added = call.callbacks, [_Last(call)]
    if ours:
        call.active_callbacks, backup_rank = writers.share_out(call.callbacks, ours)
        recounts = datasets.may_vary_in_steps(arguments["x"]) and not arguments["steps_per_epoch"]
        added.append(_Start(ours, backup_rank, recounts))
    own = [*call.active_callbacks, *added]
    if not is_a_list:
        yield own
        return
    for callback in added:
        callback.set_model(given.model)
    given.callbacks = own
    try:
        yield given
    finally:
        given.callbacks = before


class _Last(keras.callbacks.Callback):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self._callbacks = call.last

    def on_train_begin(self, logs: Logs | None = None) -> None:
        for callback in self._callbacks:
            callback.on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        for callback in self._callbacks:
            callback.on_epoch_begin(epoch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        for callback in self._callbacks:
            callback.on_epoch_end(epoch, logs)


class _Start(keras.callbacks.Callback):
    """It comes last, so what a callback has restored on one worker reaches all."""

    def __init__(self, ours: Team, backup_rank: int | None, recounts: bool) -> None:
        super().__init__()
        self._team, self._backup_rank, self._recounts = ours, backup_rank, recounts

    def on_train_begin(self, logs: Logs | None = None) -> None:
        source = 0
        if self._backup_rank is not None:
            epochs = dict(self._team.gather("backup", (self._team.rank, internals.first_epoch(self.model))))
            if epochs[self._backup_rank] is not None:
                source = self._backup_rank
                internals.set_first_epoch(self.model, epochs[source])
        starting.take_weights(self.model, self._team, source)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self._recounts:  # Keras would cut every later epoch off at this one's number of steps.
            running_fit().epoch_iterator.reset()
