"""Blocks of rows to batches. Whole arrays move; no code here touches a single row."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

from tfos_feed._columns import arrays
from tfos_feed._columns.shaping import Block
from tfos_feed._core import steps
from tfos_feed._core.nest import Path
from tfos_feed._core.steps import Plan

Paths = Callable[[], list[Path]]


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
            parts.append(list(map(itemgetter(slice(start, end)), block)))
            count, start = count - (end - start), end
            if end == len(block[0]):
                waiting.popleft()
                start = 0
        return parts[0] if len(parts) == 1 else join(parts, paths())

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
