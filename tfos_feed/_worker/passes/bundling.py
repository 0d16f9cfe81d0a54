"""A worker's share of a pass as bundles of batches: shaped, shuffled, and cut into equal steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from tfos_feed._columns import arrays
from tfos_feed._columns.layouts import as_array
from tfos_feed._columns.request import Request
from tfos_feed._columns.shaping import Block, Shaper
from tfos_feed._core import permutation, steps
from tfos_feed._core.messages import MicroBatch, Totals
from tfos_feed._core.nest import Nest, Path
from tfos_feed._core.steps import Plan
from tfos_feed._worker.batches import batching, shuffling
from tfos_feed._worker.batches.batching import Bundle
from tfos_feed._worker.passes.position import Position
from tfos_feed._worker.passes.share import Interrupted, Share
from tfos_feed._worker.passes.trail import Trained

_SHUFFLE_MEMORY = 8 << 20  # At least; `queue_bytes` where that is more.
_READ_AHEAD_BYTES = 8 << 20

Wanted = Callable[[], bool]


@dataclass
class Bundler:
    position: Position
    share: Share
    request: Request
    shaper: Shaper
    place: Trained | None = None  # With it, each block's last column is its rows' ids.

    def __post_init__(self) -> None:
        self._link, self._rank = self.position.link, self.position.link.rank or 0
        memory = max(self._link.briefing.queue_bytes, _SHUFFLE_MEMORY)
        self._space = shuffling.Space(memory, self._link.setup.folder, self._link.tick)
        seed = self.request.seed
        self._rng = np.random.default_rng(None if seed is None else [seed, self._rank, self.position.epoch])

    def of_pass(self, wanted: Wanted) -> Iterator[Bundle]:
        share, place = self.share, self.place
        # No further than another worker's queue lets the feeders go, as that one may be waiting for this one.
        read_ahead = min(self._link.briefing.queue_bytes // 2, _READ_AHEAD_BYTES)
        shaped = partial(self.shaper.blocks, read_ahead=read_ahead)
        stripes = self._with_a_spare_row(share.stripes(wanted), lambda: ("", share.totals or ()))
        blocks = _with_ids(stripes, shaped) if place else shaped(stripes)
        if place and place.shuffle and share.totals and min(share.totals) > 0:
            blocks = self._by_place(blocks)
        elif self.request.shuffle:
            blocks = self._shuffled(blocks)
        may_be_empty = bool(place and place.resumes)
        yield from self._cut(blocks, lambda: self.plan(share.totals or (), may_be_empty))

    def of_stream(self, wanted: Wanted, looking: bool) -> Iterator[Bundle]:
        """Each micro-batch ends as a pass does. With `drop_remainder`, its last rows go with the next one's."""
        stripes, carried = self.share.stripes(wanted), list[Block]()
        used = (0,) * self._link.briefing.workers  # Each worker's rows in the batches so far.
        while True:
            part = _MicroBatchStripes(stripes, self.share, used)
            blocks = self.shaper.blocks(self._with_a_spare_row(part, part.name_and_totals))
            blocks = self._shuffled(blocks) if self.request.shuffle else blocks
            carried = yield from self._cut(chain(carried, blocks), partial(self._plan_of, part))
            steps_taken = self._plan_of(part).steps
            if part.end is None or (looking and steps_taken):
                return
            if not looking:
                self.position.micro_batch_read(part.end.name, had_batches=steps_taken > 0)
            full = steps_taken * self.request.batch_size
            used = tuple(rows + full for rows in used) if self.request.drop_remainder else part.end.totals

    def plan(self, totals: Totals, may_be_empty: bool) -> Plan:
        request = self.request
        return steps.plan(totals, self._rank, request.batch_size, request.drop_remainder, may_be_empty)

    def _plan_of(self, part: _MicroBatchStripes) -> Plan:
        name, totals = part.name_and_totals()
        return replace(self.plan(totals, may_be_empty=True), dropped=0, micro_batch=name)

    def _cut(self, blocks: Iterable[Block], plan: Callable[[], Plan]) -> Generator[Bundle, None, list[Block]]:
        request = self.request
        return batching.bundles(
            blocks, self._paths, request.batch_size, request.drop_remainder, plan, self.shaper.batch_bytes
        )

    def _paths(self) -> list[Path]:
        return [*self.shaper.paths, ()] if self.place else self.shaper.paths

    def _with_a_spare_row(
        self, stripes: Iterable[Nest], end: Callable[[], tuple[str, Totals]]
    ) -> Iterator[Nest]:
        """With fewer rows than workers, one that has none borrows another's, to even out the steps."""
        last = None
        for last in stripes:
            yield last
        name, totals = end()
        if self.request.drop_remainder or min(totals) or not max(totals):
            return
        offered = self.share.once(name, lambda: self._link.gather("spare row", last))
        if last is None:
            if not (rows := [each for each in offered if each is not None]):
                raise Interrupted  # The workers that had them have returned.
            yield rows[0]

    def _by_place(self, blocks: Iterator[Block]) -> Iterator[Block]:
        place, totals = self.place, self.share.totals
        assert place and place.shuffle and totals
        shuffle, places = place.shuffle, range(place.skip, place.skip + sum(totals))
        if shuffle.lanes and not place.resumes:
            blocks = (
                [*block[:-1], permutation.in_later_epoch(shuffle, places.stop, as_array(block[-1]))]
                for block in blocks
            )
        return shuffling.by_last_column(blocks, self._paths, totals[self._rank], places, self._space)

    def _shuffled(self, blocks: Iterator[Block]) -> Iterator[Block]:
        share, blocks = self.share, (list(map(arrays.own, block)) for block in blocks)
        if share.kept_as and share.totals:
            return shuffling.fully_shuffled(
                blocks, self._paths, share.totals[self._rank], self._space, self._rng
            )
        return shuffling.shuffled(blocks, self._paths, self.request.shuffle, self._rng)


class _MicroBatchStripes:
    """A stream's stripes, up to the end of a micro-batch."""

    def __init__(self, stripes: Iterator[Nest], share: Share, used: Totals) -> None:
        self._stripes, self._share, self._used = stripes, share, used
        self.end: MicroBatch | None = None  # It stays None where the stream ends.

    def __iter__(self) -> Iterator[Any]:
        for stripe in self._stripes:
            if isinstance(stripe, MicroBatch):
                self.end = stripe
                return
            yield stripe

    def name_and_totals(self) -> tuple[str, Totals]:
        """Once it has been read."""
        name, totals = (self.end.name, self.end.totals) if self.end else ("", self._share.totals or ())
        return name, tuple(total - used for total, used in zip(totals, self._used, strict=True))


def _with_ids(
    stripes: Iterable[Nest], shaped: Callable[[Iterable[Nest]], Iterator[Block]]
) -> Iterator[Block]:
    """Numbered stripes, as blocks whose last column is the ids."""
    waiting: deque[np.ndarray] = deque()

    def rows() -> Iterator[Any]:
        for stripe in stripes:
            waiting.append(stripe["ids"])
            yield stripe["rows"]

    for block in shaped(rows()):
        ids, count = waiting.popleft(), len(block[0])
        if count < len(ids):
            waiting.appendleft(ids[count:])
        yield [*block, ids[:count]]
