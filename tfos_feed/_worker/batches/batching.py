"""Blocks of rows to batches. Whole arrays move; no code here touches a single row."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from tfos_feed._columns import arrays
from tfos_feed._columns.shaping import Block
from tfos_feed._core import steps
from tfos_feed._core.nest import Path
from tfos_feed._core.steps import Plan

Paths = Callable[[], list[Path]]

_BUNDLE_BYTES = 1 << 20
_BUNDLE_PIECES = 512  # Columns times batches. More tensors at once would set the cycle collector off.


class Batch(NamedTuple):
    """One of a *bundle*: batches of equal size that lie in one block, and cost less to make ready together."""

    bundle: Block
    among: int = 1
    number: int = 0
    is_padding: bool = False  # It repeats a row, so that all workers have as many steps.

    def block(self) -> Block:
        size = len(self.bundle[0]) // self.among
        return [column[self.number * size : (self.number + 1) * size] for column in self.bundle]


class Bundle(NamedTuple):
    block: Block
    among: int  # Its number of batches.
    plan: Plan | None = None  # It comes with the last batch, which is a bundle of its own.


def made_by(make: Callable[[Block, int], Iterator[Any]], batches: Iterable[Batch]) -> Iterator[Any]:
    """`make` gets each bundle, and its number of batches."""
    for bundle, among, number, _ in batches:
        if not number:
            made = make(bundle, among)
        yield next(made)


def join(blocks: list[Block], paths: list[Path]) -> Block:
    return [arrays.concat(parts, path) for path, *parts in zip(paths, *blocks, strict=True)]


def as_they_come(blocks: Iterable[Block], paths: Paths, batch_size: int) -> Iterator[Block]:
    """Full batches, and then the rest."""
    rest: list[Block] = []
    for block in blocks:
        block = join([*rest, block], paths())
        full = len(block[0]) - len(block[0]) % batch_size
        yield from (
            [column[start : start + batch_size] for column in block] for start in range(0, full, batch_size)
        )
        rest = [[column[full:] for column in block]] if full < len(block[0]) else []
    yield from rest


def bundles(
    blocks: Iterable[Block],
    paths: Paths,
    batch_size: int,
    drop_remainder: bool,
    plan: Callable[[], Plan],
    batch_bytes: Callable[[Block], int],
) -> Generator[Bundle, None, list[Block]]:
    """The plan is asked for at the end. Returns the rows that it has dropped."""
    waiting: deque[Block] = deque()
    start = received = handed = 0

    def take(count: int) -> Block:
        nonlocal start
        parts = []
        while count:
            block = waiting[0]
            end = min(start + count, len(block[0]))
            parts.append(list(map(itemgetter(slice(start, end)), block)))
            count, start = count - (end - start), end
            if end == len(block[0]):
                waiting.popleft()
                start = 0
        return parts[0] if len(parts) == 1 else join(parts, paths())

    for block in blocks:
        waiting.append(block)
        received += len(block[0])
        most = 0
        while ready := steps.ready(received, batch_size, drop_remainder) - handed:
            count = max(min(ready, (len(waiting[0][0]) - start) // batch_size), 1)
            if count > 1:
                most = most or min(
                    _BUNDLE_BYTES // (batch_bytes(waiting[0]) + 1) + 1, _BUNDLE_PIECES // len(block) + 1
                )
                count = min(count, most)
            handed += count
            yield Bundle(take(count * batch_size), count)
        if len(waiting) == 1:
            waiting[0], start = [column[start:] for column in waiting[0]], 0
        if waiting:
            waiting[-1] = list(map(arrays.own, waiting[-1]))
    final = plan()
    if final.padded:
        waiting.append([column[-1:].copy() for column in waiting[-1]])
    counts = [batch_size] * (final.full - handed) + list(final.last)
    for number, size in enumerate(counts, 1):
        yield Bundle(take(size), 1, final if number == len(counts) else None)
    left = sum(len(block[0]) for block in waiting) - start
    return [take(left)] if left and drop_remainder else []
