"""Rows to and from `tf.train.Example`, and files of them, in Spark tasks."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

from tfos_feed._core.messages import Address
from tfos_feed._wire import calls, file_client, tfrecord
from tfos_feed._wire.rpc import Manager
from tfos_feed.errors import DataError

_FILE_BYTES = 128 << 20  # Spark reads a file whole, so none should be large.
_LISTS = {
    **dict.fromkeys(("boolean", "tinyint", "smallint", "int", "bigint", "long"), "int64_list"),
    **dict.fromkeys(("float", "double", "vector"), "float_list"),
    **dict.fromkeys(("string", "binary"), "bytes_list"),
}


@dataclass(frozen=True)
class Feature:
    """What has been seen of one feature."""

    kind: str | None = None
    is_list: bool = False
    is_binary: bool = False


@cache
def _example_class() -> Any:
    """A message with `tf.train.Example`'s wire format. Importing the real one costs each task's process seconds."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, kind in enumerate(["bytes", "float", "int64"], 1):
        values = file.message_type.add(name=f"List{number}").field
        values.add(name="value", number=1, type=f"TYPE_{kind.upper()}", label=field.LABEL_REPEATED)
        feature.field.add(name=f"{kind}_list", number=number, type_name=f".List{number}", oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".Feature")
    features.field.add(
        name="feature", number=1, type_name=".Features.FeatureEntry", label=field.LABEL_REPEATED
    )
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name=".Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def encoder(dtypes: Sequence[tuple[str, str]]) -> Callable[[Any], bytes]:
    """Raises at once for a type that an Example cannot hold."""
    plans = []
    for name, dtype in dtypes:
        item = re.sub(r"^array<(.*)>$", r"\1", dtype)
        if item not in _LISTS or dtype == "array<vector>":
            raise DataError(
                f"Column {name!r} is of type {dtype}. "
                "A tf.train.Example holds numbers, strings, bytes, and flat arrays of those."
            )
        plans.append((name, _LISTS[item], item, item != dtype))

    def encode(row: Any) -> bytes:
        example = _example_class()()
        for name, kind, item, is_array in plans:
            if (value := row[name]) is None:
                continue
            values = value.toArray().tolist() if item == "vector" else value if is_array else [value]
            if None in values:
                raise DataError(
                    f"Column {name!r} has a null inside an array, which a tf.train.Example cannot hold."
                )
            convert: Any = {"string": str.encode, "binary": bytes, "boolean": int}.get(item)
            feature = getattr(example.features.feature[name], kind)
            feature.SetInParent()
            feature.value.extend(map(convert, values) if convert else values)
        return bytes(example.SerializeToString(deterministic=True))

    return encode


def parse(data: bytes) -> Any:
    return _example_class().FromString(bytes(data))


def features_of(example: Any, binary: Collection[str]) -> dict[str, Feature]:
    found = {}
    for name, feature in example.features.feature.items():
        kind = feature.WhichOneof("kind")
        values = getattr(feature, kind).value if kind else [b""]
        is_binary = kind in ("bytes_list", None) and (name in binary or not all(map(_is_utf8, values)))
        found[name] = Feature(kind, len(values) != 1, is_binary)
    return found


def _is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data


def merge(seen: dict[str, Feature], more: dict[str, Feature]) -> dict[str, Feature]:
    for name, new in more.items():
        old = seen.setdefault(name, new)
        if old != new:
            if old.kind and new.kind and old.kind != new.kind:
                raise DataError(
                    f"the feature {name!r} is a {old.kind} in one record and a {new.kind} in another"
                )
            seen[name] = Feature(
                old.kind or new.kind, old.is_list or new.is_list, old.is_binary or new.is_binary
            )
    return seen


def values_of(example: Any, features: dict[str, Feature]) -> list[Any]:
    stored, row = example.features.feature, list[Any]()
    for name, feature in features.items():
        kind = stored[name].WhichOneof("kind") if name in stored else None
        values = list(getattr(stored[name], kind).value) if kind else []
        if kind == "bytes_list":
            values = [bytearray(value) if feature.is_binary else value.decode() for value in values]
        row.append(None if kind is None else values if feature.is_list else values[0])
    return row


def read(path: str, content: bytes) -> Iterator[Any]:
    from google.protobuf.message import DecodeError

    zipped = content[:2] == b"\x1f\x8b" and not tfrecord.starts_with_record(content[:12])
    try:
        file: Any = gzip.GzipFile(fileobj=io.BytesIO(content)) if zipped else io.BytesIO(content)
        yield from map(parse, tfrecord.records(file))
    except (ValueError, EOFError, OSError, zlib.error, DecodeError) as error:
        raise DataError(f"{path} is not a whole TFRecord file of tf.train.Example: {error}.") from None


def survey(binary: Collection[str], file: tuple[str, bytes]) -> dict[str, Feature] | DataError:
    """The features in a file. An error is returned, so that the driver can raise it as it is."""
    seen: dict[str, Feature] = {}
    try:
        for example in read(*file):
            merge(seen, features_of(example, binary))
    except DataError as error:
        return error if file[0] in str(error) else DataError(f"In {file[0]}, {error}.")
    return seen


def rows(features: dict[str, Feature], file: tuple[str, bytes]) -> Iterator[list[Any]]:
    return (values_of(example, features) for example in read(*file))


def write(
    driver: Address,
    key: bytes,
    folder: str,
    encode: Callable[[Any], bytes],
    zipped: bool,
    partition: int,
    source: Iterable[Any],
) -> Iterator[str]:
    """Uploads a partition into a folder of this attempt's own, and yields the files' paths."""
    from pyspark import TaskContext

    task = TaskContext.get()
    assert task is not None
    place = f"{folder}/{task.taskAttemptId()}"
    records = (tfrecord.frame(encode(row)) for row in source)
    names: list[str] = []
    with Manager(driver, key) as manager, file_client.upload(manager.proxy(calls.Files), place) as upload:
        for first in records:
            further = f"-{len(names):04d}" if names else ""
            names.append(f"part-r-{partition:05d}{further}{'.gz' if zipped else ''}")
            upload.add(names[-1], is_folder=False)
            for piece in _pieces(chain([first], records), zipped):
                upload.write(piece)
    yield from (f"{place}/{name}" for name in names)


def _pieces(records: Iterator[bytes], zipped: bool) -> Iterator[bytes]:
    """One file's worth of the records."""
    compressor = zlib.compressobj(wbits=31) if zipped else None
    piece, total = bytearray(), 0
    for record in records:
        piece += compressor.compress(record) if compressor else record
        total += len(record)
        if total >= _FILE_BYTES:
            break
        if len(piece) >= file_client.PIECE:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece) + (compressor.flush() if compressor else b"")
