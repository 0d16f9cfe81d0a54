"""Cuts a partition into chunks, by bytes.

Every chunk but the last has a multiple of W rows. The cuts depend on the content alone, never on
timing, so that a node can tell whether a retry has the same rows.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from tfos_feed._columns import arrays, from_rows, packing
from tfos_feed._columns.layouts import Column, Rows
from tfos_feed._columns.packer import Packer
from tfos_feed._columns.sizes import Scale
from tfos_feed._core import nest
from tfos_feed._core.messages import ColumnSpec, Name
from tfos_feed._core.options import MAX_ROW_BYTES
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.shared_memory import Room
from tfos_feed.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa

_FIRST_BYTES = 64 << 10  # Small at first, so that the first batch comes soon.
_GROWTH = 4
_CONVERTED_BYTES = 16 << 20  # A chunk of an RDD is one new block, and a larger one costs page faults.
_WEIGH_EVERY = 256  # Rows.
_ROW_BYTES = 8  # Beyond its values, as a scale counts.
_PIECE_ROWS = 512  # For each worker.
_PIECE_BYTES = 64 << 10  # For each column. Smaller batches are quicker to join than to deal one by one.


@dataclass(frozen=True)
class Chunk:
    rows: int
    content: list[Any]  # Rows; or with `sizes`, pieces: nests of columns, all of one kind.
    last: bool
    sizes: Sequence[int] = ()  # Each piece's rows.

    def stripe(self, even: slice, extra: int | None, room: Room) -> tuple[int, Payload | None]:
        rows = len(range(self.rows)[even]) + (extra is not None)
        if not rows:
            return 0, None
        if not self.sizes:
            return rows, pack(self.content[even] + ([] if extra is None else [self.content[extra]]))
        pieces: list[tuple[Any, Rows]] = []
        for piece, start, size in zip(
            self.content, accumulate(self.sizes, initial=0), self.sizes, strict=False
        ):
            step = even.step or 1
            pieces.append((piece, slice((even.start - start) % step, max(even.stop - start, 0), step)))
            if extra is not None and start <= extra < start + size:
                pieces.append((piece, slice(extra - start, extra - start + 1)))
        return rows, _packed_rows(pieces, room)

    def chosen(self, mask: np.ndarray, room: Room) -> tuple[int, Payload | None]:
        """A stripe of any rows."""
        if not mask.any():
            return 0, None
        rows = map(np.flatnonzero, np.split(mask, np.cumsum(self.sizes[:-1], dtype=int)))
        return int(mask.sum()), _packed_rows(list(zip(self.content, rows, strict=True)), room)

    def with_ids(self, ids: np.ndarray) -> Chunk:
        own = np.split(ids, np.cumsum(self.sizes[:-1], dtype=int))
        return replace(
            self, content=[{"ids": i, "rows": piece} for i, piece in zip(own, self.content, strict=False)]
        )


def _columns_of(piece: Any) -> list[Column]:
    return [column for _, column in nest.leaves(piece)]


def _kinds(piece: Any) -> list[Any]:
    return [(path, arrays.kind_of(column)) for path, column in nest.leaves(piece)]


def _packed_rows(pieces: Sequence[tuple[Any, Rows]], room: Room) -> Payload:
    columns = zip(
        *([(column, place) for column in _columns_of(piece)] for piece, place in pieces), strict=True
    )
    packed = nest.transform(lambda *_: packing.rows_of(next(columns), room), pieces[0][0])
    return Payload.of(packing.Deferred(packing.unpacked, (packed,)))


def pack(rows: list[Any]) -> Payload:
    try:
        return Payload.of(rows)
    except (pickle.PicklingError, TypeError) as error:
        raise DataError(f"A row cannot be pickled: {error}") from None


def check_size(nbytes: int) -> None:
    if nbytes > MAX_ROW_BYTES:
        raise DataError(
            f"A row has {nbytes >> 20:,} MiB, and the most for one row is {MAX_ROW_BYTES >> 20} MiB. "
            "Split it in Spark, or feed its path and read it with ctx.input_path."
        )


def targets(most: int) -> Iterator[int]:
    target = _FIRST_BYTES
    while True:
        yield min(target, most)
        target = min(target * _GROWTH, most)


class _Rows:
    def __init__(self, rows: Iterable[Any]) -> None:
        self.rest = iter(rows)
        self.put_back: list[Any] = []  # At most one for each worker.

    def take(self, count: int) -> list[Any]:
        taken, self.put_back = self.put_back, []
        taken += islice(self.rest, count - len(taken))
        return taken


def _pieces_of(
    rows: _Rows, multiple: int, wanted: Iterator[int], most_rows: float
) -> Iterator[tuple[list[Any], bool, bool]]:
    """Lists that add up to about each target's bytes, each with whether it ends a chunk, and the rows.

    The first chunk is one piece, since a worker takes the columns' types from it.
    """
    step, scale = 1, Scale()
    for number, target in enumerate(wanted):
        piece: list[Any] = []
        nbytes = 0
        while nbytes < target:
            if number and len(piece) >= most_rows:
                yield piece, False, False
                piece = []
            part = rows.take(step * multiple)
            piece += part
            weight, is_last = scale.weigh(part), len(part) < step * multiple
            if weight > MAX_ROW_BYTES:
                check_size(max(Scale().weigh([row]) for row in part))
            del part  # Whoever gets the piece can then free its rows.
            if is_last:
                yield piece, True, True
                return
            nbytes += weight
            step = max(1, min(step * 2, _WEIGH_EVERY // multiple, step * target // 4 // weight))
        yield piece, True, False


def lists_of(rows: Iterable[Any], multiple: int, wanted: Iterator[int]) -> Iterator[tuple[list[Any], bool]]:
    """Lists of about each target's bytes, each with whether it is the last."""
    return ((piece, last) for piece, _, last in _pieces_of(_Rows(rows), multiple, wanted, math.inf))


