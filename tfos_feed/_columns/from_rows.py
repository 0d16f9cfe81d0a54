"""Python rows as a nest of columns."""

from __future__ import annotations

import contextlib
import datetime
import decimal
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from tfos_feed._columns import arrays, casts, nulls, vectors
from tfos_feed._columns.layouts import Column, Ragged
from tfos_feed._core import nest
from tfos_feed._core.messages import ColumnSpec, Name, Rules
from tfos_feed._core.nest import Nest, Path
from tfos_feed.errors import DataError


def convert(rows: Sequence[Any], form: ColumnSpec) -> Nest:
    if form.columns is None:
        return _column(rows, (), form.rules)
    table = _Table(rows)
    for demand in form.demands:
        if demand.needs in ("arrays", "vectors"):
            table.choose(demand.name)  # It has to exist, even if it is not read.
    return {name: _column(values, (name,), form.rules) for name, values in map(table.choose, form.columns)}


class _Table:
    """Rows, whose columns are chosen by name or position."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self._rows, self._kinds = rows, set(map(type, rows))
        self._by_value: dict[int, nest.Names] = {}  # By id. The rows keep their values alive.
        self._by_names: dict[tuple[Name, ...], nest.Names] = {}

    def choose(self, name: Name) -> tuple[Name, list[Any]]:
        """A column's values, or those of a field or key inside one."""
        if isinstance(name, str) and "." in name:
            head, rest = self._names(next((row for row in self._rows if row is not None), None)).split(name)
            if head is not None and rest is not None:
                return nest.Inner(name), [self._inside(value, rest, name) for value in self.pick(head)]
        return name, self.pick(name)

    def pick(self, name: Name) -> list[Any]:
        if self._kinds == {dict} or (self._kinds == {tuple} and isinstance(name, int)):
            with contextlib.suppress(LookupError):  # The slow way says which row it was.
                return list(map(itemgetter(name), self._rows))
        return [None if row is None else self._field(row, name) for row in self._rows]

    def _field(self, row: Any, name: Name) -> Any:
        is_key = isinstance(row, Mapping) or (isinstance(name, int) and isinstance(row, tuple | list))
        try:
            return row[name if is_key else self._names(row).positions[name][0]]
        except LookupError:
            raise DataError(f"There is no column {name!r}. A row's columns are {names_of(row)}.") from None

    def _inside(self, value: Any, name: str | None, whole: str) -> Any:
        if value is None or name is None:
            return value
        if isinstance(value, Mapping) and name in value:
            return value[name]
        if isinstance(value, list):
            return [self._inside(item, name, whole) for item in value]
        names = self._names(value)
        head, rest = names.split(name)
        if isinstance(value, Mapping):
            has_parts = head is not None and (rest is None or isinstance(value[head], Mapping | tuple | list))
            return self._inside(value[head], rest, whole) if has_parts else None
        if head is None:
            has = f"the fields {names.all}" if names.all else f"no field or key {name!r}"
            raise DataError(
                f"There is no column {whole!r}: a value of type {type(value).__name__} has {has}."
            )
        return self._inside(value[names.positions[head][0]], rest, whole)

    def _names(self, value: Any) -> nest.Names:
        if id(value) not in self._by_value:
            names = tuple(names_of(value))
            if names not in self._by_names:
                self._by_names[names] = nest.Names(names)
            self._by_value[id(value)] = self._by_names[names]
        return self._by_value[id(value)]


def names_of(row: Any) -> list[Name]:
    """The columns of a row: its fields, or for a plain tuple its positions."""
    if isinstance(row, Mapping):
        return list(row)
    fields = getattr(row, "__fields__", None) or getattr(row, "_fields", None)
    return list(fields or range(len(row))) if isinstance(row, tuple) or _is_mixed_list(row) else []


def _is_mixed_list(row: Any) -> bool:
    """Whether a list is a record such as `[pixels, label]`, rather than an array."""
    return isinstance(row, list) and len({_family(type(item)) for item in row if item is not None}) > 1


def _family(kind: type) -> str:
    if issubclass(kind, np.datetime64 | np.timedelta64 | datetime.date | datetime.timedelta):
        return "time"
    if issubclass(kind, int | float | complex | decimal.Decimal | np.number | np.bool_):
        return "number"
    if issubclass(kind, str):
        return "string"
    if issubclass(kind, bytes | bytearray | memoryview):
        return "binary"
    if issubclass(kind, tuple | Mapping):
        return "record"
    if issubclass(kind, list | np.ndarray | range) or hasattr(kind, "toArray") or hasattr(kind, "typecode"):
        return "array"
    return kind.__name__


def _column(values: Sequence[Any], path: Path, rules: Rules) -> Nest:
    kinds = set(map(type, values))
    if not kinds:
        return np.empty(0)
    if type(None) in kinds:
        null = np.array([value is None for value in values])
        present = None if null.all() else _column([v for v in values if v is not None], path, rules)
        return nest.transform(lambda at, leaf: nulls.with_nulls(leaf, null, rules, at), present, path)
    families = set(map(_family, kinds))
    if len(families) > 1:
        raise DataError(f"{nest.label(path)} mixes {' and '.join(sorted(k.__name__ for k in kinds))} values.")
    match families.pop():
        case "number":
            return _numbers(values, kinds)
        case "string":
            return casts.objects(values if kinds == {str} else list(map(str.__str__, values)))
        case "binary":
            return casts.objects(values if kinds == {bytes} else list(map(bytes, values)))
        case "time":
            return arrays.concat(_times(values), path)
        case "record":
            return _records(values, kinds, path, rules)
        case "array":
            return _arrays(values, kinds, path, rules)
        case other:
            raise DataError(
                f"{nest.label(path)} holds values of type {other}, which cannot be put into an array. Leave "
                "it out with columns=, or read the rows with next_batch."
            )


