"""Columns whose rows differ in size, in Arrow's layout: values and offsets.

A `Column` is one of these or a NumPy array. Each can be sliced, and indexed by an array of row numbers,
with no object made for a row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeAlias, TypeGuard, TypeVar

import numpy as np

from tfos_feed._columns import compiled

if TYPE_CHECKING:
    import pyarrow as pa

OBJECT = np.dtype(object)

Rows = slice | np.ndarray

Items = TypeVar("Items", bound="Column", covariant=True)
Kind = TypeVar("Kind")

_NUMBERS = {np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}
_TEXT_TYPES: dict[int, tuple[str, np.dtype]] = {}


def are_all(parts: Sequence[object], kind: type[Kind]) -> TypeGuard[Sequence[Kind]]:
    return all(isinstance(part, kind) for part in parts)


def as_array(column: Column) -> np.ndarray:
    """For a column that is known to be one."""
    assert isinstance(column, np.ndarray), type(column)
    return column


def as_dense(column: Column) -> Dense:
    """For a column that is known to be dense."""
    assert isinstance(column, np.ndarray | Text), type(column)
    return column


def offsets_for(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(lengths.size + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def runs(starts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Numbers that count up from each start, as many as there are between its offsets."""
    return np.repeat(starts - offsets[:-1], np.diff(offsets)) + np.arange(offsets[-1])


def _bounds(rows: Rows, count: int) -> tuple[int, int] | None:
    """Of rows that follow one another."""
    if type(rows) is not slice or rows.step not in (None, 1):
        return None
    start, stop, _ = rows.indices(count)
    return start, max(start, stop)


def compiled_for(items: Column) -> bool:
    """Whether the compiled module is there, and can copy these."""
    return bool(compiled.speedups) and isinstance(items, np.ndarray) and items.dtype.type in _NUMBERS


def numbers_of(rows: Rows, count: int) -> np.ndarray:
    return np.arange(*rows.indices(count)) if isinstance(rows, slice) else rows


def _arrow(kind: str, offsets: np.ndarray, data: np.ndarray | bytes) -> pa.Array:
    """Not by `pyarrow.array`, which imports pandas."""
    import pyarrow as pa

    kind = f"large_{kind}" if offsets.itemsize == 8 else kind
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.type_for_alias(kind), len(offsets) - 1, buffers)


def arrow_numbers(numbers: np.ndarray) -> pa.Array:
    import pyarrow as pa

    buffer = pa.py_buffer(np.ascontiguousarray(numbers, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, buffer])


def _take(array: pa.Array, numbers: np.ndarray) -> pa.Array:
    return array.take(arrow_numbers(numbers))


def _described(kind: pa.DataType) -> tuple[str, np.dtype]:
    """An Arrow type's name for its values, and the type of its offsets."""
    if (found := _TEXT_TYPES.get(kind.id)) is None:  # Its name takes long to get, and so does its hash.
        offsets = np.dtype(np.int64 if str(kind).startswith("large") else np.int32)
        found = _TEXT_TYPES[kind.id] = str(kind).removeprefix("large_"), offsets
    return found


