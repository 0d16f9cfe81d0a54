"""Rows of numbers that are all alike, straight into columns.

It gives what `from_rows` gives, and leaves every row of another form to that.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tfos_feed._columns import compiled
from tfos_feed._columns.from_rows import names_of
from tfos_feed._columns.packing import Pixels
from tfos_feed._core import nest
from tfos_feed._core.nest import Path

_MOST_STEPS = 16
_ALIGN = 64


class _Action(IntEnum):
    FLOAT = 0
    INT = 1
    BYTE = 2
    BUFFER = 3
    EACH = 4  # Item of a list.
    ITEM = 5
    KEY = 6


class _Step(NamedTuple):
    """On the way from a row to a column's values. A value has to have exactly this type, size and attributes."""

    action: _Action
    type: type
    size: int  # In items; at the last step, in bytes.
    key: Any
    attributes: dict[str, Any]


class Packer:
    def __init__(self, like: Any, steps: list[tuple[_Step, ...]]) -> None:
        """`like` is a nest of columns, which need have no rows."""
        self._like, self._steps = like, steps
        self._columns = [column for _, column in nest.leaves(like)]
        self.row_bytes = sum(math.prod(column.shape[1:]) * column.itemsize for column in self._columns)

    @classmethod
    def like(cls, row: Any, converted: Any) -> "Packer | None":
        """For rows like this one, given the columns that `from_rows` has made of it and its neighbours."""
        steps: list[tuple[_Step, ...]] = []
        names: dict[Path, nest.Names] = {}
        for path, column in nest.leaves(converted):
            is_numbers = type(column) is np.ndarray and column.size and column.dtype.kind in "biufc"
            if not (compiled.speedups and is_numbers and (found := _steps(row, path, column, names))):
                return None
            steps.append(found)
        return cls(nest.transform(lambda _, column: column[:0].copy(), converted), steps)

    def pack(self, rows: Iterator[Any], count: int, multiple: int) -> tuple[int, Any, list[Any]]:
        """Packs a `multiple` of rows, up to `count`: their number, their columns, and rows taken beyond them."""
        plan = tuple(zip(self._steps, self._empty(count), strict=True))
        packed, beyond = compiled.speedups.fill(rows, plan, count, multiple)
        filled = (Pixels(c[:packed]) if steps[-1].action is _Action.BYTE else c[:packed] for steps, c in plan)
        return packed, nest.transform(lambda *_: next(filled), self._like), beyond

    def _empty(self, count: int) -> Iterator[np.ndarray]:
        """In one block, which malloc keeps for the next chunk."""
        free = np.empty(count * self.row_bytes + 2 * _ALIGN * len(self._columns), np.uint8)
        for like, steps in zip(self._columns, self._steps, strict=True):
            dtype = np.dtype(np.uint8) if steps[-1].action is _Action.BYTE else like.dtype
            nbytes = count * math.prod(like.shape[1:]) * dtype.itemsize
            yield free[:nbytes].view(dtype).reshape(count, *like.shape[1:])
            # With a gap, so that the columns do not all compete for one cache set.
            free = free[nbytes + -nbytes % _ALIGN + _ALIGN :]


def _steps(
    value: Any, path: Path, column: np.ndarray, known: dict[Path, nest.Names]
) -> tuple[_Step, ...] | None:
    """`known` has the records that an earlier column has passed through. Only the first checks a Row's names."""
    steps: list[_Step] = []
    shape = column.shape[1:]
    for depth, key in enumerate(path):
        kind, is_first = type(value), path[:depth] not in known
        if is_first:
            known[path[:depth]] = nest.Names(names_of(value))
        positions = known[path[:depth]].positions.get(key)
        if positions is None:
            return None
        if kind is dict:
            steps.append(_Step(_Action.KEY, kind, len(value), key, {}))
        elif kind is tuple or (kind is list and not steps) or (isinstance(value, tuple) and type(key) is str):
            fields = {"__fields__": value.__fields__} if is_first and hasattr(value, "__fields__") else {}
            steps.append(_Step(_Action.ITEM, kind, len(value), positions[0], fields))
        else:
            return None
        value = value[steps[-1].key]
    while type(value) is list and shape[:1] == (len(value),):
        steps.append(_Step(_Action.EACH, list, len(value), None, {}))
        value, shape = value[0], shape[1:]
    kind = type(value)
    if kind is int and not shape and Pixels.are(column):
        steps.append(_Step(_Action.BYTE, kind, 1, None, {}))
    elif (kind, column.dtype, shape) in ((float, np.float64, ()), (int, np.int64, ())):
        steps.append(_Step(_Action.FLOAT if kind is float else _Action.INT, kind, 8, None, {}))
    elif kind is np.ndarray or kind is column.dtype.type:
        steps.append(_Step(_Action.BUFFER, kind, value.nbytes, None, {"dtype": column.dtype, "shape": shape}))
        if (value.dtype, value.shape) != (column.dtype, shape):
            return None
    else:
        return None
    return tuple(steps) if len(steps) <= _MOST_STEPS else None
