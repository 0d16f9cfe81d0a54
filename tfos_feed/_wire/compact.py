"""Cheaper forms for a stripe's columns on their way. Each is a plain column again when it is unpickled."""

import itertools
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfos_feed._wire import columns


@dataclass(frozen=True)
class _Pixels:
    """Integers that travel as bytes."""

    values: np.ndarray

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self.values, "int64")


@dataclass(frozen=True)
class Binary:
    """An Arrow array of binary values. They travel as one buffer, and only the worker makes an object of each."""

    array: Any

    def __reduce__(self) -> tuple[Any, ...]:
        ends = offsets_of(self.array)
        data = memoryview(self.array.buffers()[2] or b"")[ends[0] : ends[-1]]
        return _split, (pickle.PickleBuffer(data), ends - ends[0])


def offsets_of(array: Any) -> np.ndarray:
    """Where each value of an Arrow array of strings or binary starts, and where the last one ends."""
    width = np.int64 if str(array.type).startswith("large") else np.int32
    return np.frombuffer(array.buffers()[1], width, array.offset + len(array) + 1)[array.offset :]


def _split(data: Any, offsets: np.ndarray) -> np.ndarray:
    lengths = np.diff(offsets)
    if lengths[0] and (lengths == lengths[0]).all():
        return np.frombuffer(data, f"V{lengths[0]}").astype(object)  # Unlike "S", this keeps trailing zeros.
    whole, ends = bytes(data), offsets.tolist()
    return columns.objects([whole[start:end] for start, end in itertools.pairwise(ends)])


def rows_of(column: np.ndarray | Binary, index: slice | np.ndarray) -> Any:
    if isinstance(column, Binary):
        return Binary(column.array.take(np.arange(len(column.array))[index]))
    rows = column[index]
    if rows.dtype == np.int64 and rows.ndim > 1 and rows.view(np.uint64).max(initial=0) < 256:
        return _Pixels(rows.astype(np.uint8))
    return np.array(rows)
