"""Blocks of rows to shuffled blocks. Whole arrays move; no code here touches a single row."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from tfos_feed._columns import sizes
from tfos_feed._wire import spool
from tfos_feed._worker.batches.batching import Paths, join
from tfos_feed._worker.batches.shaping import Block

_FAN_OUT = 64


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
                buffer, filling = [column.copy() for column in join(filling, paths())], []
        for start in range(0, len(block[0]), size):
            coming = [column[start : start + size] for column in block]
            if any(
                a.dtype != b.dtype or a.shape[1:] != b.shape[1:] for a, b in zip(buffer, coming, strict=True)
            ):
                both = join([buffer, coming], paths())
                buffer, coming = [c[:size] for c in both], [c[size:] for c in both]
            places = rng.choice(size, len(coming[0]), replace=False)
            going = [column[places] for column in buffer]
            for column, new in zip(buffer, coming, strict=True):
                column[places] = new
            yield going
    if buffer or filling:
        yield _permuted(buffer or join(filling, paths()), rng)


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
