"""Blocks of rows to shuffled blocks. Whole arrays move; no code here touches a single row."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tfos_feed._columns import arrays, sizes
from tfos_feed._columns.layouts import Column, as_array
from tfos_feed._columns.shaping import Block
from tfos_feed._core.nest import Path
from tfos_feed._wire import spool
from tfos_feed._worker.batches.batching import Paths, join

_FAN_OUT = 64
_MOST_PARTS = 8
_KEYS = 1 << 62


@dataclass(frozen=True)
class Space:
    """Where rows are sorted."""

    memory: int
    folder: str
    tick: Callable[[], object] = lambda: None  # Tells of progress.

    @property
    def load(self) -> int:
        """The bytes that are sorted at once. Rows are held twice while they are moved."""
        return self.memory // 2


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
    blocks: Iterable[Block], paths: Paths, rows: int, space: Space, rng: np.random.Generator
) -> Iterator[Block]:
    """A uniform shuffle of so many rows."""
    keyed = ([*block, rng.integers(_KEYS, size=len(block[0]))] for block in blocks)
    return (block[:-1] for block in by_last_column(keyed, lambda: [*paths(), ()], rows, range(_KEYS), space))


def by_last_column(
    blocks: Iterable[Block], paths: Paths, rows: int, keys: range, space: Space
) -> Iterator[Block]:
    """Sorts in bounded memory: keys are evenly spread, so each part of their range is a file, sorted in its turn."""
    loads = _loads(blocks, paths, space.load)
    load, nbytes = next(loads, ([], 0))
    if not load:
        return
    if len(load[0]) >= rows or len(keys) == 1:
        for each, _ in itertools.chain([(load, 0)], loads):
            order = np.argsort(as_array(each[-1]))
            yield [column[order] for column in each]
        return
    parts = min(max(3 * nbytes * rows // len(load[0]) // space.load // 2 + 1, 2), _FAN_OUT)
    width, counts = -(-len(keys) // parts), np.zeros(parts, np.int64)
    with tempfile.TemporaryDirectory(dir=space.folder) as scratch:
        files = [os.path.join(scratch, str(number)) for number in range(parts)]
        while load:
            targets = ((as_array(load[-1]) - keys.start) // width).astype(np.uint8)
            counts += (found := np.bincount(targets, minlength=parts))
            for file, chosen in zip(
                files, np.split(np.argsort(targets, kind="stable"), np.cumsum(found)), strict=False
            ):
                if len(chosen):
                    spool.append(file, [column[chosen] for column in load])
            space.tick()
            load = []
            load, _ = next(loads, ([], 0))
        for number, (file, count) in enumerate(zip(files, counts.tolist(), strict=True)):
            if count:
                yield from by_last_column(
                    spool.read(file), paths, count, keys[number * width :][:width], space
                )
                with contextlib.suppress(OSError):
                    os.remove(file)


def _loads(blocks: Iterable[Block], paths: Paths, room: int) -> Iterator[tuple[Block, int]]:
    """Blocks of up to about so many bytes, each with its size."""
    held: list[Block] = []
    nbytes = 0
    for block in blocks:
        size = sum(map(sizes.of_column, block))
        if held and nbytes + size > room:
            yield _taken(held, paths), nbytes
            nbytes = 0
        held.append(block)
        nbytes += size
    if held:
        yield _taken(held, paths), nbytes


def _taken(held: list[Block], paths: Paths) -> Block:
    joined = join(held, paths())
    held.clear()
    return joined
