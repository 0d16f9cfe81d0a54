"""`TFModel.transform` on the driver: ships the model, checks the names, and plans the scoring."""

import contextlib
import hashlib
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pyspark.sql import types

from tfos_feed._columns import schema
from tfos_feed._driver.spark import sources
from tfos_feed._driver.storage.filesystems import Storage
from tfos_feed._driver.storage.publication import Publication
from tfos_feed._tasks import tfmodel
from tfos_feed._tasks.tfmodel import ModelRef, Signature

_TYPES = {
    "float16": types.FloatType(), "bfloat16": types.FloatType(), "float32": types.FloatType(),
    "float64": types.DoubleType(), "int8": types.ByteType(), "int16": types.ShortType(),
    "uint8": types.ShortType(), "int32": types.IntegerType(), "uint16": types.IntegerType(),
    "int64": types.LongType(), "uint32": types.LongType(), "bool": types.BooleanType(),
    "string": types.StringType(),
}  # fmt: skip


@dataclass
class Shipped:
    """A model's files as they were at one time."""

    place: str
    version: str
    files: Any  # A broadcast dict from relative path to content.
    signatures: dict[tuple[str | None, str | None], Signature] = field(default_factory=dict)


_shipped: "weakref.WeakKeyDictionary[Any, dict[str, Shipped]]" = weakref.WeakKeyDictionary()
_shipping = threading.Lock()


def ship(sc: Any, uri: str) -> Shipped:
    """The model that is at `uri` now. It is read again only when a name, size or time there has changed."""
    storage = Storage(sc)
    try:
        fs, root = storage.resolve(uri)
        found = [(relative, entry) for relative, entry in storage.walk(uri) if not entry.is_folder]
    except OSError as error:
        raise ValueError(f"TFModel cannot read its model: {error}") from None
    names = [relative for relative, _ in found]
    if "/saved_model.pb" in names:
        found = [
            (r, e)
            for r, e in found
            if r.split("/")[1].split(".")[0] in ("saved_model", "variables", "assets", "fingerprint")
        ]
    else:
        found = [(r, e) for r, e in found if e.name.endswith(".keras") and r.count("/") < 2]
        if len(found) != 1:
            raise ValueError(
                f"{root} is neither a SavedModel, a .keras file, nor a folder with one .keras file: "
                f"it holds {names[:10]}."
            )
    version = hashlib.sha256(repr((root, found)).encode()).hexdigest()
    with _shipping:
        known = _shipped.setdefault(sc, {})
        if root not in known or known[root].version != version:
            files = {
                (relative[1:] or entry.name): b"".join(fs.read(root + relative)) for relative, entry in found
            }
            known[root] = Shipped(root, version, sc.broadcast(files))
        return known[root]


def publish(sc: Any, model: Shipped, uri: str) -> None:
    with contextlib.closing(Publication(Storage(sc), uri)) as publication:
        for relative, content in model.files.value.items():
            publication.add(relative.rpartition("/")[0], is_folder=True)
            publication.add(relative, is_folder=False)
            publication.write(content)
        publication.commit()


def score(
    frame: Any,
    model: Shipped,
    key: str | None,
    tags: str | None,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    batch_size: int,
    keep_inputs: bool,
    from_training: bool,
) -> Any:
    """A mapping `from_training` also names what only training needs, such as the label."""
    sc, names = frame.sparkSession.sparkContext, list(frame.columns)
    reference = ModelRef(model.version, model.files, key, tags)
    if (key, tags) not in model.signatures:
        # An executor looks, so that the driver needs no TensorFlow; it then has the model loaded already.
        answer = sc.parallelize([0], 1).map(partial(tfmodel.describe, reference)).collect()[0]
        if isinstance(answer, str):
            raise ValueError(f"The model in {model.place} {answer}")
        model.signatures[key, tags] = answer
    signature = model.signatures[key, tags]
    if from_training and set(signature.inputs) <= set(inputs.values()):
        inputs = {column: tensor for column, tensor in inputs.items() if tensor in signature.inputs}
    check_columns(frame, inputs)
    for column in inputs:
        kind = frame.schema[column].dataType
        if schema.unsupported(kind) or kind.typeName() == "struct" or "map<" in kind.simpleString():
            raise ValueError(f"Column {column!r} is of type {kind.simpleString()}, which cannot be a tensor.")
    outputs = dict(sorted(outputs.items())) or {name: name for name in sorted(signature.outputs)}
    _check_tensors(signature, inputs, outputs, names if keep_inputs else [])
    positions = list(range(len(names))) if keep_inputs else [names.index(column) for column in inputs]
    chosen = sources.by_position(frame, positions)
    fields = [types.StructField(f"out{n}", _spark_type(signature, name)) for n, name in enumerate(outputs)]
    feeds = [(positions.index(names.index(column)), column, tensor) for column, tensor in inputs.items()]
    work = partial(tfmodel.score, reference, feeds, list(outputs), batch_size, keep_inputs)
    scored = chosen.mapInArrow(
        work, types.StructType([*(chosen.schema.fields if keep_inputs else []), *fields])
    )
    return scored.toDF(*(names if keep_inputs else []), *outputs.values())


def check_columns(frame: Any, inputs: Mapping[str, str]) -> None:
    if not inputs:
        raise ValueError(
            f"Call setInputMapping({{column: tensor}}). The DataFrame's columns are {frame.columns}."
        )
    for column in inputs:
        if frame.columns.count(column) != 1:
            raise ValueError(
                f"input_mapping names the column {column!r}. The DataFrame's columns are {frame.columns}."
            )


def _check_tensors(
    signature: Signature, inputs: Mapping[str, str], outputs: Mapping[str, str], kept: list[str]
) -> None:
    if sorted(inputs.values()) != sorted(signature.inputs):
        raise ValueError(
            f"input_mapping names the tensors {sorted(inputs.values())}. "
            f"The model's inputs are {sorted(signature.inputs)}."
        )
    for tensor, column in outputs.items():
        if tensor not in signature.outputs:
            raise ValueError(
                f"output_mapping names the tensor {tensor!r}. The model's outputs are {sorted(signature.outputs)}."
            )
        if [*kept, *outputs.values()].count(column) > 1:
            raise ValueError(
                f"output_mapping names the column {column!r}, which the result would have twice."
            )


def _spark_type(signature: Signature, name: str) -> Any:
    dtype, shape = signature.outputs[name]
    if dtype not in _TYPES or not shape:
        raise ValueError(
            f"The output {name!r}, a {dtype} of shape {shape}, is not a value for each row that Spark can hold."
        )
    kind: Any = _TYPES[dtype]
    for _ in shape[1:]:
        kind = types.ArrayType(kind)
    return kind
