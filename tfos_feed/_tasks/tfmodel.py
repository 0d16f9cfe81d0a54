"""`TFModel.transform` in a Spark task: loads the model once for each Python worker, and scores Arrow batches."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tfos_feed._columns import arrays, casts
from tfos_feed._columns.layouts import Column
from tfos_feed._core.messages import Rules
from tfos_feed._host import gpus
from tfos_feed.errors import DataError

Spec = tuple[str, tuple[int | None, ...] | None]  # A dtype's name, and a shape if its rank is known.

_MODELS_KEPT = 4
_SLICE_BYTES = 32 << 20


@dataclass(frozen=True)
class ModelRef:
    version: str
    files: Any
    key: str | None
    tags: str | None


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]


@dataclass(frozen=True)
class _Loaded:
    owner: Any  # A signature does not keep its model's variables alive.
    function: Callable[..., dict[str, Any]]
    signature: Signature


_loaded: dict[tuple[str, str | None, str | None], _Loaded] = {}


def describe(reference: ModelRef, _: Any) -> Signature | str:
    """The signature, or the end of a sentence about what is wrong with the model."""
    try:
        return _load(reference).signature
    except LookupError as error:
        return str(error.args[0])
    except Exception as error:
        return f"cannot be loaded: {type(error).__name__}: {error}"


def _load(reference: ModelRef) -> _Loaded:
    key = reference.version, reference.key, reference.tags
    if key not in _loaded:
        if len(_loaded) >= _MODELS_KEPT:
            del _loaded[next(iter(_loaded))]
        _claim_gpus()
        with tempfile.TemporaryDirectory(prefix="tfos_feed-") as folder:
            for relative, content in reference.files.value.items():
                Path(folder, relative).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, relative).write_bytes(content)
            file = next(Path(folder).glob("*.keras"), None)
            owner, function = _from_keras(file, reference) if file else _from_saved_model(folder, reference)
        inputs, outputs = function.structured_input_signature[1], function.structured_outputs
        _loaded[key] = _Loaded(owner, function, Signature(_specs(inputs), _specs(outputs)))
    return _loaded[key]


def _claim_gpus() -> None:
    from pyspark import TaskContext

    task = TaskContext.get()
    if task and "gpu" in task.resources():
        gpus.keep_to_the_task(len(task.resources()["gpu"].addresses))


def _from_saved_model(folder: str, reference: ModelRef) -> tuple[Any, Any]:
    import tensorflow as tf

    model = tf.saved_model.load(folder, tags=reference.tags.split(",") if reference.tags else None)
    key = reference.key or "serving_default"
    if key not in model.signatures:
        raise LookupError(f"has no signature {key!r}. Its signatures are {sorted(model.signatures)}.")
    return model, model.signatures[key]


def _from_keras(file: Path, reference: ModelRef) -> tuple[Any, Any]:
    import tensorflow as tf

    if reference.key not in (None, "serve", "serving_default"):
        raise LookupError(f"has no signature {reference.key!r}. A .keras file has only 'serving_default'.")
    model = tf.keras.models.load_model(file, compile=False)
    if not getattr(model, "inputs", None):
        raise LookupError(
            "does not declare its inputs. Build it from keras.Input, or export it as a SavedModel."
        )
    graph = getattr(model, "_functional", None) or model

    def call(**tensors: Any) -> dict[str, Any]:
        result = model(tf.nest.map_structure(lambda each: tensors[each.name], graph.input), training=False)
        if isinstance(result, dict):
            return result
        # Under the names that an export would give them, and under their layers' names.
        flat = tf.nest.flatten(result)
        return {
            **dict(zip(graph.output_names, flat, strict=True)),
            **{f"output_{n}": t for n, t in enumerate(flat)},
        }

    specs = {each.name: tf.TensorSpec(each.shape, each.dtype) for each in model.inputs}
    return model, tf.function(call, autograph=False).get_concrete_function(**specs)


def _specs(tensors: dict[str, Any]) -> dict[str, Spec]:
    return {
        n: (t.dtype.name, None if t.shape.rank is None else tuple(t.shape.as_list()))
        for n, t in tensors.items()
    }


def score(
    reference: ModelRef,
    feeds: list[tuple[int, str, str]],
    outputs: list[str],
    batch_size: int,
    keep_inputs: bool,
    batches: Iterable[Any],
) -> Iterator[Any]:
    """`feeds` has each input's position in a batch, its column and its tensor."""
    import pyarrow as pa

    from tfos_feed._columns import from_arrow

    for whole in map(from_arrow.mended, filter(len, batches)):
        model = _load(reference)
        widest = int(
            np.max(sum(from_arrow.row_bytes(whole.column(position), True) for position, _, _ in feeds))
        )
        rows = max(_SLICE_BYTES // widest // batch_size, 1) * batch_size
        for start in range(0, len(whole), rows):
            batch = whole.slice(start, rows)
            given = {
                tensor: _fit(
                    from_arrow.convert(batch.column(at), (column,), Rules()),
                    column,
                    tensor,
                    model.signature.inputs[tensor],
                )
                for at, column, tensor in feeds
            }
            results = _predict(model, given, outputs, len(batch), batch_size)
            kept = batch.schema.names if keep_inputs else []
            names = [*kept, *(f"out{number}" for number in range(len(outputs)))]
            yield pa.RecordBatch.from_arrays([*batch.columns[: len(kept)], *results], names)


def _fit(values: Column, column: str, tensor: str, spec: Spec) -> np.ndarray:
    dtype, shape = spec
    problem = f"Column {column!r} does not fit the tensor {tensor!r}, a {dtype} of shape {shape}"
    values = arrays.dense(values)
    if arrays.is_ragged(values):
        raise DataError(f"{problem}: its arrays differ in length.")
    values = arrays.plain(values)
    if dtype == "string":
        cast = values if arrays.is_text(values) or not values.size else None
    else:
        cast = casts.exactly(values, np.dtype(dtype), rounding=True)
    if cast is None:
        raise DataError(f"{problem}: its values would change.")
    if shape is None or shape[1:].count(None) > 1:
        return cast
    have, want = ([size for size in sizes[1:] if size != 1] for sizes in (cast.shape, shape))
    # Flat values take any shape and nested ones may be flattened, but other axes would be scrambled.
    if min(len(have), len(want)) > 1 and None not in want and have != want:
        raise DataError(f"{problem}: a row has the shape {cast.shape[1:]}.")
    try:
        return cast.reshape(len(cast), *[-1 if size is None else size for size in shape[1:]])
    except ValueError:
        raise DataError(f"{problem}: a row has {math.prod(cast.shape[1:])} values.") from None


def _predict(
    model: _Loaded, given: dict[str, np.ndarray], outputs: list[str], rows: int, batch_size: int
) -> list[Any]:
    import tensorflow as tf

    results = []
    for start in range(0, rows, batch_size):
        batch = {
            n: tf.constant(a[start : start + batch_size], model.signature.inputs[n][0])
            for n, a in given.items()
        }
        results.append(model.function(**batch))
    return [_to_arrow([result[name].numpy() for result in results], name, rows) for name in outputs]


def _to_arrow(parts: list[np.ndarray], name: str, rows: int) -> Any:
    import pyarrow as pa

    if sum(map(len, parts)) != rows:
        raise DataError(f"The output {name!r} has {sum(map(len, parts))} results for {rows} rows.")
    pieces = []
    for values in [np.concatenate(parts)] if len({part.shape[1:] for part in parts}) == 1 else parts:
        flat = values.reshape(-1)
        if flat.dtype == object:
            array = pa.array(flat, pa.binary()).cast(pa.string())
        elif flat.dtype.kind == "u":  # Spark has no unsigned types, and no halves.
            array = pa.array(flat.astype(f"int{16 * flat.itemsize}"))
        else:
            array = pa.array(flat.astype(np.float32) if "float16" in flat.dtype.name else flat)
        for axis in range(values.ndim - 1, 0, -1):
            offsets = np.arange(math.prod(values.shape[:axis]) + 1, dtype=np.int32) * values.shape[axis]
            array = pa.ListArray.from_arrays(pa.array(offsets), array)
        pieces.append(array)
    return pa.concat_arrays(pieces)