def buffers_of(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets, from 0, and the bytes of an Arrow array of strings or binary."""
    if not len(array):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    _, offsets, data = array.buffers()
    width = _described(array.type)[1]
    offsets = np.frombuffer(offsets, width, len(array) + 1, array.offset * width.itemsize)
    data = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return offsets - offsets[0] if offsets[0] else offsets, data


@dataclass(eq=False, slots=True)
class Text:
    """Strings or binary values, as a dense array of any shape."""

    array: pa.Array  # With no null.
    shape: tuple[int, ...]
    dtype: ClassVar[np.dtype] = OBJECT

    @classmethod
    def of(cls, kind: str, offsets: np.ndarray, data: np.ndarray | bytes, shape: tuple[int, ...]) -> Text:
        return cls(_arrow(kind, offsets, data), shape)

    @classmethod
    def of_objects(cls, kind: str, values: np.ndarray) -> Text:
        encoded = [value.encode() if isinstance(value, str) else value for value in values.flat]
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return cls.of(kind, offsets_for(lengths), b"".join(encoded), values.shape)

    @classmethod
    def join(cls, parts: Sequence[Text]) -> Text:
        import pyarrow as pa

        flat = [part.array for part in parts]
        if any(each.type != flat[0].type for each in flat) or sum(each.nbytes for each in flat) >> 31:
            flat = [each.cast(pa.type_for_alias(f"large_{parts[0].kind}")) for each in flat]
        return cls(pa.concat_arrays(flat), (sum(map(len, parts)), *parts[0].shape[1:]))

    @property
    def kind(self) -> str:
        """ "string" or "binary"."""
        return _described(self.array.type)[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return len(self.array)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Rows) -> Text:
        inner = self.shape[1:]
        width = math.prod(inner)
        if bounds := _bounds(rows, self.shape[0]):
            start, stop = bounds
            return Text(self.array.slice(start * width, (stop - start) * width), (stop - start, *inner))
        numbers = numbers_of(rows, self.shape[0])
        flat = (numbers[:, None] * width + np.arange(width)).ravel() if inner else numbers
        return Text(_take(self.array, flat), (len(numbers), *inner))

    def reshape(self, *shape: int) -> Text:
        return Text(self.array, np.empty(self.shape, bool).reshape(shape).shape)

    def copy(self) -> Text:
        return self[np.arange(len(self))]

    def objects(self) -> np.ndarray:
        values = self.array.to_numpy(zero_copy_only=False, writable=True)
        return values if len(self.shape) == 1 else values.reshape(self.shape)


@dataclass(eq=False, slots=True)
class Ragged(Generic[Items]):
    """An array for each row: the items between its offset and the next."""

    offsets: np.ndarray  # From 0 to the number of items.
    items: Items
    ndim: ClassVar[int] = 1

    @staticmethod
    def of(items: Column, lengths: np.ndarray) -> Ragged:
        return Ragged(offsets_for(lengths), items)

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: Rows) -> Ragged:
        items = self.items
        if bounds := _bounds(rows, len(self.offsets) - 1):
            offsets = self.offsets[bounds[0] : bounds[1] + 1]
            return Ragged(offsets - offsets[0], items[offsets[0] : offsets[-1]])
        numbers = numbers_of(rows, len(self))
        if isinstance(items, np.ndarray) and items.size and items.dtype.kind in "biufc":
            # To Arrow a row of numbers can be one binary value, which it copies at once.
            width, raw = items.nbytes // len(items), np.ascontiguousarray(items).reshape(-1).view(np.uint8)
            ends, data = buffers_of(_take(_arrow("binary", self.offsets * width, raw), numbers))
            return Ragged(ends // width, owned(data).view(items.dtype).reshape(-1, *items.shape[1:]))
        starts = self.offsets[numbers]
        offsets = offsets_for(self.offsets[numbers + 1] - starts)
        return Ragged(offsets, items[runs(starts, offsets)])

    def copy(self) -> Ragged:
        return Ragged(self.offsets.copy(), self.items.copy())


@dataclass(eq=False, slots=True)
class Sparse:
    """Vectors, of which only some values are stored."""

    sizes: np.ndarray
    indices: Ragged[np.ndarray]
    values: Ragged[np.ndarray]
    ndim: ClassVar[int] = 2

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: Rows) -> Sparse:
        return Sparse(self.sizes[rows], self.indices[rows], self.values[rows])

    def copy(self) -> Sparse:
        return Sparse(self.sizes.copy(), self.indices.copy(), self.values.copy())

    def with_values(self, values: Column) -> Sparse:
        """Others in place of those that are stored."""
        return Sparse(self.sizes, self.indices, Ragged(self.values.offsets, as_array(values)))


@dataclass(eq=False, slots=True)
class Gaps:
    """A column with nulls that only the worker can fill, as they take the shape of the rows that it has seen."""

    places: np.ndarray  # Each row's place in `present`, or -1.
    present: Column | None  # None if not even their type is known.

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: Rows) -> Gaps:
        places = self.places[rows]
        if self.present is None:
            return Gaps(places, None)
        kept = places >= 0
        # With no row of its own it keeps one as an example, so that all workers learn the same from a chunk.
        present = self.present[places[kept]] if kept.any() else self.present[:1]
        return Gaps(np.where(kept, np.cumsum(kept) - 1, -1), present)


Dense: TypeAlias = np.ndarray | Text  # With a leading axis of rows, which all have one shape.
Column: TypeAlias = Dense | Ragged["Column"] | Sparse
Unfilled: TypeAlias = Column | Gaps  # As a feeder sends it.


def owned(array: np.ndarray) -> np.ndarray:
    """An array that the user may change, and that lies in no slot of shared memory."""
    return array if array.flags.writeable else array.copy()
