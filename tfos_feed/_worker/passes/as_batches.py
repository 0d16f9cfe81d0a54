"""One pass as batches: where stripes become steps, and steps are counted."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tfos_feed._core import steps
from tfos_feed._core.epochs import HEAD, Extent, extent
from tfos_feed._core.messages import Tally
from tfos_feed._core.steps import LOOK, Plan
from tfos_feed._worker.batches import batching, shuffling
from tfos_feed._worker.batches.options import Request
from tfos_feed._worker.batches.shaping import Block, Shaper, in_slices
from tfos_feed._worker.passes.position import Position
from tfos_feed._worker.passes.share import Interrupted, Share
from tfos_feed.errors import ClusterError

_SHUFFLE_MEMORY = 8 << 20  # At least; `queue_bytes` where that is more.


class SupersededError(ClusterError):
    """A reader was read again after another was opened."""


def training(
    position: Position, request: Request, shaper: Shaper, looking: bool = False, purpose: str = "train"
) -> Iterator[Block]:
    """A reader that is only `looking` is no epoch, and within the head it can always be rewound."""
    link, me = position.link, object()
    share = position.open(request.form(purpose), request.batch_size, request.rows_for(LOOK), me)
    knows_the_end = position.finished_passes > 0 or position.counted
    count = rows = 0
    try:
        for block, plan in _batches(position, share, request, shaper, lambda: position.reader is me):
            count, rows = count + 1, rows + len(block[0])
            if not looking and purpose == "train" and not link.stop.allows((share.id, count)):
                return position.terminate()
            with position.lock:
                if position.reader is not me:
                    raise Interrupted
                link.tick()
                if count <= HEAD:  # The user may change a batch in place, and we may need its rows again.
                    block = [column.copy() for column in block]
                tally = _tally(request, count, rows, share.waited, plan)
                tally.peek, tally.settled = looking, tally.finished and knows_the_end
                share.rewindable &= extent(tally) is Extent.LOOK
                if not (looking and share.rewindable):
                    position.note(tally)
                if plan and not share.rewindable:
                    position.leave()
            yield block
        with position.lock:
            if position.reader is me and not looking:
                position.leave(for_good=True)
    except Interrupted:
        if not link.terminated:
            raise SupersededError(
                "This pass was left when another was opened. A worker reads one pass at a time: to read two "
                "columns side by side, ask for both with columns=."
            ) from None
    finally:
        position.put_down(me)


def validation(position: Position, request: Request, shaper: Shaper) -> Iterator[Block]:
    share = validation_share(position, request)
    try:
        for block, _ in _batches(position, share, request, shaper, lambda: True):
            position.link.tick()
            yield block
    except Interrupted:
        raise SupersededError(
            "These validation rows are gone, as the workers have entered a later train call."
        ) from None


def validation_share(position: Position, request: Request) -> Share:
    link, form = position.link, request.form("validation")
    assert position.round
    with link.starving():
        pass_id, totals = link.passes.validation(position.round.number, form)
    return Share(link, form, pass_id, totals, pass_id)


def _tally(request: Request, count: int, rows: int, waited: float, plan: Plan | None) -> Tally:
    if plan is None:
        return Tally(request.batch_size, count, rows, waited=waited)
    return Tally(
        request.batch_size, count, rows - plan.padded, plan.dropped, plan.padded, waited, finished=True
    )


def _batches(
    position: Position, share: Share, request: Request, shaper: Shaper, wanted: Callable[[], bool]
) -> Iterator[tuple[Block, Plan | None]]:
    link, rank = position.link, position.link.rank or 0
    stripes = (part for whole in share.stripes(wanted) for part in in_slices(whole, request.batch_size))
    blocks: Any = map(shaper.shape, stripes)

    def paths() -> Any:
        return shaper.paths

    def plan() -> Plan:
        assert share.totals
        return steps.plan(share.totals, rank, request.batch_size, request.drop_remainder)

    if request.shuffle:
        rng = np.random.default_rng(None if request.seed is None else [request.seed, rank, position.epoch])
        if share.kept_as and share.totals:
            memory = max(link.briefing.queue_bytes, _SHUFFLE_MEMORY)
            blocks = shuffling.fully_shuffled(
                blocks, paths, share.totals[rank], memory, link.setup.folder, rng
            )
        else:
            blocks = shuffling.shuffled(blocks, paths, request.shuffle, rng)
    return batching.batches(blocks, paths, request.batch_size, request.drop_remainder, plan)
