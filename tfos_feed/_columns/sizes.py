"""About how many bytes Python values take as columns. Every value counts, as a few may be most of the bytes."""

import datetime
import decimal
import sys
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from tfos_feed._columns.layouts import Column, Text
from tfos_feed._core.nest import Path
from tfos_feed._wire.frames import Payload

_WORD = 8
_SCALAR = (int, float, complex, decimal.Decimal, np.generic, datetime.date, datetime.timedelta)
_LONG = 64  # A list that starts with this many numbers is taken to hold only numbers.


class Scale:
    """A null may be filled up to the size of its neighbours, so it weighs what its column's values last did."""

    def __init__(self) -> None:
        self._typical: dict[Path, int] = {}

    def weigh(self, values: Sequence[Any], path: Path = ()) -> int:
        kinds = set(map(type, values))
        groups = [values] if len(kinds) == 1 else [[v for v in values if type(v) is kind] for kind in kinds]
        groups = [group for group in groups if group[0] is not None]
        nbytes, present = sum(self._alike(group, path) for group in groups), sum(map(len, groups))
        if present:
            self._typical[path] = nbytes // present
        return nbytes + (len(values) - present) * self._typical.get(path, _WORD)

    def _alike(self, values: Sequence[Any], path: Path) -> int:
        first, nbytes = values[0], _WORD * len(values)
        if isinstance(first, str | bytes | bytearray | memoryview):
            return nbytes + sum(map(len, values))
        if isinstance(first, _SCALAR):
            return nbytes
        if isinstance(first, np.ndarray):
            if first.dtype != object:
                return nbytes + sum(map(attrgetter("nbytes"), values))
            return nbytes + self.weigh([item for value in values for item in value.flat], (*path, "*"))
        if isinstance(first, list | tuple | Mapping):
            return nbytes + self._insides(values, path)
        if hasattr(first, "toArray") and hasattr(first, "size"):
            if "indices" in getattr(first, "__dict__", ()):
                return nbytes + sum(12 * len(value.indices) + 2 * _WORD for value in values)
            return nbytes + _WORD * int(sum(map(attrgetter("size"), values)))
        try:
            return nbytes + Payload.of(values).nbytes
        except Exception:  # Whatever is wrong with them is reported when they are sent.
            return sum(map(sys.getsizeof, values))

    def _insides(self, values: Sequence[Any], path: Path) -> int:
        first = values[0]
        if isinstance(first, list):
            if first and all(isinstance(item, int | float) for item in first[:_LONG]):
                return _WORD * sum(map(len, values))
        elif (isinstance(first, tuple) or type(first) is dict) and len(set(map(len, values))) == 1:
            try:
                return sum(
                    _WORD * len(values)
                    if isinstance(field, int | float)
                    else self.weigh(list(map(itemgetter(key), values)), (*path, key))
                    for key, field in (first.items() if isinstance(first, dict) else enumerate(first))
                )
            except KeyError:
                pass
        insides = (value.values() for value in values) if isinstance(first, Mapping) else values
        return self.weigh(list(chain.from_iterable(insides)), (*path, "*"))


def of_column(column: Column | None) -> int:
    if isinstance(column, np.ndarray):
        if column.dtype != object or not column.size:
            return column.nbytes
        values = column.ravel().tolist()
        return (
            column.nbytes + sum(map(len, values))
            if type(values[0]) in (str, bytes)
            else Scale().weigh(values)
        )
    if isinstance(column, Text):
        return int(column.array.nbytes)
    return sum(of_column(getattr(column, name)) for name in getattr(column, "__slots__", ()))
