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
    offsets_for,
)
from tfos_feed._core import nest
from tfos_feed._core.nest import Path
from tfos_feed._wire.shared_memory import Room

_LONG_ROW = 128  # Bytes.
_BEYOND_THE_CACHE = 1 << 20

# Offsets, or None where each row is one value; values; the chosen rows.
_Piece = tuple[Any, np.ndarray, Rows]


@dataclass(frozen=True)
class Deferred:
    """Unpickles as the result of a call."""

    function: Callable[..., Column]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


@dataclass(frozen=True)
class Sorted:
    """A shuffle's stripe, in the order of its ids. It stays packed, so that it can be read a part at a time."""

    columns: dict[str, Any]

    def part(self, skip: int, ids: range | None) -> Any:
        start, stop = np.searchsorted(self.columns["ids"], [ids.start, ids.stop]) if ids else (0, None)
        rows = slice(max(start, skip), stop)
        return nest.transform(lambda _, column: arrays.own(_unpacked(column[rows])), self.columns)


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


class _LongRows:
    """Binary values, strings or arrays that stay in their pieces, since joining those would be one more copy."""

    def __init__(self, parts: Sequence[Column]) -> None:
        self._first = parts[0]
        buffers = [
            buffers_of(part.array) if type(part) is Text else (np.arange(len(part) + 1), part)
            for part in parts
        ]
        self._values = [np.ascontiguousarray(values) for _, values in buffers]
        self._spans = np.concatenate(
            [np.stack([np.full(len(at) - 1, n), at[:-1], at[1:]], 1) for n, (at, _) in enumerate(buffers)]
        )

    def packed(self, rows: Rows, room: Room) -> Any:
        spans, like = self._spans[rows], self._values[0]
        offsets = offsets_for(spans[:, 2] - spans[:, 1])
        out = room.empty((int(offsets[-1]), *like.shape[1:]), like.dtype)
        room.note_checksum(out, compiled.speedups.collect(self._values, spans.ravel(), out))
        if type(self._first) is not Text:
            return out
        return Deferred(Text.of, (self._first.kind, room.join([offsets]), out, (len(spans),)))


def _has_long_rows(column: np.ndarray) -> bool:
    """That the compiled module can copy."""
    return compiled_for(column) and column[:1].nbytes >= _LONG_ROW


def whole(parts: Sequence[Column], path: Path) -> Any:
    """Pieces of one kind, as one from which `rows_of` takes rows in any order."""
    match first := parts[0]:
        case Text(ndim=1) if compiled.speedups and first.array.nbytes >= _LONG_ROW * len(first):
            return _LongRows(parts)
        case np.ndarray() if _has_long_rows(first) and not Pixels.may_be(first):
            return _LongRows(parts)
    return arrays.concat(parts, path)


def rows_of(pieces: Sequence[tuple[Column, Rows]], room: Room) -> Any:
    """One column of a stripe, from the pieces of a column that it has rows in. They are all of one kind."""
    columns, places = zip(*pieces, strict=True)

    def of(parts: Iterable[Column]) -> Any:
        return rows_of(list(zip(parts, places, strict=True)), room)

    match first := columns[0]:
        case np.ndarray() if not Pixels.may_be(first):
            return _gathered(pieces, room)
        case _LongRows():
            return first.packed(places[0], room)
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
    return sent, _gather(pieces, count, int(sent[-1]), room)


def _count(place: Rows, rows: int) -> int:
    return len(range(rows)[place] if isinstance(place, slice) else place)


def _gather(pieces: list[_Piece], rows: int, items: int, room: Room) -> np.ndarray:
    out = room.empty((items, *pieces[0][1].shape[1:]), pieces[0][1].dtype)
    streams = out.nbytes >= max(_LONG_ROW * rows, _BEYOND_THE_CACHE)
    room.note_checksum(out, compiled.speedups.gather(pieces, out, streams))
    return out


def _gathered(pieces: Sequence[tuple[np.ndarray, Rows]], room: Room) -> np.ndarray:
    (column, place), *others = pieces
    if _has_long_rows(column):
        count = sum(_count(place, len(column)) for column, place in pieces)
        return _gather([(None, np.ascontiguousarray(c), place) for c, place in pieces], count, count, room)
    if others or isinstance(place, slice) or not column.flags.c_contiguous:
        return room.join([column[place] for column, place in pieces])
    out = room.empty((len(place), *column.shape[1:]), column.dtype)
    return np.take(column, place, 0, out, "clip")  # Any other mode fills a buffer first.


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
