"""Cuts a partition into chunks, by bytes.

Every chunk but the last has a multiple of W rows. The cuts depend on the content alone, never on
timing, so that a node can tell whether a retry has the same rows.
"""

import math
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from tfos_feed._columns import arrays, from_rows, packing
from tfos_feed._columns.layouts import Rows
from tfos_feed._columns.sizes import Scale
from tfos_feed._core import nest
from tfos_feed._core.messages import Form, Name
from tfos_feed._core.options import MAX_ROW_BYTES
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.shared_memory import Room
from tfos_feed.errors import DataError

_FIRST_BYTES = 64 << 10  # Small at first, so that the first batch comes soon.
_WEIGH_EVERY = 256  # Rows.
_PIECE_ROWS = 512  # For each worker.


@dataclass(frozen=True)
class Chunk:
    rows: int
    content: list[Any]  # Rows; or with `sizes`, pieces: nests of columns, all of one kind.
    last: bool
    sizes: Sequence[int] = ()  # Each piece's rows: but for the last, a multiple of W.

    def stripe(self, even: slice, extra: int | None, room: Room) -> tuple[int, Payload | None]:
        rows = len(range(self.rows)[even]) + (extra is not None)
        if not rows:
            return 0, None
        if not self.sizes:
            return rows, pack(self.content[even] + ([] if extra is None else [self.content[extra]]))
        before = self.rows - self.sizes[-1]
        places = [slice(even.start, None, even.step)] * (len(self.sizes) - 1)
        places.append(slice(even.start, even.stop - before, even.step))
        if extra is None:
            return rows, self._payload(self.content, places, room)
        places.append(slice(extra - before, extra - before + 1))
        return rows, self._payload([*self.content, self.content[-1]], places, room)

    def chosen(self, mask: np.ndarray, room: Room) -> tuple[int, Payload | None]:
        places = [np.flatnonzero(part) for part in np.split(mask, np.cumsum(self.sizes[:-1], dtype=int))]
        rows = sum(map(len, places))
        return rows, self._payload(self.content, places, room) if rows else None

    def with_ids(self, ids: np.ndarray) -> "Chunk":
        own = np.split(ids, np.cumsum(self.sizes[:-1], dtype=int))
        return replace(
            self, content=[{"ids": i, "rows": piece} for i, piece in zip(own, self.content, strict=False)]
        )

    def _payload(self, content: list[Any], places: Sequence[Rows], room: Room) -> Payload:
        pieces = [[column for _, column in nest.leaves(piece)] for piece in content]
        made = (packing.rows_of(list(zip(c, places, strict=True)), room) for c in zip(*pieces, strict=True))
        return Payload.of(nest.transform(lambda *_: next(made), self.content[0]))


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
        target = min(target * 4, most)


def _pieces_of(
    rows: Iterable[Any], multiple: int, wanted: Iterator[int], most_rows: float
) -> Iterator[tuple[list[Any], bool, bool]]:
    """Lists that add up to about each target's bytes, each with whether it ends a chunk, and the rows.

    The first chunk is one piece, since a worker takes the columns' types from it.
    """
    rows, step, scale = iter(rows), 1, Scale()
    for number, target in enumerate(wanted):
        piece: list[Any] = []
        nbytes = 0
        while nbytes < target:
            if number and len(piece) >= most_rows:
                yield piece, False, False
                piece = []
            part = list(islice(rows, step * multiple))
            piece += part
            weight = scale.weigh(part)
            if weight > MAX_ROW_BYTES:
                check_size(max(Scale().weigh([row]) for row in part))
            if len(part) < step * multiple:
                yield piece, True, True
                return
            nbytes += weight
            step = max(1, min(step * 2, _WEIGH_EVERY // multiple, step * target // 4 // weight))
        yield piece, True, False


def lists_of(rows: Iterable[Any], multiple: int, wanted: Iterator[int]) -> Iterator[tuple[list[Any], bool]]:
    """Lists of about each target's bytes, each with whether it is the last."""
    return ((piece, last) for piece, _, last in _pieces_of(rows, multiple, wanted, math.inf))


def of_rows(rows: Iterable[Any], form: Form, workers: int, chunk_bytes: int) -> Iterator[Chunk]:
    if form.as_rows:
        return (Chunk(len(part), part, last) for part, last in lists_of(rows, workers, targets(chunk_bytes)))
    return _converted(_pieces_of(rows, workers, targets(chunk_bytes), _PIECE_ROWS * workers), form)


def _converted(pieces: Iterable[tuple[list[Any], bool, bool]], form: Form) -> Iterator[Chunk]:
    """Small rows are converted a piece at a time, while they are in the processor's cache.

    A piece whose columns are of another kind starts a chunk of its own, for the worker to reconcile.
    """
    held: list[Any] = []
    sizes: list[int] = []
    kinds = None
    for piece, ends_chunk, last in pieces:
        if piece:
            content = from_rows.convert(piece, form)
            before, kinds = kinds, [(path, arrays.kind_of(column)) for path, column in nest.leaves(content)]
            if held and kinds != before:
                yield Chunk(sum(sizes), held, False, sizes)
                held, sizes = [], []
            held.append(content)
            sizes.append(len(piece))
            piece.clear()  # Freeing them is cheaper now, too.
        if ends_chunk:
            yield Chunk(sum(sizes), held, last, sizes)
            held, sizes = [], []


def of_arrow(
    batches: Iterable[Any], names: Sequence[Name], form: Form, workers: int, chunk_bytes: int
) -> Iterator[Chunk]:
    import pyarrow as pa

    from tfos_feed._columns import from_arrow

    def cut(table: Any, last: bool) -> Chunk:
        joined = [c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns]
        content = {
            name: from_arrow.convert(array, (name,), form.rules)
            for name, array in zip(names, joined, strict=True)
        }
        return Chunk(len(table), [content], last, [len(table)])

    sizes_wanted = targets(chunk_bytes)
    target, nbytes = next(sizes_wanted), 0
    held: list[Any] = []
    weights: list[np.ndarray] = []
    for batch in filter(len, batches):
        held.append(batch)
        weights.append(np.broadcast_to(sum(map(from_arrow.row_bytes, batch.columns)), len(batch)))
        check_size(int(weights[-1].max()))
        nbytes += int(weights[-1].sum())
        # A chunk is cut a little early, or late, to end where a batch does: joining two is a copy.
        while nbytes >= target * 3 // 4 and sum(map(len, held)) >= workers:
            table, sizes = pa.Table.from_batches(held), np.concatenate(weights)
            rows = len(table) - len(table) % workers
            if nbytes >= target * 3 // 2:
                enough = int(np.searchsorted(np.cumsum(sizes), target)) + 1
                rows = min(rows, enough + -enough % workers)
            yield cut(table.slice(0, rows), last=False)
            held, weights = list(filter(len, table.slice(rows).to_batches())), [sizes[rows:]]
            target, nbytes = next(sizes_wanted), int(sizes[rows:].sum())
    yield cut(pa.Table.from_batches(held), last=True) if held else Chunk(0, [], last=True)
