"""Random tables, and what every way of reading them has to give. Types are tuples, such as ("array", "long")."""

import datetime as dt
import random
from dataclasses import dataclass

import numpy as np
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import Row, types
from values import unbatch

SIZE = 5  # Of vectors.
KEYS = ["k", "l.m", "n"]
EPOCH = dt.date(1970, 1, 1)
SCALARS = {  # Spark's type, a random value, and what fills a null.
    "boolean": (types.BooleanType(), lambda rng: rng.random() < 0.5, False),
    "int": (types.IntegerType(), lambda rng: rng.randint(-(2**31), 2**31 - 1), -1),
    "long": (types.LongType(), lambda rng: rng.choice([rng.randint(0, 255), rng.getrandbits(63)]), -1),
    "float": (types.FloatType(), lambda rng: rng.randint(-99, 99) / 8, 0.5),
    "string": (types.StringType(), lambda rng: "".join(rng.choices("ab\0é☃", k=rng.randint(0, 3))), "?"),
    "binary": (types.BinaryType(), lambda rng: bytes(rng.choices([0, 255], k=rng.randint(0, 2))), b"?"),
    "date": (types.DateType(), lambda rng: EPOCH + dt.timedelta(rng.randint(-999, 99_999)), EPOCH),
}


def _kind(rng, depth, in_list=False):
    shape = rng.choice(["scalar", "array", "array", "struct", "map", "vector"]) if depth else "scalar"
    if shape == "scalar" or (shape == "vector" and in_list):
        return rng.choice(sorted(SCALARS))
    if shape == "struct":
        return shape, _kind(rng, depth - 1, in_list), _kind(rng, depth - 1, in_list)
    return shape if shape == "vector" else (shape, _kind(rng, depth - 1, True))


def _spark_type(kind):
    match kind:
        case "vector":
            return VectorUDT()
        case ("array", inner):
            return types.ArrayType(_spark_type(inner))
        case ("map", inner):
            return types.MapType(types.StringType(), _spark_type(inner))
        case ("struct", a, b):
            return types.StructType().add("a", _spark_type(a)).add("b", _spark_type(b))
    return SCALARS[kind][0]


def _value(rng, kind, nulls, lengths):
    if rng.random() < nulls:
        return None
    match kind:
        case "vector":
            values = [rng.choice([0.0, 0.0, 1.5, -2.0]) for _ in range(SIZE)]
            stored = {at: value for at, value in enumerate(values) if value or rng.random() < 0.2}
            return Vectors.dense(values) if rng.random() < 0.4 else Vectors.sparse(SIZE, stored)
        case ("array", inner):
            return [_value(rng, inner, nulls, lengths) for _ in range(rng.choice(lengths))]
        case ("map", inner):
            return {key: _value(rng, inner, nulls, lengths) for key in rng.sample(KEYS, rng.choice(lengths))}
        case ("struct", a, b):
            return Row(a=_value(rng, a, nulls, lengths), b=_value(rng, b, nulls, lengths))
    return SCALARS[kind][1](rng)


def _parts(kind, name, get):
    """Everything in a value that `columns` can name: its name, its type, and how to get it from a row."""
    yield name, kind, get
    match kind:
        case ("struct", a, b):
            for field, inner in ("a", a), ("b", b):
                yield from _parts(inner, f"{name}.{field}", lambda row, f=field: get(row) and get(row)[f])
        case ("map", inner):
            for key in KEYS if isinstance(inner, str) else KEYS[:1]:
                yield from _parts(inner, f"{name}.{key}", lambda row, k=key: (get(row) or {}).get(k))
        case ("array", ("struct", a, _)):
            yield f"{name}.a", ("array", a), lambda row: get(row) and [item and item.a for item in get(row)]


def _leaves(kind, name):
    match kind:
        case ("array", inner):
            yield from _leaves(inner, name)
        case ("map", inner):
            yield from [(f"{name}.keys", "string"), *_leaves(inner, f"{name}.values")]
        case ("struct", a, b):
            yield from [*_leaves(a, f"{name}.a"), *_leaves(b, f"{name}.b")]
        case _:
            yield name, kind


