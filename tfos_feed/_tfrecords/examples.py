"""Rows to and from `tf.train.Example`, and from `tf.train.SequenceExample`."""

from __future__ import annotations

import datetime
import decimal
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from pyspark.sql.types import ArrayType, DecimalType, StructField, StructType

from tfos_feed._tfrecords import example_pb2
from tfos_feed._tfrecords.example_pb2 import Example
from tfos_feed.errors import DataError

_EPOCH = datetime.datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=datetime.timezone.utc)
_MICROSECOND = datetime.timedelta(microseconds=1)
_TOO_LARGE = 2.0**128 - 2.0**103  # The least that is infinite in 32 bits.
_BITS = {"tinyint": 8, "smallint": 16, "int": 32, "bigint": 64, "long": 64}


@dataclass(frozen=True)
class Feature:
    """What has been seen of one feature."""

    kind: str | None = None
    is_list: bool = False
    is_binary: bool = False
    has_steps: bool = False  # It is a SequenceExample's feature list.


def _item(dtype: str) -> str:
    return re.sub(r"^array<(.*)>$", r"\1", dtype)


def _family(item: str) -> str:
    if item.startswith("decimal"):
        return "whole decimal" if item.endswith(",0)") else "decimal"
    if re.match("interval (day|hour|minute|second)", item):
        return "interval"
    return "whole" if item in _BITS else item


def _as_float(value: Any) -> float:
    if _TOO_LARGE <= abs(number := float(value)) < math.inf:
        raise ValueError(f"{value!r} is past the range of a 32-bit float")
    if isinstance(value, decimal.Decimal) and decimal.Decimal(repr(number)) != value:
        raise ValueError(f"{value} has more digits than a float holds")
    return number


