"""A fitted model as a SavedModel of its traced graph, which has all that the model computes with.

serve, signatures["serving_default"]   the whole model, as Keras would export it
parts[n]                               functions of flat inputs; the first is the whole model
assets.extra/tfos_feed.json            the names of each part's inputs and outputs, and their aliases
assets.extra/python_calls.pickle       the functions behind tf.py_function and tf.numpy_function, if any
"""

from __future__ import annotations

import contextlib
import inspect
import json
import keyword
import pickle
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.ops import script_ops
from tensorflow.python.trackable import resource

from tfos_feed._core.signature import INDEX, PYTHON_CALLS
from tfos_feed._ml.forward import Forward, Part, Tensors

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


@contextlib.contextmanager
def noting_resources() -> Iterator[list[Any]]:
    """Gives a list of the tables and the like that are made meanwhile. A closure may be all that holds one."""
    tracker = resource.ResourceTracker()
    with resource.resource_tracker_scope(tracker):
        yield tracker.resources


def write(forward: Forward, more: Sequence[Part], resources: Sequence[Any], folder: Path) -> None:
    module, parts = tf.Module(), [forward.whole, *more]
    module.parts = [
        tf.function(
            part.call, [forward.specs[name] for name in part.inputs], autograph=not forward.is_functional
        )
        for part in parts
    ]
    module.serve = tf.function(
        lambda x: forward.raw(x),
        [forward.nested(forward.specs.values())],
        autograph=not forward.is_functional,
    )
    traced = [function.get_concrete_function() for function in (*module.parts, module.serve)]
    captured = {id(tensor) for function in traced for tensor in function.captured_inputs}
    module.held = [
        *{id(variable): variable for function in traced for variable in function.variables}.values(),
        *(each for each in resources if id(each.resource_handle) in captured),
    ]
    tf.saved_model.save(
        module, str(folder), {"serving_default": _with_named_inputs(module.parts[0], forward.specs)}
    )
    index = {
        "parts": [
            {"inputs": part.inputs, "outputs": list(function.structured_outputs)}
            for part, function in zip(parts, traced, strict=False)
        ],
        "input_aliases": forward.input_aliases,
        "output_aliases": forward.output_aliases,
        "nameless": forward.nameless,
    }
    (folder / INDEX).parent.mkdir()
    (folder / INDEX).write_text(json.dumps(index))
    _keep_python_calls(folder)


def _with_named_inputs(function: Callable[..., Tensors], specs: dict[str, tf.TypeSpec]) -> Any:
    """A signature names a dense input after its spec, and any other after its parameter."""

    def call(*tensors: Any) -> Tensors:
        return function(*tensors)

    names = [
        name if name.isidentifier() and not keyword.iskeyword(name) else f"input_{n}"
        for n, name in enumerate(specs)
    ]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    named = [
        tf.TensorSpec(spec.shape, spec.dtype, name) if isinstance(spec, tf.TensorSpec) else spec
        for name, spec in specs.items()
    ]
    return tf.function(call, named, autograph=False)


def _keep_python_calls(folder: Path) -> None:
    """A graph has only a token for each, which means nothing in another process."""
    from pyspark import cloudpickle

    file, prefix, functions = folder / "saved_model.pb", secrets.token_hex(8), {}
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    library = saved.meta_graphs[0].graph_def.library
    for node in (
        node for function in library.function for node in function.node_def if node.op in _PYTHON_OPS
    ):
        token = node.attr["token"].s.decode()
        functions[f"{prefix}_{token}"] = script_ops._py_funcs.get(token)
        node.attr["token"].s = f"{prefix}_{token}".encode()
    if functions:
        file.write_bytes(saved.SerializeToString())
        (folder / "fingerprint.pb").unlink(missing_ok=True)
        try:
            (folder / PYTHON_CALLS).write_bytes(cloudpickle.dumps(functions))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                "The model gives tf.py_function or tf.numpy_function a function that cannot be pickled, so it could "
                f"not score in another process: {error}. Give it a plain function that uses plain values."
            ) from None


def load_saved_model(folder: str, tags: list[str] | None = None) -> Any:
    """Any SavedModel. One with a tokenizer in it needs the ops of TensorFlow Text."""
    try:
        return tf.saved_model.load(folder, tags)
    except (RuntimeError, OSError) as error:
        if "Op type not registered" not in str(error):
            raise
        try:
            import tensorflow_text  # noqa: F401
        except ImportError:
            raise error from None
    return tf.saved_model.load(folder, tags)


@dataclass(frozen=True)
class Graph:
    """What `write` has written, loaded."""

    module: Any
    index: dict[str, Any]
    python_calls: dict[str, Any]  # TensorFlow's table has only weak references to them.

    @classmethod
    def read(cls, folder: Path) -> Graph:
        calls = pickle.loads((folder / PYTHON_CALLS).read_bytes()) if (folder / PYTHON_CALLS).exists() else {}
        table = script_ops._py_funcs._funcs
        calls = {token: table.setdefault(token, function) for token, function in calls.items()}
        return cls(load_saved_model(str(folder)), json.loads((folder / INDEX).read_text()), calls)

    @property
    def output_names(self) -> list[str]:
        return sorted(
            {*self.index["output_aliases"], *(n for part in self.index["parts"] for n in part["outputs"])}
        )

    def function(self, wanted: Sequence[str]) -> tuple[dict[str, Any], Callable[..., Tensors]]:
        """The specs of the inputs that lead to those of `output_names`, and a function of them. None means all."""
        parts, aliases = self.index["parts"], self.index["output_aliases"]
        own_names = {name: aliases.get(name, name) for name in wanted or parts[0]["outputs"]}

        def part_for(output: str) -> int:
            having = (number for number, part in enumerate(parts) if output in part["outputs"])
            return min(having, key=lambda number: len(parts[number]["inputs"]))

        chosen = {name: part_for(own) for name, own in own_names.items()}
        specs: dict[str, tf.TypeSpec] = {}
        for number in chosen.values():
            taken, _ = self.module.parts[number].concrete_functions[0].structured_input_signature
            specs.update(zip(parts[number]["inputs"], taken, strict=True))

        def call(*tensors: Any) -> Tensors:
            given = dict(zip(specs, tensors, strict=True))
            results = {
                n: self.module.parts[n](*map(given.get, parts[n]["inputs"])) for n in set(chosen.values())
            }
            return {name: results[number][own_names[name]] for name, number in chosen.items()}

        return specs, call
