"""Loads a model once for each Python worker, as a function of named tensors."""

import pickle
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tfos_feed._core import nest
from tfos_feed._core.signature import Signature, Spec
from tfos_feed._host import gpus, keras_setup, tensorflow_log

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
            file = next(Path(folder).glob("*.keras"), None)
            _loaded[reference] = (
                _from_keras(file, reference) if file else _from_saved_model(folder, reference)
            )
    return _loaded[reference]


def _from_saved_model(folder: str, reference: ModelRef) -> Loaded:
    import tensorflow as tf

    model = tf.saved_model.load(folder, tags=reference.tags.split(",") if reference.tags else None)
    key = reference.key or "serving_default"
    if key not in model.signatures:
        raise _Unusable(f"has no signature {key!r}. Its signatures are {sorted(model.signatures)}.")
    function = model.signatures[key]
    inputs = function.structured_input_signature[1]
    signature = Signature(
        _specs(inputs), _specs(function.structured_outputs), echoes=_echoes(function, inputs)
    )
    return Loaded(model, function, signature)


def keras_model(file: Any, loading: bytes | None, compile: bool) -> Any:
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
    graph = getattr(model, "_functional", None) or model
    declared = graph.input if getattr(model, "inputs", None) else _undeclared(model, dict(reference.dtypes))
    leaves = {}
    for path, each in nest.leaves(_as_tuples(declared)):
        leaves[nest.dotted(path) if path and isinstance(path[0], str) else each.name] = each
    names, aliases = list(leaves), dict[str, str]()

    def call(*tensors: Any) -> dict[str, Any]:
        by_leaf = dict(zip(map(id, leaves.values()), tensors, strict=True))
        result = model.predict_step((tf.nest.map_structure(lambda each: by_leaf[id(each)], declared),))
        if isinstance(result, dict):
            return {nest.dotted(path): tensor for path, tensor in nest.leaves(_as_tuples(result))}
        # Under the names that an export would give them. Their layers' names work too.
        outputs = {f"output_{number}": tensor for number, tensor in enumerate(tf.nest.flatten(result))}
        aliases.update(zip(getattr(graph, "output_names", None) or (), outputs, strict=False))
        return outputs

    specs = {name: _type_spec(each) for name, each in leaves.items()}
    function = tf.function(call, autograph=not getattr(model, "inputs", None)).get_concrete_function(
        *specs.values()
    )
    signature = Signature(
        {name: replace(spec, rounds=True) for name, spec in _specs(specs).items()},
        _specs(function.structured_outputs),
        {each.name: name for name, each in leaves.items()},
        aliases,
        bool(re.fullmatch(r"input(_layer)?(_\d+)?", names[0])),
    )
    return Loaded(model, lambda **tensors: function(*[tensors[name] for name in names]), signature)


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


def _as_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_tuples(child) for key, child in value.items()}
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _undeclared(model: Any, dtypes: dict[str, str]) -> Any:
    """A subclassed model remembers the shapes that it was built with. The types are those of the columns."""
    import tensorflow as tf

    def spec(shape: Any, name: str) -> Any:
        if isinstance(shape, dict):
            return {key: spec(child, f"{name}.{key}".removeprefix("input.")) for key, child in shape.items()}
        if shape and isinstance(shape[0], list | tuple):
            return [spec(child, f"{name}_{number}") for number, child in enumerate(shape)]
        dtype = dtypes.get(name) or (next(iter(dtypes.values())) if len(dtypes) == 1 else "float32")
        return tf.TensorSpec([None, *shape[1:]], dtype, name)

    if not (shapes := (model.get_build_config() or {}).get("input_shape")):
        raise _Unusable(
            "does not declare its inputs. Build it from keras.Input, or export it as a SavedModel."
        )
    return spec(shapes, "input")


def _type_spec(tensor: Any) -> Any:
    import tensorflow as tf

    if getattr(tensor, "type_spec", None) is not None:  # Keras 2.
        return tensor.type_spec
    shape = [None, *tensor.shape[1:]]
    if getattr(tensor, "ragged", False):
        varying = max((axis for axis, size in enumerate(shape) if size is None), default=1)
        return tf.RaggedTensorSpec(shape, tensor.dtype, max(varying, 1))
    return (tf.SparseTensorSpec if getattr(tensor, "sparse", False) else tf.TensorSpec)(shape, tensor.dtype)


def _specs(tensors: Mapping[str, Any]) -> dict[str, Spec]:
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


def _echoes(function: Any, inputs: Mapping[str, Any]) -> dict[str, str]:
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
