"""A stripe's columns on their way. Each is a column that owns its values again when it is unpickled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfos_feed._columns import arrays
from tfos_feed._columns.layouts import Column, Gaps, Ragged, Rows, Sparse, Text, buffers_of, owned
from tfos_feed._wire.shared_memory import Room


@dataclass(frozen=True)
class Deferred:
    """Unpickles as the result of a call."""

    function: Callable[..., Column]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def rows_of(pieces: Sequence[tuple[Column, Rows]], room: Room) -> Any:
    """One column of a stripe, from the pieces of a column that it has rows in."""
    first = pieces[0][0]
    if isinstance(first, np.ndarray):
        return _joined([column[place] for column, place in pieces], room)
    # Text comes from Arrow, whose chunk is one piece.
    if isinstance(first, Text) and first.kind == "binary" and first.ndim == 1:
        offsets, data = buffers_of(first.array)
        if offsets[1] and (np.diff(offsets) == offsets[1]).all():
            matrix = data.reshape(len(first), -1)
            return Deferred(_split_evenly, (room.join([matrix[place] for _, place in pieces]),))
    return _packed(arrays.concat([column[place] for column, place in pieces], ()), room)


def _packed(column: Column, room: Room) -> Any:
    match column:
        case Text():
            offsets, data = (room.join([part]) for part in buffers_of(column.array))
            return Deferred(_strings if column.kind == "string" else _bytes, (offsets, data, column.shape))
        case Ragged() | Sparse() | Gaps():
            parts = (getattr(column, name) for name in column.__slots__)
            return Deferred(type(column), tuple(_packed(part, room) for part in parts))
    return None if column is None else _joined([column], room)


def _joined(parts: Sequence[np.ndarray], room: Room) -> Deferred:
    whole = parts[0].dtype == np.int64 and parts[0].ndim > 1
    if whole and all(part.view(np.uint64).max(initial=0) < 256 for part in parts):
        return Deferred(np.array, (room.join(parts, np.uint8), "int64"))  # Pixels travel as bytes.
    return Deferred(owned, (room.join(parts),))


def _strings(offsets: np.ndarray, data: np.ndarray, shape: tuple[int, ...]) -> Text:
    return Text.of("string", offsets.astype(np.int64), owned(data), shape)


def _bytes(offsets: np.ndarray, data: np.ndarray, shape: tuple[int, ...]) -> Column:
    """Binary values are mostly large, and then an object for each costs less than another copy."""
    text = Text.of("binary", offsets, data, shape)
    return text.objects() if text.size else text.copy()


def _split_evenly(matrix: np.ndarray) -> np.ndarray:
    return matrix.view(f"V{matrix.shape[1]}")[:, 0].astype(object)  # Unlike "S", this keeps trailing zeros.
