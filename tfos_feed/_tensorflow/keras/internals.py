"""The private parts of Keras and TensorFlow that a training step reads. `patches.py` has those that it replaces."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers import trainer
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.distribute.values import PerReplicaSpec
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import script_ops

from tfos_feed._tensorflow.aliases import SpecNest, Variable

_thread = threading.local()


def layers_of(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def states_by_row(layers: Iterable[keras.Layer]) -> list[Variable]:
    """Those of a stateful RNN, which belong to this replica's rows."""
    stateful = (layer for layer in layers if getattr(layer, "stateful", False))
    states = (state for layer in stateful for state in tf.nest.flatten(getattr(layer, "states", None)))
    return [state for state in states if state is not None]


def shared_weights(model: keras.Model) -> list[Variable]:
    states = set(map(id, states_by_row(layers_of(model))))
    return [variable for variable in model.weights if id(variable) not in states]


def optimizers_of(model: keras.Model) -> list[keras.Optimizer]:
    """Those that the model or one of its layers holds."""
    held = (value for layer in layers_of(model) for value in vars(layer).values())
    spread = (each for value in held for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in spread if isinstance(each, keras.Optimizer)]


def first_epoch(model: keras.Model) -> int | None:
    """Where a callback has told `fit` to go on."""
    return getattr(model, "_initial_epoch", None)


def set_first_epoch(model: keras.Model, epoch: int | None) -> None:
    model._initial_epoch = epoch


def features_to_adapt(space: keras.utils.FeatureSpace) -> list[str]:
    """Of a `FeatureSpace`, those that were not given their vocabulary, statistics or boundaries."""

    def was_given(layer: keras.Layer) -> bool:
        return getattr(layer, "_has_input_vocabulary", False) or getattr(layer, "num_bins", 0) is None

    return [
        name for name in space._list_adaptable_preprocessors() if not was_given(space.preprocessors[name])
    ]


def finish_feature_space(space: keras.utils.FeatureSpace) -> None:
    """Once its layers have been adapted."""
    space._is_adapted = True
    space.get_inputs()
    space.built = True


def dataset_of(epoch_iterator: Any) -> Any:
    return epoch_iterator._get_iterator()


def build_from_specs(model: keras.Model, specs: SpecNest) -> None:
    """The model, its loss and its metrics, without a step."""
    model._symbolic_build(data_batch=specs)


def wants_xla_without_a_strategy(model: keras.Model) -> bool:
    return bool(tf.config.get_visible_devices("GPU")) and trainer.model_supports_jit(model)


def python_method(model: keras.Model, name: str) -> Callable[..., Any]:
    """Without a `tf.function` around it, in whose graph nothing could be shared."""
    function = getattr(type(model), name)
    if name in vars(model) or not hasattr(function, "python_function"):
        return getattr(model, name)
    converting = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return partial(autograph.tf_convert(function.python_function, converting, user_requested=True), model)


def past_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """AutoGraph leaves it as it is. Unlike `do_not_convert`, that does not extend to what it calls."""
    return autograph.autograph_artifact(function)


def as_the_caller_is_converted(function: Callable[..., Any]) -> Callable[..., Any]:
    status = ag_ctx.control_status_ctx()
    return autograph.tf_convert(function, status) if status.status == ag_ctx.Status.ENABLED else function


def is_compiled(loss: keras.Loss, model: keras.Model) -> bool:
    return any(loss is each.loss for each in getattr(model._compile_loss, "_flat_losses", None) or ())


def only_holds_others(kind: type) -> bool:
    """A class of loss or metric that hands each call on to those that the model was compiled with."""
    return kind.__module__ == "keras.src.trainers.compile_utils"


def function_of(metric: keras.Metric) -> Any:
    """That of a `MeanMetricWrapper`."""
    return getattr(metric, "_fn", None)


def options_of(owner: Any) -> dict[str, Any]:
    """What a loss or a metric gives its function."""
    return getattr(owner, "_fn_kwargs", None) or {}


@contextlib.contextmanager
def logging_rows(model: keras.Model, rows: tf.Tensor) -> Iterator[None]:
    """Around a step, for `weight_of_a_logged_loss`."""
    _thread.logging = model, rows
    try:
        yield
    finally:
        _thread.logging = None, None


def weight_of_a_logged_loss(metric: keras.Metric) -> dict[str, tf.Tensor]:
    """Keras weighs each output's loss by the batch's static size, and by 1 where that is unknown."""
    model, rows = getattr(_thread, "logging", (None, None))
    trackers = getattr(getattr(model, "_compile_loss", None), "metrics", ())
    return {"sample_weight": rows} if any(metric is each for each in trackers) else {}


def variables_of(optimizer: keras.Optimizer) -> list[Variable]:
    """What `apply` updates when it is given no variables."""
    return list(getattr(optimizer, "_trainable_variables", ()))


def set_strategy(optimizer: keras.Optimizer, strategy: tf.distribute.Strategy) -> None:
    vars(optimizer)["_distribution_strategy"] = strategy


def build_optimizer(optimizer: keras.Optimizer, variables: list[Variable]) -> None:
    with keras.name_scope(optimizer.name):
        optimizer.build(variables)
    optimizer.built = True