def of_rows(rows: Iterable[Any], form: ColumnSpec, workers: int, chunk_bytes: int) -> Iterator[Chunk]:
    chunk_bytes = min(chunk_bytes, max(_CONVERTED_BYTES, workers << 20))
    if form.as_rows:
        return (Chunk(len(part), part, last) for part, last in lists_of(rows, workers, targets(chunk_bytes)))
    return _converted(_Rows(rows), form, workers, targets(chunk_bytes))


def _converted(rows: _Rows, form: ColumnSpec, workers: int, wanted: Iterator[int]) -> Iterator[Chunk]:
    """Small rows are converted a piece at a time, while they are in the processor's cache.

    A piece whose columns are of another kind starts a chunk of its own, for the worker to reconcile.
    """
    held: list[Any] = []
    sizes: list[int] = []
    kinds: list[Any] = []
    packer = None
    for piece, ends_chunk, last in _pieces_of(rows, workers, wanted, _PIECE_ROWS * workers):
        if piece:
            held.append(from_rows.convert(piece, form))
            sizes.append(len(piece))
            packer = Packer.like(piece[-1], held[-1]) if ends_chunk and not last else None
            piece.clear()
            before, kinds = kinds, _kinds(held[-1])
            if len(held) > 1 and kinds != before:
                yield Chunk(sum(sizes[:-1]), held[:-1], False, sizes[:-1])
                held, sizes = held[-1:], sizes[-1:]
        if ends_chunk:
            yield Chunk(sum(sizes), held, last, sizes)
            held, sizes = [], []
            if packer:
                yield from _packed(rows, packer, workers, wanted)


def _packed(rows: _Rows, packer: Packer, workers: int, wanted: Iterator[int]) -> Iterator[Chunk]:
    """For as long as the rows are alike."""
    for target in wanted:
        count = max(target // (packer.row_bytes + _ROW_BYTES) // workers, 1) * workers
        packed, content, rows.put_back = packer.pack(rows.rest, count, workers)
        if packed:
            yield Chunk(packed, [content], False, [packed])
        del content  # Before the next one is made.
        if packed < count:
            return


def of_arrow(
    batches: Iterable[pa.RecordBatch], names: Sequence[Name], form: ColumnSpec, workers: int, chunk_bytes: int
) -> Iterator[Chunk]:
    import pyarrow as pa

    from tfos_feed._columns import from_arrow

    def converted(columns: Iterable[Any]) -> Any:
        return {
            name: from_arrow.convert(array, (name,), form.rules)
            for name, array in zip(names, columns, strict=True)
        }

    def cut(table: pa.Table, nbytes: int, last: bool) -> Chunk:
        parts = table.to_batches()
        if len(parts) == 1 or nbytes >= _PIECE_BYTES * len(parts) * len(names):
            pieces = [converted(part.columns) for part in parts]
            if all(a == b for a, b in pairwise(map(_kinds, pieces))):
                return Chunk(len(table), pieces, last, list(map(len, parts)))
        # Arrow's own allocator has fresh pages zeroed for each task.
        whole = converted(
            pa.concat_arrays(column.chunks, pa.system_memory_pool()) for column in table.columns
        )
        return Chunk(len(table), [whole], last, [len(table)])

    target, nbytes = min(_FIRST_BYTES, chunk_bytes), 0
    held: list[Any] = []
    for batch in filter(len, batches):
        held.append(batch)
        nbytes += (own := from_arrow.total_bytes(batch))
        if own > MAX_ROW_BYTES:
            check_size(int(from_arrow.whole_row_bytes(batch).max()))
        del batch
        # A chunk is cut a little early, or late, to end where a batch does.
        while nbytes >= max(target * 3 // 4, target - own) and sum(map(len, held)) >= workers:
            table = pa.Table.from_batches(held)
            rows = len(table) - len(table) % workers
            if nbytes >= target * 3 // 2:
                sizes = np.concatenate(list(map(from_arrow.whole_row_bytes, held)))
                enough = int(np.searchsorted(np.cumsum(sizes), target)) + 1
                rows = min(rows, enough + -enough % workers)
            yield cut(table.slice(0, rows), min(nbytes, target), last=False)
            held = list(filter(len, table.slice(rows).to_batches()))
            del table
            nbytes = sum(map(from_arrow.total_bytes, held))
            target = min(max(target * _GROWTH, nbytes), chunk_bytes)  # What has come need not wait.
    yield cut(pa.Table.from_batches(held), nbytes, last=True) if held else Chunk(0, [], last=True)
