"""Blocks of rows to shuffled blocks. Whole arrays move; no code here touches a single row."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from tfos_feed._columns import arrays, sizes
from tfos_feed._columns.layouts import Column
from tfos_feed._core.nest import Path
from tfos_feed._wire import spool
from tfos_feed._worker.batches.batching import Paths, join
from tfos_feed._worker.batches.shaping import Block

_FAN_OUT = 64
_MOST_PARTS = 8


class _Slots:
    """One column of the buffer. Rows that differ in size cannot be overwritten, so new ones are put beside them."""

    def __init__(self, column: Column, path: Path) -> None:
        self._path = path
        self._hold(column.copy())

    def _hold(self, column: Column) -> None:
        self._parts, self._starts, self._where = [column], [0, len(column)], np.arange(len(column))

    def __getitem__(self, places: np.ndarray) -> Column:
        where = self._where[places]
        if len(self._parts) == 1:
            return self._parts[0][where]
        owners = np.searchsorted(self._starts, where, "right") - 1
        taken = [part[where[owners == n] - self._starts[n]] for n, part in enumerate(self._parts)]
        back = np.empty_like(places)
        back[np.argsort(owners, kind="stable")] = np.arange(len(places))
        return arrays.concat(taken, self._path)[back]

    def __setitem__(self, places: np.ndarray, rows: Column) -> None:
        first, size = self._parts[0], len(self._where)
        if (
            len(self._parts) == 1
            and type(first) is np.ndarray
            and arrays.kind_of(first) == arrays.kind_of(rows)
        ):
            first[places] = rows
            return
        self._where[places] = self._starts[-1] + np.arange(len(rows))
        self._parts.append(rows)
        self._starts.append(self._starts[-1] + len(rows))
        if len(self._parts) > _MOST_PARTS or self._starts[-1] > size * 3 // 2:
            self._hold(self[np.arange(size)])


def shuffled(blocks: Iterable[Block], paths: Paths, size: int, rng: np.random.Generator) -> Iterator[Block]:
    """A buffer of `size` rows: each row that comes in takes the place of a random one, which goes out."""
    filling: list[Block] = []
    buffer: list[_Slots] = []
    room = size
    for block in blocks:
        if room:
            filling.append([column[:room] for column in block])
            block, room = [column[room:] for column in block], room - len(filling[-1][0])
            if not room:
                buffer, filling = list(map(_Slots, join(filling, paths()), paths())), []
        for start in range(0, len(block[0]), size):
            coming = [column[start : start + size] for column in block]
            places = rng.choice(size, len(coming[0]), replace=False)
            going = [slots[places] for slots in buffer]
            for slots, new in zip(buffer, coming, strict=True):
                slots[places] = new
            yield going
    if buffer:
        order = rng.permutation(size)
        yield [slots[order] for slots in buffer]
    elif filling:
        yield _permuted(join(filling, paths()), rng)


def _permuted(block: Block, rng: np.random.Generator) -> Block:
    order = rng.permutation(len(block[0]))
    return [column[order] for column in block]


def fully_shuffled(
    blocks: Iterable[Block], paths: Paths, rows: int, memory: int, folder: str, rng: np.random.Generator
) -> Iterator[Block]:
    """A uniform shuffle in bounded memory: rows go to random files, and each file is shuffled in turn."""
    blocks, room = iter(blocks), memory // 2  # Rows are held twice while they are permuted.
    held: list[Block] = []
    nbytes = seen = 0
    for block in blocks:
        held.append(block)
        nbytes, seen = nbytes + sum(map(sizes.of_column, block)), seen + len(block[0])
        if nbytes > room and rows > 1:
            break
    else:
        held = [join(held, paths())]
        yield _permuted(held.pop(), rng)
        return
    counts = np.zeros(min(2 * nbytes * rows // seen // room + 1, _FAN_OUT), np.int64)
    first = (held.pop() for _ in range(len(held)))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        files = [os.path.join(scratch, str(number)) for number in range(len(counts))]
        for block in itertools.chain(first, blocks):
            targets = rng.integers(len(files), size=len(block[0]))
            for target in np.unique(targets):
                chosen = np.flatnonzero(targets == target)
                spool.append(files[target], [column[chosen] for column in block])
                counts[target] += len(chosen)
        for file, count in zip(files, counts.tolist(), strict=True):
            if count:
                yield from fully_shuffled(spool.read(file), paths, count, memory, folder, rng)
                with contextlib.suppress(OSError):
                    os.remove(file)
