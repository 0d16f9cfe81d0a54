"""Every change that we make to Keras's classes, and three to TensorFlow's. Each hands a call on, and decides nothing.

Apart from `fit` and `evaluate` on a feed's dataset, they do nothing outside `ctx.strategy()`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import random_seed

from tfos_feed._tensorflow import noise, slicing
from tfos_feed._tensorflow.aliases import Gradient, TensorNest, Variable
from tfos_feed._tensorflow.keras import (
    check_layers,
    embeddings,
    fitting,
    internals,
    loops,
    mirroring,
    replica,
    steps,
)
from tfos_feed._tensorflow.keras.replica import Arguments
from tfos_feed._tensorflow.keras.team import team_of, team_of_replica

Stock = Callable[..., Any]  # Keras's own method, bound to its object.


def install() -> None:
    """Called again, it covers the classes of optimizers, losses and metrics that have been defined since."""
    for model in keras.Model, getattr(sys.modules.get("tf_keras"), "Model", None):
        if model is not None:
            _patch(model, "fit", _fit)
            _patch(model, "evaluate", _evaluate)
    _patch(keras.Model, "_maybe_symbolic_build", _build)
    _patch(keras.Model, "_resolve_auto_jit_compile", _wants_xla)
    _patch(keras.Model, "make_train_function", functools.partial(_make_function, "train"))
    _patch(keras.Model, "make_test_function", functools.partial(_make_function, "test"))
    _patch(tf.GradientTape, "gradient", _gradient)
    _patch(keras.Model, "predict_on_batch", _predict_on_batch)
    _patch(keras.Layer, "_maybe_build", _build_layer)
    _patch(keras.Layer, "add_loss", _add_loss)
    _patch(keras.Variable, "assign", _assign)
    _patch(keras.layers.BatchNormalization, "_moments", _moments)
    _patch(keras.layers.Embedding, "call", _look_up)
    _patch(keras.random.SeedGenerator, "next", _next_seed)
    for kind in check_layers.ADAPTABLE:
        _patch(kind, "call", _note_layer)
    for kind in _with_subclasses(keras.Optimizer):
        _patch(kind, "apply", _apply)
    for kind in _with_subclasses(keras.Loss):
        if not internals.only_holds_others(kind):
            _patch(kind, "__call__", _loss)
    for kind in _with_subclasses(keras.Metric):
        if not internals.only_holds_others(kind):
            _patch(kind, "update_state", _update_metric)
            _patch(kind, "result", _metric_result)
    _patch_function(random_seed, "get_seed", _op_seeds)
    _patch_function(function_context, "make_function_context", _key_of_a_trace)


def _patch_function(module: ModuleType, name: str, instead: Callable[..., Any]) -> None:
    if getattr(stock := getattr(module, name), "func", None) is not instead:
        setattr(module, name, functools.partial(instead, stock))


def _patch(kind: type, name: str, instead: Callable[..., Any]) -> None:
    """`instead` gets the stock method, its object, and the call's arguments."""
    stock = getattr(kind, name)
    if getattr(stock, "patched_as", None) is stock:
        return

    @functools.wraps(stock)
    @internals.past_autograph
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return instead(
            functools.partial(internals.as_the_caller_is_converted(stock), self), self, *args, **kwargs
        )

    method.patched_as = method  # type: ignore[attr-defined]
    setattr(kind, name, method)


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def _by_name(stock: Stock, args: tuple[Any, ...], kwargs: Arguments) -> tuple[Stock, Arguments]:
    """A call's arguments by their names, and a function that takes them so."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    call.apply_defaults()

    def with_arguments(**arguments: Any) -> Any:
        call.arguments.update(arguments)
        return stock(*call.args, **call.kwargs)

    return with_arguments, dict(call.arguments)


def _fit(stock: Stock, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    install()
    stock, arguments = _by_name(stock, args, kwargs)
    return fitting.fit(stock, model, arguments)


def _evaluate(stock: Stock, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    stock, arguments = _by_name(stock, args, kwargs)
    return fitting.evaluate(stock, model, arguments)


def _build(stock: Stock, model: keras.Model, iterator: Any = None, data_batch: TensorNest = None) -> None:
    fitting.build(lambda: stock(iterator, data_batch), model, iterator, data_batch)


def _wants_xla(stock: Stock, model: keras.Model) -> bool:
    """For `jit_compile="auto"`. Keras says no under any strategy, though one replica has no collective."""
    ours = team_of(model.distribute_strategy)
    return internals.wants_xla_without_a_strategy(model) if ours and ours.replicas == 1 else stock()


def _make_function(kind: Any, stock: Stock, model: keras.Model, force: bool = False) -> Any:
    if (ours := team_of(model.distribute_strategy)) is None:
        return stock(force)
    install()
    if force or getattr(model, f"{kind}_function") is None:
        setattr(model, f"{kind}_function", steps.Steps(model, ours, kind))
    return getattr(model, f"{kind}_function")


def _predict_on_batch(stock: Stock, model: keras.Model, x: TensorNest) -> Any:
    """Keras would run the batch on every replica, and give all their results."""
    ours = team_of(model.distribute_strategy)
    if not ours or ours.replicas == 1:
        return stock(x)
    results = model.predict_step((slicing.as_tensors(x),))
    return keras.tree.map_structure(
        lambda each: each.numpy() if isinstance(each, tf.Tensor) else each, results
    )


def _build_layer(stock: Stock, layer: keras.Layer, *args: Any, **kwargs: Any) -> None:
    """Outside the graph, as a step is traced more than once, and `build` may keep a tensor."""
    if layer.built or replica.trace() is None:
        return stock(*args, **kwargs)
    strategy = replica.context().strategy
    with tf.init_scope(), mirroring.making_variables(strategy, []), replica.on_all_rows():
        return stock(*args, **kwargs)


def _key_of_a_trace(stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """What a `tf.function` looks its traces up by, beside its arguments."""
    key = stock(*args, **kwargs)
    return key if replica.trace() is None else key._replace(context=(key.context, replica.trace()))


def _loss(stock: Stock, loss: keras.Loss, *args: Any, **kwargs: Any) -> tf.Tensor:
    if (step := replica.current()) is None:
        # In the scope and outside `strategy.run`, as in a callback, no sum over the replicas follows.
        with replica.counting_one() if tf.distribute.in_cross_replica_context() else contextlib.nullcontext():
            return stock(*args, **kwargs)
    stock, arguments = _by_name(stock, args, kwargs)
    return step.loss(stock, loss, arguments)


def _gradient(
    stock: Stock, tape: tf.GradientTape, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    found = stock(target, sources, *args, **kwargs)
    if (step := replica.current()) is None:
        return found
    flat, gradients = tf.nest.flatten(sources), tf.nest.flatten(found)
    places = [at for at, source in enumerate(flat) if isinstance(source, keras.Variable | tf.Variable)]
    shared = step.gradients([gradients[at] for at in places], [flat[at] for at in places])
    for at, gradient in zip(places, shared, strict=True):
        gradients[at] = gradient
    return tf.nest.pack_sequence_as(found, gradients)


def _update_metric(stock: Stock, metric: keras.Metric, *args: Any, **kwargs: Any) -> Any:
    if (step := replica.current()) is None:
        return stock(*args, **kwargs)
    mirroring.adopt(replica.context().strategy, metric.variables)
    stock, arguments = _by_name(stock, args, kwargs)
    return step.update_metric(stock, metric, arguments | internals.weight_of_a_logged_loss(metric))


def _metric_result(stock: Stock, metric: keras.Metric) -> Any:
    if (step := replica.current()) is None:
        return stock()
    mirroring.adopt(replica.context().strategy, metric.variables)
    return step.metric_result(stock, metric)


def _add_loss(stock: Stock, layer: keras.Layer, loss: tf.Tensor) -> None:
    step = replica.current()
    stock(
        [step.added_loss(each) if step and tf.is_tensor(each) else each for each in keras.tree.flatten(loss)]
    )


def _assign(stock: Stock, variable: Variable, value: Any) -> Any:
    if step := replica.current():
        step.assigned(variable)
    return stock(value)


def _moments(stock: Stock, layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor) -> replica.Moments:
    if step := replica.current():
        return step.moments(lambda: stock(inputs, mask), layer, inputs, mask)
    ours = team_of_replica()
    return loops.moments(ours, layer, inputs, mask) if ours and ours.replicas > 1 else stock(inputs, mask)


def _look_up(stock: Stock, layer: keras.Layer, inputs: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
    rows = embeddings.look_up(layer, inputs) if replica.current() and not (args or kwargs) else None
    return stock(inputs, *args, **kwargs) if rows is None else rows


def _next_seed(stock: Stock, generator: keras.random.SeedGenerator, *args: Any, **kwargs: Any) -> tf.Tensor:
    with loops.own_noise():
        return noise.keras_seed(stock(*args, **kwargs))


def _op_seeds(stock: Stock, op_seed: int | None) -> tuple[int | None, int | None]:
    with loops.own_noise():
        return noise.op_seeds(stock(op_seed))


def _note_layer(stock: Stock, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
    check_layers.called.add(layer)
    return stock(*args, **kwargs)


def _apply(
    stock: Stock,
    optimizer: keras.Optimizer,
    grads: Gradient,
    trainable_variables: Variable | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (ours := team_of_replica()) is None:
        return stock(grads, trainable_variables, *args, **kwargs)
    given = None if trainable_variables is None else list(trainable_variables)
    gradients, variables = list(grads), given or internals.variables_of(optimizer)
    if len(gradients) != len(variables):
        raise ValueError(
            f"apply got {len(gradients)} gradients for {len(variables)} variables. Give it the variables too: "
            "optimizer.apply(gradients, variables)."
        )
    mirroring.prepare_optimizer(ours.strategy, optimizer, variables)

    def with_gradients(of_all_rows: list[Gradient]) -> Any:
        return stock(of_all_rows, given, *args, **kwargs)

    if step := replica.current():
        return step.apply(with_gradients, gradients, variables)
    return loops.apply(ours, with_gradients, gradients, variables)
