"""A checkpoint's named items as a file. It holds no pickle, so it outlasts any change to anyone's code.

`state.npz` has a JSON text under the name "items". What JSON lacks is an object with one key that says what it is, such
as {"tuple": [1, 2]} or {"array": "model_0"}. That names another array of the file.
"""

import copy
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

Items = dict[str, Any]

_INDEX = "items"
_AS_THEY_ARE = (type(None), bool, int, float, str)
_COLLECTIONS = {"tuple": tuple, "set": set}


def write(path: str | os.PathLike[str], items: Items) -> None:
    arrays: dict[str, np.ndarray] = {}
    index = {}
    for name, item in items.items():
        own: list[np.ndarray] = []
        index[name] = _encode(item, name, own)
        arrays |= {f"{name}_{number}": array for number, array in enumerate(own)}
    arrays[_INDEX] = np.frombuffer(json.dumps(index).encode(), np.uint8)
    np.savez(path, **arrays)  # type: ignore[arg-type]


def read(path: str | os.PathLike[str]) -> Items:
    with np.load(path) as arrays:
        if _INDEX not in arrays:
            return _of_formats_1_and_2(arrays)
        return {name: _decode(item, arrays) for name, item in json.loads(arrays[_INDEX].tobytes()).items()}


def copy_of(value: Any) -> Any:
    """As it would come back from a checkpoint. Raises TypeError for what none can hold."""
    arrays: list[np.ndarray] = []
    encoded = _encode(value, "", arrays)
    return _decode(encoded, {f"_{number}": copy.copy(array) for number, array in enumerate(arrays)})


def _of_formats_1_and_2(arrays: Mapping[str, np.ndarray]) -> Items:
    model, optimizer = (
        [arrays[name] for name in arrays if name.startswith(owner)] for owner in ("model_", "optimizer_")
    )
    return {"model": model, "optimizer": optimizer}


def _encode(value: Any, name: str, arrays: list[np.ndarray]) -> Any:
    def stored(array: np.ndarray) -> str:
        arrays.append(array)
        return f"{name}_{len(arrays) - 1}"

    def inner(values: Any) -> list[Any]:
        return [_encode(each, name, arrays) for each in values]

    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is list:
        return inner(value)
    if kind in _COLLECTIONS.values():
        return {kind.__name__: inner(value)}
    if kind is dict:
        return {"dict": [inner(pair) for pair in value.items()]}
    if kind is bytes:
        return {"bytes": stored(np.frombuffer(value, np.uint8))}
    if kind is np.ndarray and value.dtype.hasobject:
        if not all(type(each) is bytes for each in value.flat):
            raise TypeError("a checkpoint cannot hold an array of objects, other than bytes")
        lengths = np.fromiter(map(len, value.flat), np.int64, value.size).reshape(value.shape)
        return {"texts": [stored(lengths), stored(np.frombuffer(b"".join(value.flat), np.uint8))]}
    if kind is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        is_foreign = (
            array.dtype.type.__module__ == "ml_dtypes"
        )  # Such as bfloat16. float32 has all its values.
        return {
            "array" if kind is np.ndarray else "scalar": stored(array.astype("f4") if is_foreign else array)
        }
    if hasattr(value, "numpy"):
        return _encode(value.numpy(), name, arrays)
    raise TypeError(
        f"a checkpoint cannot hold a {kind.__name__}. It takes None, numbers, strings, bytes, arrays and tensors, and "
        "plain lists, tuples, sets and dicts of those"
    )


def _decode(encoded: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(encoded, list):
        return [_decode(each, arrays) for each in encoded]
    if not isinstance(encoded, dict):
        return encoded
    [(kind, content)] = encoded.items()
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_decode(content, arrays))
    if kind == "dict":
        return dict(_decode(content, arrays))
    if kind == "texts":
        lengths, data = arrays[content[0]], arrays[content[1]].tobytes()
        spans = zip(np.cumsum(lengths).tolist(), lengths.ravel().tolist(), strict=True)
        return np.array([data[end - length : end] for end, length in spans], object).reshape(lengths.shape)
    array = arrays[content]
    return array.tobytes() if kind == "bytes" else array[()] if kind == "scalar" else array
