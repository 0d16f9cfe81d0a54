"""Cheaper forms for a stripe's columns on their way. Each is a plain column again when it is unpickled."""

import itertools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfos_feed._columns import arrays
from tfos_feed._wire.shared_memory import Room


@dataclass(frozen=True)
class _Deferred:
    """Unpickles as the result of a call."""

    function: Callable[..., np.ndarray]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Binary:
    """An Arrow array of binary values. They travel as one buffer, and only the worker makes an object of each."""

    def __init__(self, array: Any) -> None:
        data, ends = _buffers(array)
        alike = ends[1] and (np.diff(ends) == ends[1]).all()
        self._array, self._matrix = array, data.reshape(len(array), -1) if alike else None

    def rows(self, places: Sequence[slice], room: Room) -> _Deferred:
        if self._matrix is not None:
            return _Deferred(_split_evenly, (room.join([self._matrix[place] for place in places]),))
        numbers = np.arange(len(self._array))
        data, ends = _buffers(self._array.take(np.concatenate([numbers[place] for place in places])))
        if room.takes(data.nbytes):
            data = room.join([data])
        return _Deferred(_split, (pickle.PickleBuffer(data.data.toreadonly()), ends))


def offsets_of(array: Any) -> np.ndarray:
    """Where each value of an Arrow array of strings or binary starts, and where the last one ends."""
    width = np.int64 if str(array.type).startswith("large") else np.int32
    return np.frombuffer(array.buffers()[1], width, array.offset + len(array) + 1)[array.offset :]


def _buffers(array: Any) -> tuple[np.ndarray, np.ndarray]:
    ends = offsets_of(array)
    return np.frombuffer(array.buffers()[2] or b"", np.uint8)[ends[0] : ends[-1]], ends - ends[0]


def _split_evenly(matrix: np.ndarray) -> np.ndarray:
    return matrix.view(f"V{matrix.shape[1]}")[:, 0].astype(object)  # Unlike "S", this keeps trailing zeros.


def _split(data: Any, offsets: np.ndarray) -> np.ndarray:
    whole, ends = bytes(data), offsets.tolist()
    return arrays.objects([whole[start:end] for start, end in itertools.pairwise(ends)])


def rows_of(pieces: Sequence[tuple[Any, slice]], room: Room) -> Any:
    """One column of a stripe, from the pieces of a column that it has rows in."""
    if isinstance(first := pieces[0][0], Binary):  # An Arrow chunk is one piece.
        return first.rows([place for _, place in pieces], room)
    parts = [column[place] for column, place in pieces]
    whole = first.dtype == np.int64 and first.ndim > 1
    if whole and all(part.view(np.uint64).max(initial=0) < 256 for part in parts):
        return _Deferred(np.array, (room.join(parts, np.uint8), "int64"))  # Pixels travel as bytes.
    return room.join(parts)