def _numbers(values: Sequence[Any], kinds: set[type]) -> np.ndarray:
    if kinds in ({float}, {int}):
        with contextlib.suppress(OverflowError):
            return np.fromiter(values, np.float64 if kinds == {float} else np.int64, len(values))
    elif len(kinds) == 1 and issubclass(next(iter(kinds)), np.generic | bool | complex):
        return np.array(values)
    column = casts.objects(values)
    whole = all(issubclass(kind, int | np.integer | np.bool_) for kind in kinds)
    for dtype in (np.int64, np.uint64) if whole else (np.float64, np.complex128):
        if (converted := casts.exactly(column, np.dtype(dtype))) is not None:
            return converted
    return column


def _times(values: Sequence[Any]) -> list[np.ndarray]:
    def one(value: Any) -> Any:
        if hasattr(value, "to_numpy"):  # pandas keeps nanoseconds.
            return value.to_numpy()
        if isinstance(value, datetime.datetime) and value.tzinfo:
            value = value.astimezone(datetime.timezone.utc).replace(tzinfo=None)
        is_span = isinstance(value, datetime.timedelta | np.timedelta64)
        return np.timedelta64(value) if is_span else np.datetime64(value)

    scalars = list(map(one, values))
    alike = len({scalar.dtype for scalar in scalars}) == 1
    return [np.array(scalars)] if alike else [np.array([scalar]) for scalar in scalars]


def _records(values: Sequence[Any], kinds: set[type], path: Path, rules: Rules) -> Nest:
    first = values[0]
    named = isinstance(first, Mapping) or hasattr(first, "__fields__") or hasattr(first, "_fields")
    names = names_of(first) if named else list(range(len(first)))
    if len(set(names)) < len(names) or not names:
        raise DataError(f"{nest.label(path) if path else 'A row'} has no usable fields: {names}.")
    other = None
    if len(set(map(len, values))) > 1 or (named and kinds != {dict}) or len(kinds) > 1:
        other = next((v for v in values if len(v) != len(names) or (named and names_of(v) != names)), None)
    if other is not None and (len(other) != len(names) or set(names_of(other)) != set(names)):
        raise DataError(
            f"The fields of {nest.label(path).lower() if path else 'the rows'} differ: {names} in one row, "
            f"{names_of(other)} in another. Choose fields or keys with columns=, or use lists for "
            "values of varying length."
        )
    table = _Table(values)
    by_position = other is None and not any(issubclass(kind, Mapping) for kind in kinds)
    fields = (
        list(map(itemgetter(place), values)) if by_position else table.pick(name)
        for place, name in enumerate(names)
    )
    converted = [_column(field, (*path, name), rules) for name, field in zip(names, fields, strict=True)]
    if not named:
        return tuple(converted)
    return (nest.Fields if hasattr(first, "_fields") else dict)(zip(names, converted, strict=True))  # type: ignore[arg-type]


def _arrays(values: Sequence[Any], kinds: set[type], path: Path, rules: Rules) -> Nest:
    # A null hides what kind of item it stands for, so then a later row has to tell.
    if (
        not path
        and kinds == {list}
        and any(map(_is_mixed_list, values if any(item is None for item in values[0]) else values[:1]))
    ):
        return _records(values, kinds, path, rules)
    if all(hasattr(kind, "toArray") and hasattr(kind, "numNonzeros") for kind in kinds):
        return _vectors(values, path, bool(nest.option_for(rules.sparse, path)))
    if kinds != {list} and kinds != {np.ndarray}:
        values = [value.toArray() if hasattr(value, "toArray") else value for value in values]
        kinds = set(map(type, values))
    if kinds == {np.ndarray}:
        dtypes, shapes = set(map(attrgetter("dtype"), values)), set(map(attrgetter("shape"), values))
        if all(dtype.kind in "biufcmM" for dtype in dtypes):
            if len(dtypes) == len(shapes) == 1:
                return np.array(values, dtypes.pop().newbyteorder("="))
            native = [value.astype(value.dtype.newbyteorder("="), copy=False) for value in values]
            return _unlike(casts.unify(native), {len(shape) for shape in shapes}, path)
    if kinds != {list}:
        # A masked array's `tolist` gives None where a value is masked.
        return _column([v.tolist() if hasattr(v, "tolist") else list(v) for v in values], path, rules)
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    items = _column(list(chain.from_iterable(values)), path, rules)
    return nulls.in_lists(items, lengths, rules, path)


def _unlike(rows: Sequence[np.ndarray], ranks: set[int], path: Path) -> Column:
    """NumPy arrays that differ in shape, or did in type."""
    if len(ranks) > 1 or ranks == {0}:
        return arrays.concat([row[np.newaxis] for row in rows], path)
    items = np.concatenate(rows) if ranks == {1} else arrays.concat(rows, path)
    return arrays.renest(items, np.fromiter(map(len, rows), np.int64, len(rows)))


def _vectors(rows: Sequence[Any], path: Path, keep: bool) -> Column:
    def listed(parts: list[np.ndarray]) -> Ragged:
        return Ragged.of(np.concatenate(parts), np.fromiter(map(len, parts), np.int64, len(parts)))

    none = np.zeros(0, np.int32)
    indices = [vars(row).get("indices", none) for row in rows]
    sizes, sparse = np.array(list(map(len, rows))), np.array([each is not none for each in indices])
    return vectors.column(sizes, sparse, listed(indices), listed([row.values for row in rows]), keep, path)
