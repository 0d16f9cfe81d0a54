"""Loads a model once for each Python worker, as a function of named tensors."""

from __future__ import annotations

import pickle
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfos_feed._core.signature import Signature, Spec
from tfos_feed._host import gpus, keras_setup, tensorflow_log

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

_MODELS_KEPT = 4
_ECHOING = ("Identity", "IdentityN", "Reshape", "Squeeze", "ExpandDims", "EnsureShape")


@dataclass(frozen=True)
class ModelRef:
    version: str
    files: Any = field(compare=False)  # A broadcast dict from relative path to content.
    key: str | None = None
    tags: str | None = None
    loading: bytes | None = None  # Further arguments for Keras's `load_model`, pickled.
    dtypes: tuple[tuple[str, str], ...] = ()  # What the columns are, for a model that declares no inputs.
    gpus: Mapping[str, tuple[str, ...]] | None = field(default=None, compare=False)  # By executor.
    # For the graph of a fitted model: the outputs to compute, or () for the model's own. Wide ones are float32.
    fitted_outputs: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Loaded:
    owner: Any  # A signature does not keep its model's variables alive.
    function: Callable[..., dict[str, Any]]
    signature: Signature


_loaded: dict[ModelRef, Loaded] = {}


class _Unusable(Exception):
    """Its text is the end of a sentence about the model."""


def describe(reference: ModelRef, _: Any) -> Signature | str:
    """The signature, or the end of a sentence about what is wrong with the model."""
    try:
        return load(reference).signature
    except _Unusable as error:
        return str(error)
    except Exception as error:
        return f"cannot be loaded: {type(error).__name__}: {error}"


def load(reference: ModelRef) -> Loaded:
    if reference not in _loaded:
        if len(_loaded) >= _MODELS_KEPT:
            del _loaded[next(iter(_loaded))]
        gpus.share_for_scoring(reference.gpus)
        keras_setup.choose_tensorflow()
        with tempfile.TemporaryDirectory(prefix="tfos_feed-") as folder, tensorflow_log.without_noise():
            for relative, content in reference.files.value.items():
                Path(folder, relative).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, relative).write_bytes(content)
            if "saved_model.pb" not in reference.files.value:
                _loaded[reference] = _from_keras(next(Path(folder).iterdir()), reference)
            elif reference.fitted_outputs is None:
                _loaded[reference] = _from_saved_model(folder, reference)
            else:
                _loaded[reference] = _from_fitted(Path(folder), reference.fitted_outputs)
    return _loaded[reference]


def _from_saved_model(folder: str, reference: ModelRef) -> Loaded:
    from tfos_feed._ml import graph

    model = graph.load_saved_model(folder, reference.tags.split(",") if reference.tags else None)
    key = reference.key or "serving_default"
    if key not in model.signatures:
        raise _Unusable(f"has no signature {key!r}. Its signatures are {sorted(model.signatures)}.")
    function = model.signatures[key]
    inputs = function.structured_input_signature[1]
    signature = Signature(
        _specs(inputs), _specs(function.structured_outputs), echoes=_echoes(function, inputs)
    )
    return Loaded(model, function, signature)


def _from_fitted(folder: Path, outputs: tuple[str, ...]) -> Loaded:
    import tensorflow as tf

    from tfos_feed._ml.graph import Graph

    graph = Graph.read(folder)
    if unknown := sorted(set(outputs) - set(graph.output_names)):
        raise _Unusable(
            f"has no {unknown}, which outputCols names. Its outputs and named layers are {graph.output_names}."
        )
    specs, call = graph.function(outputs)

    def narrowed(tensor: tf.Tensor) -> tf.Tensor:
        is_wide = outputs and tensor.dtype.is_floating and tensor.shape[1:].num_elements() != 1
        return tf.cast(tensor, tf.float32) if is_wide else tensor

    function = tf.function(lambda *tensors: tf.nest.map_structure(narrowed, call(*tensors)), autograph=False)
    return _traced(graph, function, specs, graph.index["input_aliases"], {}, graph.index["nameless"])


def _traced(
    owner: Any,
    function: Any,
    specs: dict[str, tf.TypeSpec],
    input_aliases: dict[str, str],
    output_aliases: dict[str, str],
    nameless: bool,
) -> Loaded:
    """`function` is a `tf.function` of the `specs`, in order."""
    concrete = function.get_concrete_function(*specs.values())
    inputs = {name: replace(spec, rounds=True) for name, spec in _specs(specs).items()}
    aliases = {alias: name for alias, name in input_aliases.items() if name in specs}
    signature = Signature(inputs, _specs(concrete.structured_outputs), aliases, output_aliases, nameless)
    return Loaded(owner, lambda **tensors: concrete(*[tensors[name] for name in specs]), signature)


