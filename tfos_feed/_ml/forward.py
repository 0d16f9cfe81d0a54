"""A Keras model as a function from named tensors to named tensors, as `predict` would run it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tfos_feed._core import nest
from tfos_feed._tensorflow.aliases import TensorNest

if TYPE_CHECKING:
    import keras

Tensors = dict[str, Any]


@dataclass(frozen=True)
class Part:
    """Some outputs, and the inputs that lead to them."""

    inputs: list[str]
    call: Callable[..., Tensors]  # It takes those inputs in order.


class Forward:
    def __init__(self, model: keras.Model, given: Callable[[], TensorNest]) -> None:
        """`given` gives the specs of the columns, which count where the model does not declare what it takes."""
        self._model, self._graph = model, getattr(model, "_functional", None) or model
        self.is_functional = bool(getattr(model, "inputs", None))
        self._declared = self._graph.input if self.is_functional and not has_preprocessor(model) else given()
        self._leaves = {
            nest.dotted(path)
            if path and isinstance(path[0], str)
            else getattr(each, "name", None) or "input": each
            for path, each in nest.leaves(_as_tuples(self._declared))
        }
        self.specs = {name: _type_spec(each) for name, each in self._leaves.items()}
        names = ((getattr(each, "name", None), name) for name, each in self._leaves.items())
        self.input_aliases = {own: name for own, name in names if own}
        self.nameless = bool(re.fullmatch(r"input(_layer)?(_\d+)?", next(iter(self.specs))))
        self.output_aliases: dict[str, str] = {}  # Known once it has been called.

    @property
    def whole(self) -> Part:
        return Part(list(self.specs), lambda *tensors: self.predict(self.nested(tensors)))

    def nested(self, tensors: Collection[keras.KerasTensor]) -> TensorNest:
        """One for each of `specs`, in the form that the model takes."""
        by_leaf = dict(zip(map(id, self._leaves.values()), tensors, strict=True))
        return tf.nest.map_structure(lambda each: by_leaf[id(each)], self._declared)

    def raw(self, x: TensorNest) -> TensorNest:
        return raw_results(self._model, x)

    def predict(self, x: TensorNest) -> Tensors:
        """Outputs without a key have the names that an export would give them, and their layers' as aliases."""
        result = self.raw(x)
        if isinstance(result, Mapping):
            return {nest.dotted(path): tensor for path, tensor in nest.leaves(_as_tuples(result))}
        outputs = {f"output_{number}": tensor for number, tensor in enumerate(tf.nest.flatten(result))}
        self.output_aliases.update(
            zip(getattr(self._graph, "output_names", None) or (), outputs, strict=False)
        )
        return outputs

    def parts(self, also: Collection[str]) -> list[Part]:
        """For the outputs and the named layers of a functional model. `also` are layers that Keras has named."""
        if not self.is_functional:
            return []
        from tensorflow import keras

        graph, outputs = self._graph, self._graph.output
        if isinstance(outputs, Mapping):
            own = {nest.dotted(path): tensor for path, tensor in nest.leaves(_as_tuples(outputs))}
        else:
            own = {f"output_{number}": tensor for number, tensor in enumerate(graph.outputs)}
        tensors = {name: each for name, each in _layer_outputs(graph, also).items() if name not in own}
        if has_preprocessor(self._model):
            inner = keras.Model(graph.input, tensors) if tensors else None
            return (
                [Part(list(self.specs), lambda *x: inner(_preprocessed(self._model, self.nested(x))))]
                if inner
                else []
            )
        if _is_just_its_graph(self._model):
            tensors |= own
        groups: dict[tuple[str, ...], Tensors] = {}
        for name, tensor in tensors.items():
            needed = _inputs_of(tensor, graph)
            groups.setdefault(tuple(n for n, each in self._leaves.items() if id(each) in needed), {})[
                name
            ] = tensor

        def part(inputs: tuple[str, ...], outputs: Tensors) -> Part:
            inner = keras.Model([self._leaves[name] for name in inputs], outputs)
            return Part(list(inputs), lambda *x: inner(list(x), training=False))

        return [part(inputs, outputs) for inputs, outputs in groups.items()]


def raw_results(model: keras.Model, x: TensorNest) -> TensorNest:
    """In the form that the model gives them."""
    return model.predict_step((_preprocessed(model, x),))


def _preprocessed(model: keras.Model, x: TensorNest) -> TensorNest:
    if not has_preprocessor(model):
        return x
    samples = model.preprocess_samples(x)
    return samples[0] if isinstance(samples, tuple) else samples


def has_preprocessor(model: keras.Model) -> bool:
    """As keras-hub's tasks have: their `fit` and `predict` apply it, and their `call` does not."""
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", True) is not None


def _is_just_its_graph(model: keras.Model) -> bool:
    methods = type(model).call, type(model).predict_step
    return all(method.__module__.partition(".")[0] in ("keras", "tf_keras") for method in methods)


def _layer_outputs(graph: keras.Function, also: Collection[str]) -> Tensors:
    """Of the layers that are called once in this model and give one tensor."""
    calls: dict[Any, list[Any]] = {}
    for node in (node for nodes in graph._nodes_by_depth.values() for node in nodes if not node.is_input):
        calls.setdefault(node.operation, []).extend(tf.nest.flatten(node.outputs))

    def is_named(layer: keras.Layer) -> bool:
        return re.sub(r"_(\d+$)?", "", layer.name) != type(layer).__name__.lower()

    return {
        layer.name: outputs[0]
        for layer, outputs in calls.items()
        if len(outputs) == 1 and (is_named(layer) or layer.name in also)
    }


def _inputs_of(tensor: keras.KerasTensor, graph: keras.Function) -> set[int]:
    """The ids of the model's inputs that lead to a symbolic tensor."""
    inputs, seen, ahead = set(map(id, graph.inputs)), set(), [tensor]
    while ahead:
        if id(each := ahead.pop()) not in seen:
            seen.add(id(each))
            operation, node, _ = each._keras_history
            ahead += [] if id(each) in inputs else operation._inbound_nodes[node].input_tensors
    return seen & inputs


def _as_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_tuples(child) for key, child in value.items()}
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def _type_spec(tensor: keras.KerasTensor) -> tf.TypeSpec:
    if isinstance(tensor, tf.TypeSpec):
        return tensor
    if getattr(tensor, "type_spec", None) is not None:  # Keras 2.
        return tensor.type_spec
    shape = [None, *tensor.shape[1:]]
    if getattr(tensor, "ragged", False):
        varying = max((axis for axis, size in enumerate(shape) if size is None), default=1)
        return tf.RaggedTensorSpec(shape, tensor.dtype, max(varying, 1))
    return (tf.SparseTensorSpec if getattr(tensor, "sparse", False) else tf.TensorSpec)(shape, tensor.dtype)