# For each family of Spark's types: its list, and what a value becomes there.
_WRITERS: dict[str, tuple[str, Callable[[Any], Any] | None]] = {
    "whole": ("int64_list", None),
    "whole decimal": ("int64_list", int),
    "boolean": ("int64_list", int),
    "date": ("int64_list", lambda day: (day - _EPOCH.date()).days),
    "timestamp": (
        "int64_list",
        lambda time: (time.astimezone(_EPOCH_UTC.tzinfo) - _EPOCH_UTC) // _MICROSECOND,
    ),
    "timestamp_ntz": ("int64_list", lambda time: (time - _EPOCH) // _MICROSECOND),
    "interval": ("int64_list", lambda span: span // _MICROSECOND),
    "float": ("float_list", None),
    **dict.fromkeys(("double", "decimal", "vector"), ("float_list", _as_float)),
    "string": ("bytes_list", str.encode),
    "binary": ("bytes_list", bytes),
}
# The way back, where a value is not right as it is.
_READERS: dict[str, Callable[[Any], Any]] = {
    "whole decimal": decimal.Decimal,
    "boolean": {0: False, 1: True}.__getitem__,
    "date": lambda days: _EPOCH.date() + datetime.timedelta(days),
    "timestamp": lambda count: _EPOCH_UTC + count * _MICROSECOND,
    "timestamp_ntz": lambda count: _EPOCH + count * _MICROSECOND,
    "interval": lambda count: count * _MICROSECOND,
    "decimal": lambda number: decimal.Decimal(str(np.float32(number))),
    "string": bytes.decode,
    "binary": bytearray,
}


def is_rounded(dtype: str) -> bool:
    return _family(_item(dtype)) in ("double", "decimal", "vector")


def encoder(dtypes: Sequence[tuple[str, str]]) -> Callable[[Any], bytes]:
    """Raises at once for what an Example cannot hold."""
    counts = Counter(name for name, _ in dtypes)
    for name, dtype in dtypes:
        if counts[name] > 1:
            raise DataError(
                f"There are {counts[name]} columns named {name!r}, and only one feature. Rename them."
            )
        if _family(_item(dtype)) not in _WRITERS or dtype == "array<vector>":
            raise DataError(
                f"Column {name!r} is of type {dtype}. "
                "A tf.train.Example holds numbers, times, strings, bytes, and flat arrays of those."
            )
    return partial(_encode, [(name, _family(_item(dtype)), _item(dtype) != dtype) for name, dtype in dtypes])


def _encode(plans: list[tuple[str, str, bool]], row: Any) -> bytes:
    example = Example()
    row = row.asDict() if hasattr(row, "asDict") else row  # A Row searches for each name.
    for name, family, is_array in plans:
        if (value := row[name]) is None:
            continue
        values = value.toArray().tolist() if family == "vector" else value if is_array else [value]
        if None in values:
            raise DataError(
                f"Column {name!r} has a null inside an array, which a tf.train.Example cannot hold."
            )
        kind, convert = _WRITERS[family]
        feature = getattr(example.features.feature[name], kind)
        feature.SetInParent()
        try:
            feature.value.extend(list(map(convert, values)) if convert else values)
        except ValueError as error:
            raise DataError(
                f"Column {name!r} cannot be kept in a tf.train.Example: {error}. Cast it in Spark."
            ) from None
    return bytes(example.SerializeToString(deterministic=True))


def parse(data: bytes) -> Example:
    """Protobuf takes almost any message for ours, and sets the fields that it does not know aside."""
    try:
        example = Example.FromString(bytes(data))
        example.DiscardUnknownFields()
        size = example.ByteSize()
        is_all_known = size == len(data) or size == Example.FromString(bytes(data)).ByteSize()
        if is_all_known and _has_names(example.features) and _has_names(example.feature_lists):
            return example
    except DecodeError:
        pass
    raise DataError("a record is neither a tf.train.Example nor a tf.train.SequenceExample")


def _has_names(table: example_pb2.Features) -> bool:
    """A message that holds Examples parses as features with no value, each named by an inner message's bytes."""
    return all(name.isprintable() or table.feature[name].ByteSize() for name in table.feature)


def features_of(example: Example, binary: Collection[str]) -> dict[str, Feature]:
    found = {name: _seen(each, name in binary) for name, each in example.features.feature.items()}
    for name, steps in example.feature_lists.feature.items():
        merge(found, {name: Feature(None, True, name in binary, True)})
        for step in (_seen(each, name in binary) for each in steps.feature):
            merge(found, {name: Feature(step.kind, True, step.is_binary, True)})
    return found


def _seen(feature: example_pb2.Feature, is_binary: bool) -> Feature:
    kind = feature.WhichOneof("kind")
    values = getattr(feature, kind).value if kind else [b""]
    is_binary = kind in ("bytes_list", None) and (is_binary or not all(map(_is_utf8, values)))
    return Feature(kind, len(values) != 1, is_binary)


def _is_utf8(data: bytes) -> bool:
    return data.isascii() or data.decode(errors="ignore").encode() == data


def merge(seen: dict[str, Feature], more: dict[str, Feature]) -> dict[str, Feature]:
    for name, new in more.items():
        old = seen.setdefault(name, new)
        if old != new:
            if old.has_steps != new.has_steps:
                raise DataError(f"{name!r} is the name of a feature and of a feature list")
            if old.kind and new.kind and old.kind != new.kind:
                raise DataError(
                    f"the feature {name!r} is a {old.kind} in one record and a {new.kind} in another"
                )
            seen[name] = Feature(
                old.kind or new.kind,
                old.is_list or new.is_list,
                old.is_binary or new.is_binary,
                old.has_steps,
            )
    return seen


def schema_of(features: dict[str, Feature]) -> StructType:
    from pyspark.sql import types

    schema = types.StructType()
    numbers: dict[Any, Any] = {"int64_list": types.LongType(), "float_list": types.DoubleType()}
    for name, feature in sorted(features.items()):
        kind = numbers.get(feature.kind, types.BinaryType() if feature.is_binary else types.StringType())
        for _ in range(feature.is_list + feature.has_steps):
            kind = types.ArrayType(kind)
        schema.add(name, kind)
    return schema


def decoder(schema: StructType) -> Callable[[Any], list[Any]]:
    """Raises at once for a type that no feature has."""
    return partial(_decode, [_Field(each) for each in schema.fields])


def _decode(fields: list[_Field], example: Example) -> list[Any]:
    return [field.value(example) for field in fields]


class _Field:
    def __init__(self, field: StructField) -> None:
        self._name, self._nullable, self._type = field.name, field.nullable, field.dataType.simpleString()
        self._depth, self._kind = 0, field.dataType
        while isinstance(self._kind, ArrayType):
            self._depth, self._kind = self._depth + 1, self._kind.elementType
        self._family, self._bits = (
            _family(self._kind.simpleString()),
            _BITS.get(self._kind.simpleString(), 64),
        )
        self._depth += self._family == "vector"
        if self._family not in _WRITERS or self._depth > 2:
            raise ValueError(f"schema gives {self._name!r} the type {self._type}, which no feature can have.")

    def value(self, example: Example) -> Any:
        name = self._name
        try:
            if name in example.feature_lists.feature:
                if not self._depth or name in example.features.feature:
                    raise ValueError("it is a feature list")
                return [
                    self._of(step, self._depth > 1) for step in example.feature_lists.feature[name].feature
                ]
            if name not in example.features.feature:
                if not self._nullable:
                    raise ValueError("a record lacks it")
                return None
            if self._depth > 1:
                raise ValueError("it is no feature list")
            return self._of(example.features.feature[name], bool(self._depth))
        except (ValueError, KeyError, ArithmeticError) as error:
            why = f"it holds {error}" if isinstance(error, KeyError) else error
            raise DataError(f"the feature {name!r} does not fit the type {self._type}: {why}") from None

    def _of(self, feature: example_pb2.Feature, is_list: bool) -> Any:
        if (kind := feature.WhichOneof("kind")) is None:
            return None
        values, family = list(getattr(feature, kind).value), self._family
        if values and kind != _WRITERS[family][0]:
            if kind != "int64_list" or family not in ("float", "double", "vector"):
                raise ValueError(f"it is a {kind}")
            whole, values = values, np.array(values, "float32" if family == "float" else "float64").tolist()
            if whole != values:
                raise ValueError("its whole numbers would be rounded")
        elif family in _READERS:
            values = list(map(_READERS[family], values))
        if self._bits < 64 or "decimal" in family:
            self._check_range(values)
        if is_list and family == "vector":
            from pyspark.ml.linalg import DenseVector

            return DenseVector(values)
        if not is_list and len(values) != 1:
            raise ValueError(f"it has {len(values)} values")
        return values if is_list else values[0]

    def _check_range(self, values: list[Any]) -> None:
        kind = self._kind
        for value in values:
            if isinstance(kind, DecimalType):
                fits = abs(value) < 10 ** (kind.precision - kind.scale) and value.scaleb(kind.scale) % 1 == 0
            else:
                fits = -(1 << self._bits - 1) <= value < 1 << self._bits - 1
            if not fits:
                raise ValueError(f"it holds {value}")