def _expected(value, kind):
    """With its nulls filled, and with structs and maps outside of lists."""
    match kind:
        case "vector":
            return [0.0] * SIZE if value is None else value.toArray().tolist()
        case ("array", inner):
            return _transposed([_expected(item, inner) for item in value or []], _expected(None, inner))
        case ("map", inner):
            values = _expected(list((value or {}).values()), ("array", inner))
            return {"keys": [key.encode() for key in value or {}], "values": values}
        case ("struct", a, b):
            return {"a": _expected(value and value.a, a), "b": _expected(value and value.b, b)}
    return comparable(SCALARS[kind][2] if value is None else value)


def _transposed(items, like):
    if not isinstance(like, dict):
        return items
    return {key: _transposed([item[key] for item in items], child) for key, child in like.items()}


def _truncated(value, count):
    if isinstance(value, dict):
        return {key: _truncated(child, count) for key, child in value.items()}
    return (value[:count] if count > 0 else value[count:]) if isinstance(value, list) else value


def comparable(value):
    """As tensors have it: text as bytes, and dates as numbers."""
    if isinstance(value, dict):
        return {key: comparable(child) for key, child in value.items()}
    if isinstance(value, list | np.ndarray):
        return list(map(comparable, value))
    if isinstance(value, str | bytearray):
        return value.encode() if isinstance(value, str) else bytes(value)
    return (value - EPOCH).days if isinstance(value, dt.date) else value


def rows_of(batches):
    """By their ids, which no way of reading has to keep in order."""
    return sorted((comparable(row) for batch in batches for row in unbatch(batch)), key=lambda row: row["id"])


@dataclass
class Table:
    kinds: dict
    partitions: list
    rng: random.Random

    @classmethod
    def of(cls, seed, width):
        """Some partitions have no rows, only nulls, only empty arrays, or arrays of one length."""
        rng = random.Random(seed)
        kinds, partitions, ids = {f"c{n}": _kind(rng, 3) for n in range(width)}, [], iter(range(999))
        for count in [rng.randint(0, 4) for _ in range(rng.randint(1, 4))]:
            ways = {c: (rng.choice([0, 0.3, 1]), rng.choice([[0], [2], [0, 1, 2, 3]])) for c in kinds}
            rows = [{c: _value(rng, kind, *ways[c]) for c, kind in kinds.items()} for _ in range(count)]
            partitions.append([Row(id=next(ids), **row) for row in rows])
        # Each worker sees each column's type at last.
        full = [{c: _value(rng, kind, 0, [3]) for c, kind in kinds.items()} for _ in range(3)]
        return cls(kinds, [*partitions, [Row(id=next(ids), **row) for row in full]], rng)

    @property
    def schema(self):
        fields = [types.StructField(name, _spark_type(kind)) for name, kind in self.kinds.items()]
        return types.StructType([types.StructField("id", types.LongType()), *fields])

    def reading(self, rows, has_schema=True):
        """Options that name one part of each column, and what they have to make of these rows."""
        chosen = []
        for column, whole in self.kinds.items():
            parts = _parts(whole, column, lambda row, column=column: row[column])
            # Without a schema, a null in an array does not tell how deep it is, nor a null struct its fields.
            flat = ("vector", *SCALARS, *[("array", scalar) for scalar in SCALARS])
            if parts := [part for part in parts if has_schema or part[1] in flat]:
                chosen.append(self.rng.choice(parts))
        leaves = dict(leaf for name, kind, _ in chosen for leaf in _leaves(kind, name))
        listed = [name for name, kind, _ in chosen if kind[0] in ("array", "map")]
        truncate = {name: self.rng.choice([-2, -1, 1, 2]) for name in listed if self.rng.random() < 0.5}
        varying = [name for name, kind, _ in chosen if "array" in str(kind) or "map" in str(kind)]
        options = {
            "columns": {"id": "id", **{name: name for name, _, _ in chosen}},
            "fill_null": {name: 0 if kind == "vector" else SCALARS[kind][2] for name, kind in leaves.items()},
            "dtypes": dict.fromkeys(varying, "ragged")
            | {n: "sparse" for n, k in leaves.items() if k == "vector"},
            "truncate": truncate,
        }
        expected = [
            {"id": row.id}
            | {
                name: _truncated(_expected(get(row), kind), truncate.get(name, 99))
                for name, kind, get in chosen
            }
            for row in sorted(rows, key=lambda row: row.id)
        ]
        return options, expected
