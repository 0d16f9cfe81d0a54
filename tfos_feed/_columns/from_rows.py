"""Python rows as a nest of columns."""

import contextlib
import datetime
import decimal
import marshal
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from tfos_feed._columns import arrays, casts, nulls, vectors
from tfos_feed._columns.layouts import Column, Ragged
from tfos_feed._core import nest
from tfos_feed._core.messages import Form, Name, Rules
from tfos_feed._core.nest import Path
from tfos_feed.errors import DataError


def convert(rows: Sequence[Any], form: Form) -> Any:
    if form.columns is None:
        return _column(rows, (), form.rules)
    for demand in form.demands:
        if demand.needs in ("arrays", "vectors"):
            _choose(rows[:1], demand.name)  # It has to exist, even if it is not read.
    chosen = (_choose(rows, name) for name in form.columns)
    return {name: _column(values, (name,), form.rules) for name, values in chosen}


def _choose(rows: Sequence[Any], name: Name) -> tuple[Name, list[Any]]:
    """A column's values, or those of a field or key inside one."""
    if isinstance(name, str) and "." in name:
        head, rest = nest.split(name, names_of(next((row for row in rows if row is not None), None)))
        if head is not None and rest is not None:
            return nest.Inner(name), [_inside(value, rest, name) for value in _pick(rows, head)]
    return name, _pick(rows, name)


def _inside(value: Any, name: str | None, whole: str) -> Any:
    if value is None or name is None:
        return value
    if isinstance(value, Mapping) and name in value:
        return value[name]
    if isinstance(value, list):
        return [_inside(item, name, whole) for item in value]
    head, rest = nest.split(name, names := names_of(value))
    if isinstance(value, Mapping):
        has_parts = head is not None and (rest is None or isinstance(value[head], Mapping | tuple | list))
        return _inside(value[head], rest, whole) if has_parts else None
    if head is None:
        has = f"the fields {names}" if names else f"no field or key {name!r}"
        raise DataError(f"There is no column {whole!r}: a value of type {type(value).__name__} has {has}.")
    return _inside(value[names.index(head)], rest, whole)


def names_of(row: Any) -> list[Name]:
    """The columns of a row: its fields, or for a plain tuple its positions."""
    if isinstance(row, Mapping):
        return list(row)
    fields = getattr(row, "__fields__", None) or getattr(row, "_fields", None)
    return list(fields or range(len(row))) if isinstance(row, tuple) or _is_mixed_list(row) else []


def _is_mixed_list(row: Any) -> bool:
    """Whether a list is a record such as `[pixels, label]`, rather than an array."""
    return isinstance(row, list) and len({_family(type(item)) for item in row if item is not None}) > 1


def _pick(rows: Sequence[Any], name: Name) -> list[Any]:
    def field(row: Any) -> Any:
        try:
            if row is None:
                return None
            by_position = isinstance(name, int) and isinstance(row, tuple | list)
            key = name if by_position or isinstance(row, Mapping) else names_of(row).index(name)
            return row[key]
        except (LookupError, ValueError):
            raise DataError(f"There is no column {name!r}. A row's columns are {names_of(row)}.") from None

    kinds = set(map(type, rows))
    try:
        if kinds == {dict} or (kinds == {tuple} and isinstance(name, int)):
            return list(map(itemgetter(name), rows))
    except LookupError:
        pass  # The slow way says which row it was.
    return list(map(field, rows))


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


def _column(values: Sequence[Any], path: Path, rules: Rules) -> Any:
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
        code = "d" if kinds == {float} else "q"
        try:
            packed = bytearray(struct.Struct(f"{len(values)}{code}").pack(*values))
            return np.frombuffer(packed, np.float64 if code == "d" else np.int64)
        except struct.error:
            pass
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


def _records(values: Sequence[Any], kinds: set[type], path: Path, rules: Rules) -> Any:
    first = values[0]
    if kinds == {tuple} and (numbers := _tuples_of_numbers(values)):
        return numbers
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
    by_position = other is None and not any(issubclass(kind, Mapping) for kind in kinds)
    fields = (
        list(map(itemgetter(place), values)) if by_position else _pick(values, name)
        for place, name in enumerate(names)
    )
    converted = [_column(field, (*path, name), rules) for name, field in zip(names, fields, strict=True)]
    if not named:
        return tuple(converted)
    return (nest.Fields if hasattr(first, "_fields") else dict)(zip(names, converted, strict=True))  # type: ignore[arg-type]


def _tuples_of_numbers(rows: Sequence[tuple[Any, ...]]) -> tuple[np.ndarray, ...] | None:
    """`marshal` writes a tag and a fixed-size value for each number: checked and packed in one go, in C."""
    kinds = tuple(map(type, rows[0]))
    if not kinds or not set(kinds) <= {float, int}:
        return None
    record, places, tags = _marshalled(kinds)
    try:
        data = marshal.dumps(list(rows), 2)
    except ValueError:
        return None
    if len(data) != 5 + len(rows) * record.itemsize:
        return None
    if (np.frombuffer(data, np.uint8, offset=5).reshape(len(rows), -1)[:, places] != tags).any():
        return None
    table = np.frombuffer(data, record, offset=5)
    return tuple(
        table[f"f{place}"].astype(np.float64 if kind is float else np.int64)
        for place, kind in enumerate(kinds)
    )


@lru_cache
def _marshalled(kinds: tuple[type, ...]) -> tuple[np.dtype, np.ndarray, np.ndarray]:
    """A tuple of these types as a record, and the places and values of the bytes between its numbers."""
    tags = dict(enumerate(b"(" + struct.pack("<i", len(kinds))))
    offsets, end = [], len(tags)
    for kind in kinds:
        tags[end] = ord("g" if kind is float else "i")
        offsets.append(end + 1)
        end += 9 if kind is float else 5
    record = np.dtype(
        {
            "names": [f"f{place}" for place in range(len(kinds))],
            "formats": ["<f8" if kind is float else "<i4" for kind in kinds],
            "offsets": offsets,
        }
    )
    return record, np.array(list(tags)), np.array(list(tags.values()), np.uint8)


def _arrays(values: Sequence[Any], kinds: set[type], path: Path, rules: Rules) -> Any:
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
                return _stacked(values)
            return _unlike(casts.unify(values), {len(shape) for shape in shapes}, path)
    if kinds != {list}:
        # A masked array's `tolist` gives None where a value is masked.
        return _column([v.tolist() if hasattr(v, "tolist") else list(v) for v in values], path, rules)
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    items = _small_integers(values)
    if items is None:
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


def _stacked(rows: Sequence[Any]) -> np.ndarray:
    """For small arrays, joining their bytes takes a quarter of NumPy's time."""
    first = rows[0]
    if first.dtype.isnative and first.dtype.kind not in "mM":
        with contextlib.suppress(TypeError):  # One of them is strided.
            return np.frombuffer(bytearray().join(rows), first.dtype).reshape(len(rows), *first.shape)
    return np.array(rows)


def _small_integers(lists: Sequence[list[Any]]) -> np.ndarray | None:
    """Pixels are the commonest long lists, and `bytearray` checks and packs them several times faster."""
    if not lists[0] or type(lists[0][0]) is not int:
        return None
    try:
        return np.frombuffer(b"".join(map(bytearray, lists)), np.uint8).astype(np.int64)
    except (TypeError, ValueError):
        return None
