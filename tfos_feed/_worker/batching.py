"""Blocks of rows to shuffled blocks, and to batches. Whole arrays move; no code here touches a single row."""

import contextlib
import itertools
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tfos_feed._core import steps
from tfos_feed._core.nest import Path
from tfos_feed._core.steps import Plan
from tfos_feed._wire import columns, sizes, spool
from tfos_feed._worker.shaping import Block

Paths = Callable[[], list[Path]]

_FAN_OUT = 64


def _join(blocks: list[Block], paths: list[Path]) -> Block:
    return [columns.concat(parts, path) for path, *parts in zip(paths, *blocks, strict=True)]


def batches(
    blocks: Iterable[Block], paths: Paths, batch_size: int, drop_remainder: bool, plan: Callable[[], Plan]
) -> Iterator[tuple[Block, Plan | None]]:
    """Each batch, and with the last one the plan, which is asked for when the blocks have ended."""
    waiting: deque[Block] = deque()
    start = received = handed = 0

    def take(count: int) -> Block:
        nonlocal start
        parts = []
        while count:
            block = waiting[0]
            end = min(start + count, len(block[0]))
            parts.append([column[start:end] for column in block])
            count, start = count - (end - start), end
            if end == len(block[0]):
                waiting.popleft()
                start = 0
        return parts[0] if len(parts) == 1 else _join(parts, paths())

    for block in blocks:
        waiting.append(block)
        received += len(block[0])
        while received >= steps.rows_needed(handed + 1, batch_size, drop_remainder):
            handed += 1
            yield take(batch_size), None
    final = plan()
    if final.padded:
        waiting.append([column[-1:].copy() for column in waiting[-1]])
    counts = [batch_size] * (final.full - handed) + list(final.last)
    for number, size in enumerate(counts, 1):
        yield take(size), final if number == len(counts) else None


def shuffled(blocks: Iterable[Block], paths: Paths, size: int, rng: np.random.Generator) -> Iterator[Block]:
    """A buffer of `size` rows: each row that comes in takes the place of a random one, which goes out."""
    filling: list[Block] = []
    buffer: Block = []
    room = size
    for block in blocks:
        if room:
            filling.append([column[:room] for column in block])
            block, room = [column[room:] for column in block], room - len(filling[-1][0])
            if not room:
                buffer, filling = [column.copy() for column in _join(filling, paths())], []
        for start in range(0, len(block[0]), size):
            coming = [column[start : start + size] for column in block]
            if any(
                a.dtype != b.dtype or a.shape[1:] != b.shape[1:] for a, b in zip(buffer, coming, strict=True)
            ):
                both = _join([buffer, coming], paths())
                buffer, coming = [c[:size] for c in both], [c[size:] for c in both]
            places = rng.choice(size, len(coming[0]), replace=False)
            going = [column[places] for column in buffer]
            for column, new in zip(buffer, coming, strict=True):
                column[places] = new
            yield going
    if buffer or filling:
        yield _permuted(buffer or _join(filling, paths()), rng)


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
        held = [_join(held, paths())]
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