def tf_variable(variable: Variable) -> tf.Variable:
    """TensorFlow's behind one of Keras's, whatever scope would cast or replace its value."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def make_again(variable: keras.Variable) -> None:
    """Under the current scope, with the value that it has."""
    variable._initialize(variable.numpy())


def set_aggregation(variable: Variable, aggregation: tf.VariableAggregation) -> None:
    variable._aggregation = aggregation


def global_seed() -> int | None:
    return context.global_seed()


def specs_by_replica(spec: tf.TypeSpec) -> list[tf.TypeSpec]:
    """One spec, or one for each of this worker's replicas where a batch comes split."""
    split = [each for each in tf.nest.flatten(spec) if isinstance(each, PerReplicaSpec)]
    if not split:
        return [spec]
    first = tf.nest.map_structure(lambda each: getattr(each, "_value_specs", [each])[0], spec)
    return [first] * len(split[0]._value_specs)


def unchecked(function: Any, specs: Sequence[SpecNest]) -> Callable[..., Any]:
    """A concrete function, for arguments that are known to fit. The check costs as much as a small step."""
    if not all(type(spec) is tf.TensorSpec for spec in tf.nest.flatten(specs)):
        return function
    return lambda *args: function._call_flat(tf.nest.flatten(args), function.captured_inputs)


@contextlib.contextmanager
def replacing_ops(
    instead: Callable[[str, Sequence[tf.Tensor], tf.Tensor], tf.Tensor | None],
) -> Iterator[None]:
    """While tracing. `instead` gets an op's type, its inputs and its one output, and may give another output."""

    def callback(
        op_type: Any,
        inputs: Any,
        attrs: Any,
        outputs: Any,
        op_name: Any = None,
        graph: tf.Graph | None = None,
    ) -> Any:
        if graph is None or len(outputs) != 1:
            return None
        replaced = instead(tf.compat.as_str(op_type), inputs, outputs[0])
        return None if replaced is None else [replaced]

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def silence_python_calls(graph: tf.Graph) -> None:
    """Those whose results the graph does not use are there for their side effects, which a trial must not have."""

    def is_used(tensor: tf.Tensor) -> bool:
        return any(op.type != "Identity" or is_used(op.outputs[0]) for op in tensor.consumers())

    graph.silenced = []  # TensorFlow's table has only weak references.
    for op in graph.get_operations():
        if op.type in ("PyFunc", "EagerPyFunc") and not any(map(is_used, op.outputs)):
            types, token = op.get_attr("Tout"), op.get_attr("token").decode()
            zeros = [b"" if kind == tf.string else kind.as_numpy_dtype(0) for kind in types]
            nothing = partial(lambda zeros, *_: zeros, zeros)
            graph.silenced.append(
                script_ops.EagerFunc(nothing, types, False) if op.type == "EagerPyFunc" else nothing
            )
            script_ops._py_funcs._funcs[token] = graph.silenced[-1]


def ordering_token(strategy: tf.distribute.Strategy, replica: int) -> Any:
    """The resource that keeps a device's collectives in the program's order."""
    return strategy.extended._cross_device_ops._launchers[replica]._get_ordering_token()


def mend_collectives_in_loops(strategy: tf.distribute.Strategy) -> None:
    extended = strategy.extended
    for launcher in *extended._cross_device_ops._launchers, *extended._host_cross_device_ops._launchers:
        launcher._next_instance_key = partial(_instance_key, launcher, launcher._next_instance_key)


def _instance_key(launcher: Any, stock: Callable[[], Any]) -> Any:
    """For a function with collectives that is called inside a loop.

    TensorFlow hands each collective its key when the outermost function is called, and cannot get it
    through a loop to an inner function. There, the key is drawn when the collective runs.
    """
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    in_function = False
    while getattr(graph, "building_function", False):
        is_control_flow = getattr(graph, "is_control_flow_graph", False)
        if in_function and is_control_flow:
            draw = partial(launcher._collective_keys.get_instance_key, launcher._group_key, launcher._device)
            return tf.ensure_shape(tf.numpy_function(lambda: np.int32(draw()), [], tf.int32), [])  # noqa: B023
        in_function, graph = in_function or not is_control_flow, graph.outer_graph  # type: ignore[union-attr]
    return stock()


def has_run_an_op() -> bool:
    return context.context()._context_handle is not None


def tune_for_collectives() -> None:
    """Where this has no effect, a step is slower."""
    config = getattr(context.context(), "_config", None) or tf.compat.v1.ConfigProto()
    # Idle threads that spin take the cores from those that serve a collective.
    config.experimental.disable_thread_spinning = True
    config.experimental.recv_buf_max_chunk = 64 << 10  # Else each 4 kB that is sent is an allocation.
    context.context()._config = config


def collective_extended_on(strategy: tf.distribute.Strategy, cpus: int, resolver: Any, options: Any) -> Any:
    """TensorFlow gives a worker without GPUs one replica, however many logical CPUs it has."""

    class OnLogicalCpus(CollectiveAllReduceExtended):
        def _initialize_local_devices(self, cluster_resolver: Any, worker_device: str) -> Any:
            return tuple(f"{worker_device}/device:CPU:{number}" for number in range(cpus)), "CPU"

    return OnLogicalCpus(strategy, resolver, options)