def keras_model(file: Any, loading: bytes | None, compile: bool) -> keras.Model:
    import tensorflow as tf

    return tf.keras.models.load_model(file, compile=compile, **(pickle.loads(loading) if loading else {}))


def _from_keras(file: Path, reference: ModelRef) -> Loaded:
    import tensorflow as tf

    if reference.key not in (None, "serve", "serving_default"):
        raise _Unusable(f"has no signature {reference.key!r}. A .keras file has only 'serving_default'.")
    try:
        model = keras_model(file, reference.loading, compile=False)
    except (TypeError, ValueError) as error:
        raise _Unusable(_why_not(str(error))) from None
    from tfos_feed._ml.forward import Forward

    forward = Forward(model, lambda: _undeclared(model, dict(reference.dtypes)))
    function = tf.function(forward.whole.call, autograph=not forward.is_functional)
    return _traced(
        model, function, forward.specs, forward.input_aliases, forward.output_aliases, forward.nameless
    )


def _why_not(keras_says: str) -> str:
    """Keras's own advice is about arguments that only we can give."""
    if unknown := re.search(r"(?:Could not locate|Unknown) (class|function|layer):? '([^']+)'", keras_says):
        return (
            f"has the {unknown[1]} {unknown[2]!r}, which the driver does not know. Define or import it in the "
            "driver's main script, register it with @keras.saving.register_keras_serializable(), or export the model "
            "as a SavedModel."
        )
    if "safe_mode" in keras_says:
        return (
            "has a Lambda layer, whose code Keras does not load from a file unasked. If you trust the file, call "
            "keras.config.enable_unsafe_deserialization() on the driver; or export the model as a SavedModel."
        )
    return f"cannot be loaded: {keras_says}"


def _undeclared(model: keras.Model, dtypes: dict[str, str]) -> Any:
    """A subclassed model remembers the shapes that it was built with. The types are those of the columns."""
    import tensorflow as tf

    def spec(shape: Any, name: str) -> tf.TypeSpec:
        if isinstance(shape, dict):
            return {key: spec(child, f"{name}.{key}".removeprefix("input.")) for key, child in shape.items()}
        if shape and isinstance(shape[0], list | tuple):
            return [spec(child, f"{name}_{number}") for number, child in enumerate(shape)]
        dtype = dtypes.get(name) or (next(iter(dtypes.values())) if len(dtypes) == 1 else "float32")
        return tf.TensorSpec([None, *shape[1:]], dtype, name)

    if getattr(
        model, "inputs", None
    ):  # It has a preprocessor, which takes texts, or else what the model takes.
        if set(dtypes.values()) != {"string"}:
            return model.input
        texts = {name: tf.TensorSpec([None], tf.string, name) for name in dtypes}
        return texts if len(texts) > 1 else tf.TensorSpec([None], tf.string, "input")
    if not (shapes := (model.get_build_config() or {}).get("input_shape")):
        raise _Unusable(
            "does not declare its inputs. Build it from keras.Input, or export it as a SavedModel."
        )
    return spec(shapes, "input")


def _specs(tensors: Mapping[str, tf.Tensor]) -> dict[str, Spec]:
    import tensorflow as tf

    return {
        name: Spec(
            each.dtype.name,
            None if each.shape.rank is None else tuple(each.shape.as_list()),
            getattr(each, "ragged_rank", 0),
            isinstance(each, tf.SparseTensorSpec | tf.SparseTensor),
        )
        for name, each in tensors.items()
    }


def _echoes(function: Any, inputs: Mapping[str, tf.Tensor]) -> dict[str, str]:
    """TensorFlow has one type for text and bytes, so only the graph tells that an output is a binary key."""
    import tensorflow as tf

    if not any(each.dtype == tf.string for each in function.outputs):
        return {}
    graph = function.graph.as_graph_def()
    library = {each.signature.name: each for each in graph.library.function}

    def source(tensor: str, nodes: Any) -> str:
        name, *_, index = (tensor if ":" in tensor else f"{tensor}:0").split(":")
        node = next((each for each in nodes if each.name == name), None)
        if node is not None and node.op in _ECHOING:
            return source(node.input[int(index)], nodes)
        if node is not None and node.op.endswith("PartitionedCall"):
            called = library[node.attr["f"].func.name]
            inner = source(called.ret[called.signature.output_arg[int(index)].name], called.node_def)
            if inner in (arguments := [each.name for each in called.signature.input_arg]):
                return source(node.input[arguments.index(inner)], nodes)
        return name

    placeholders = {each.op.name: name for name, each in zip(sorted(inputs), function.inputs, strict=False)}
    outputs = zip(sorted(function.structured_outputs), function.outputs, strict=False)
    found = {name: source(each.name, graph.node) for name, each in outputs if each.dtype == tf.string}
    return {name: placeholders[origin] for name, origin in found.items() if origin in placeholders}
