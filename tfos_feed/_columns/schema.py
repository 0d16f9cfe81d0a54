"""What a DataFrame's schema says of the columns that are asked for. Types are Spark's own objects."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql.types import ArrayType, DataType, MapType, StructField, StructType

from tfos_feed._core import nest
from tfos_feed._core.advice import Cure
from tfos_feed._core.demands import Content, check_demands
from tfos_feed._core.messages import ColumnSpec, Name
from tfos_feed._core.nest import Path
from tfos_feed.errors import DataError

_TEXT = {"string", "char", "varchar", "binary"}
_WHOLE = {"byte": 8, "short": 16, "integer": 32, "long": 64}
_SUPPORTED = {
    *_TEXT, *_WHOLE, "boolean", "float", "double", "decimal", "date", "timestamp", "timestamp_ntz",
    "daytimeinterval", "vectorudt",
}  # fmt: skip

Step = tuple[str, Any]  # ("field", a name), ("key", a value), or ("each", None) for the items of an array.


@dataclass(frozen=True)
class Pick:
    """A column, or something inside one."""

    name: Name
    position: int
    steps: tuple[Step, ...]
    kind: DataType  # Of the values at the end of the steps.


class Schema:
    """A DataFrame's or a struct's fields, ready to be looked up by name."""

    def __init__(self, fields: Sequence[StructField]) -> None:
        self.fields, self._names = list(fields), nest.Names(field.name for field in fields)
        self._structs: dict[int, Schema] = {}  # By the type's id.

    def find(self, name: Name) -> Pick:
        fields, names = self.fields, self._names
        if isinstance(name, int) and -len(fields) <= name < len(fields):
            return Pick(name, name % len(fields), (), fields[name].dataType)
        head, rest = names.split(str(name))
        if head is None:
            raise DataError(f"There is no column {name!r}. The DataFrame's columns are {names.all}.")
        position, *others = names.positions[head]
        if others:
            raise DataError(f"The DataFrame has {len(others) + 1} columns named {head!r}. Rename them.")
        try:
            steps, kind = self._inside(fields[position].dataType, rest)
        except LookupError as error:
            raise DataError(f"There is no column {name!r}: {error.args[0]}") from None
        return Pick(nest.Inner(name) if steps else name, position, steps, kind)

    def _inside(self, kind: DataType, name: str | None) -> tuple[tuple[Step, ...], DataType]:
        if name is None:
            return (), kind
        step: Step
        rest: str | None
        match kind:
            case ArrayType():
                step, inner, rest = ("each", None), kind.elementType, name
            case StructType():
                if id(kind) not in self._structs:
                    self._structs[id(kind)] = Schema(kind.fields)
                struct = self._structs[id(kind)]
                head, rest = struct._names.split(name)
                if head is None or len(struct._names.positions[head]) > 1:
                    raise LookupError(f"its struct has the fields {kind.names}.")
                step, inner = ("field", head), struct.fields[struct._names.positions[head][0]].dataType
            case MapType():
                inner, key, rest = kind.valueType, name, None
                # A key may have dots in it, unless something can lie inside its value.
                if "." in name and any(word in inner.simpleString() for word in ("struct<", "map<")):
                    key, rest = name.split(".", 1)
                step = "key", _key(key, kind.keyType)
            case _:
                raise LookupError(f"a value of type {kind.simpleString()} has no field or key {name!r}.")
        steps, found = self._inside(inner, rest)
        return (step, *steps), found


def picks(schema: Schema, form: ColumnSpec) -> list[Pick]:
    """Raises DataError if the form cannot be served."""
    wanted = [field.name for field in schema.fields] if form.columns is None else form.columns
    if not wanted:
        raise DataError("The DataFrame has no columns.")
    chosen = list(map(schema.find, wanted))
    contents: dict[Path, Content] = {}
    for pick in chosen:
        if problem := unsupported(pick.kind):
            raise DataError(
                f"Column {pick.name!r} is of type {pick.kind.simpleString()}, and {problem} cannot be put into "
                "an array.",
                Cure(
                    "Convert it in Spark.",
                    for_the_feed="Convert it in Spark, leave it out with columns=, or use next_batch.",
                ),
            )
        contents |= dict(_contents(pick.kind, (pick.name,), ("each", None) in pick.steps))
    for name in check_demands(form, contents):
        schema.find(name)
    return chosen


def unsupported(kind: DataType) -> str | None:
    """The part of a Spark type that has no NumPy form, if there is one."""
    inner = [child for _, child in _children(kind)]
    if inner and (not isinstance(kind, StructType) or len(set(kind.names)) == len(inner)):
        return next(filter(None, map(unsupported, inner)), None)
    return None if kind.typeName() in _SUPPORTED else str(kind.simpleString())


def _children(kind: DataType) -> list[tuple[Path, DataType]]:
    match kind:
        case ArrayType():
            return [((), kind.elementType)]
        case MapType():
            return [(("keys",), kind.keyType), (("values",), kind.valueType)]
        case StructType():
            return [((field.name,), field.dataType) for field in kind.fields]
    return []


def leaf_types(kind: DataType, path: Path = ()) -> Iterator[tuple[Path, DataType]]:
    """The types of the single values and vectors in a column, each with the fields that lead to it."""
    for step, child in (children := _children(kind)):
        yield from leaf_types(child, (*path, *step))
    if not children:
        yield path, kind


def _contents(kind: DataType, path: Path, listed: bool) -> Iterator[tuple[Path, Content]]:
    name = kind.typeName()
    for step, child in _children(kind):
        yield from _contents(child, (*path, *step), listed or name != "struct")
    if name in _SUPPORTED:
        vectors = name == "vectorudt"
        yield path, Content(arrays=listed or vectors, vectors=vectors and not listed, text=name in _TEXT)


def _key(text: str, kind: DataType) -> str | int:
    if kind.typeName() in _TEXT - {"binary"}:
        return text
    bits = _WHOLE.get(kind.typeName())
    if bits and text.removeprefix("-").isdecimal() and -(1 << bits - 1) <= int(text) < 1 << bits - 1:
        return int(text)
    raise LookupError(
        f"its map's keys are of type {kind.simpleString()}, and {text!r} is none. Only strings and whole "
        "numbers can be named."
    )
