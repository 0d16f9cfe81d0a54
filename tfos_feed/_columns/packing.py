"""A stripe's columns on their way. They arrive as views of a slot, a file or a message."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfos_feed._columns import arrays, compiled
from tfos_feed._columns.layouts import (
    Column,
    Gaps,
    Ragged,
    Rows,
    Sparse,
    Text,
    Unfilled,
    are_all,
    buffers_of,
    compiled_for,
)
from tfos_feed._core import nest
from tfos_feed._core.nest import Nest
from tfos_feed._wire.shared_memory import Room

_Piece = tuple[np.ndarray, np.ndarray, Rows]  # Offsets, values, and the chosen rows.


@dataclass(frozen=True)
class Deferred:
    """Unpickles as the result of a call."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


@dataclass(frozen=True)
class Pixels:
    """Arrays of small integers travel as bytes."""

    values: np.ndarray

    @staticmethod
    def may_be(column: np.ndarray) -> bool:
        return column.dtype == np.int64 and column.ndim > 1

    @staticmethod
    def are(column: np.ndarray) -> bool:
        return Pixels.may_be(column) and column.view(np.uint64).max(initial=0) < 256

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Rows) -> Pixels:
        return Pixels(self.values[rows])


def rows_of(pieces: Sequence[tuple[Unfilled | Pixels, Rows]], room: Room) -> Any:
    """One column of a stripe, from the pieces of a column that it has rows in. They are all of one kind.

    The result is only good for pickling: it may hold `Pixels` and `Deferred` where a column has arrays.
    """
    columns, places = [column for column, _ in pieces], [place for _, place in pieces]

    def of(parts: Iterable[Column]) -> Any:
        return rows_of(list(zip(parts, places, strict=True)), room)

    if are_all(columns, Pixels):
        return Pixels(of(column.values for column in columns))
    if are_all(columns, Sparse):
        return Sparse(*(of(getattr(column, name) for column in columns) for name in Sparse.__slots__))
    if compiled.speedups and are_all(columns, Text) and columns[0].ndim == 1:
        texts = zip(columns, places, strict=True)
        offsets, data = _runs([(*buffers_of(column.array), place) for column, place in texts], room)
        return Deferred(Text.of, (columns[0].kind, offsets, data, (len(offsets) - 1,)))
    if are_all(columns, Ragged) and compiled_for(columns[0].items) and columns[0].items.ndim == 1:
        lists = zip(columns, places, strict=True)
        runs = [(column.offsets, np.ascontiguousarray(column.items), place) for column, place in lists]
        return Ragged(*_runs(runs, room))
    return _packed([column[place] for column, place in pieces], room)


def _runs(pieces: list[_Piece], room: Room) -> tuple[np.ndarray, np.ndarray]:
    """From offsets and values, those of some rows, in one copy."""
    count = sum(_count(place, len(offsets) - 1) for offsets, _, place in pieces)
    sent = room.empty((count + 1,), np.result_type(*{offsets.dtype for offsets, _, _ in pieces}))
    compiled.speedups.measure(pieces, sent)
    values = room.empty((int(sent[-1]),), pieces[0][1].dtype)
    compiled.speedups.gather(pieces, values)
    return sent, values


def _count(chosen: Rows, rows: int) -> int:
    return len(range(rows)[chosen] if isinstance(chosen, slice) else chosen)


def _packed(parts: Sequence[Unfilled | Pixels], room: Room) -> Any:
    if are_all(parts, Text):
        offsets, data = zip(*(buffers_of(part.array) for part in parts), strict=True)
        shape = sum(map(len, parts)), *parts[0].shape[1:]
        return Deferred(Text.of, (parts[0].kind, _chained(offsets, room), room.join(data), shape))
    if are_all(parts, Ragged):
        return Ragged(_chained([p.offsets for p in parts], room), _packed([p.items for p in parts], room))
    if are_all(parts, Sparse):
        return Sparse(*(_packed([getattr(p, name) for p in parts], room) for name in Sparse.__slots__))
    if are_all(parts, Gaps):
        gaps = arrays.concat_gaps(parts, ())
        return Gaps(room.join([gaps.places]), None if gaps.present is None else _packed([gaps.present], room))
    assert are_all(parts, np.ndarray)
    if all(map(Pixels.are, parts)):
        return Pixels(room.join(parts, np.uint8))
    return room.join(parts)


def _chained(offsets: Sequence[np.ndarray], room: Room) -> np.ndarray:
    starts = np.cumsum([each[-1] for each in offsets]).tolist()
    return room.join(
        [offsets[0], *(each[1:] + start for each, start in zip(offsets[1:], starts, strict=False))]
    )


def unpacked(columns: Nest) -> Nest:
    return nest.transform(lambda _, column: _unpacked(column), columns)


def _unpacked(column: Any) -> Any:
    match column:
        case Pixels():
            return column.values.astype(np.int64)
        case Ragged() | Sparse() | Gaps():
            return type(column)(*(_unpacked(getattr(column, name)) for name in column.__slots__))
    return column
