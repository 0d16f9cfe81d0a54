"""A stripe's columns on their way. They arrive as views of a slot, a file or a message."""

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
    buffers_of,
    compiled_for,
)
from tfos_feed._core import nest
from tfos_feed._wire.shared_memory import Room

_Piece = tuple[np.ndarray, np.ndarray, Rows]  # Offsets, values, and the chosen rows.


@dataclass(frozen=True)
class Deferred:
    """Unpickles as the result of a call."""

    function: Callable[..., Column]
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

    def __getitem__(self, rows: Rows) -> "Pixels":
        return Pixels(self.values[rows])


def rows_of(pieces: Sequence[tuple[Column, Rows]], room: Room) -> Any:
    """One column of a stripe, from the pieces of a column that it has rows in. They are all of one kind."""
    columns, places = zip(*pieces, strict=True)

    def of(parts: Iterable[Column]) -> Any:
        return rows_of(list(zip(parts, places, strict=True)), room)

    match first := columns[0]:
        case Pixels():
            return Pixels(of(column.values for column in columns))
        case Sparse():
            return Sparse(*(of(getattr(column, name) for column in columns) for name in Sparse.__slots__))
        case Text(ndim=1) if compiled.speedups:
            offsets, data = _runs([(*buffers_of(column.array), place) for column, place in pieces], room)
            return Deferred(Text.of, (first.kind, offsets, data, (len(offsets) - 1,)))
        case Ragged(items=np.ndarray(ndim=1)) if compiled_for(first.items):
            runs = [(column.offsets, np.ascontiguousarray(column.items), place) for column, place in pieces]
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


def _packed(parts: Sequence[Column], room: Room) -> Any:
    match first := parts[0]:
        case Text():
            offsets, data = zip(*(buffers_of(part.array) for part in parts), strict=True)
            shape = sum(map(len, parts)), *first.shape[1:]
            return Deferred(Text.of, (first.kind, _chained(offsets, room), room.join(data), shape))
        case Ragged():
            return Ragged(_chained([p.offsets for p in parts], room), _packed([p.items for p in parts], room))
        case Sparse():
            return Sparse(*(_packed([getattr(p, name) for p in parts], room) for name in Sparse.__slots__))
        case Gaps():
            gaps = arrays.concat(parts, ())
            return Gaps(
                room.join([gaps.places]), None if gaps.present is None else _packed([gaps.present], room)
            )
    if all(map(Pixels.are, parts)):
        return Pixels(room.join(parts, np.uint8))
    return room.join(parts)


def _chained(offsets: Sequence[np.ndarray], room: Room) -> np.ndarray:
    starts = np.cumsum([each[-1] for each in offsets]).tolist()
    return room.join(
        [offsets[0], *(each[1:] + start for each, start in zip(offsets[1:], starts, strict=False))]
    )


def unpacked(columns: Any) -> Any:
    return nest.transform(lambda _, column: _unpacked(column), columns)


def _unpacked(column: Any) -> Column:
    match column:
        case Pixels():
            return column.values.astype(np.int64)
        case Ragged() | Sparse() | Gaps():
            return type(column)(*(_unpacked(getattr(column, name)) for name in column.__slots__))
    return column
