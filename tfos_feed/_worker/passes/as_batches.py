"""One pass as batches: where stripes become steps, and steps are counted."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tfos_feed._columns import arrays, from_rows
from tfos_feed._columns.request import Request
from tfos_feed._columns.shaping import Block, Shaper
from tfos_feed._core import order, steps
from tfos_feed._core.epochs import HEAD, Extent, extent
from tfos_feed._core.messages import Deal, Tally
from tfos_feed._core.steps import LOOK, Plan
from tfos_feed._worker.batches import batching, shuffling
from tfos_feed._worker.batches.batching import Batch
from tfos_feed._worker.passes.as_rows import ClusterRows
from tfos_feed._worker.passes.position import Position
from tfos_feed._worker.passes.share import Interrupted, Share
from tfos_feed._worker.passes.trail import Place
from tfos_feed.errors import ClusterError

_SHUFFLE_MEMORY = 8 << 20  # At least; `queue_bytes` where that is more.
_PATIENCE = 8 << 20


class SupersededError(ClusterError):
    """A reader was read again after another was opened."""


def training(
    position: Position, request: Request, shaper: Shaper, looking: bool = False, purpose: str = "train"
) -> Iterator[Batch]:
    """A reader that is only `looking` is no epoch, and within the head it can always be rewound."""
    link, me = position.link, object()
    # A look is for the columns' types, which need neither a shuffle nor numbers.
    deal = (
        position.deal(request.shuffle is True, request.seed) if purpose == "train" and not looking else None
    )
    if looking and request.shuffle is True:
        request = replace(request, shuffle=0)
    share = position.open(
        replace(request.form(purpose), deal=deal), request.batch_size, request.rows_for(LOOK), me
    )
    knows_the_end = position.finished_passes > 0 or position.counted
    count = rows = 0
    try:
        place = _place(position, share, deal, request.batch_size) if deal else None
        if purpose == "train" and not looking:
            position.trail.begin(place if position.wants_ids else None)
        followed = bool(place and position.wants_ids)
        may_stop = purpose == "train" and not looking
        bundles = _bundles(position, share, request, shaper, lambda: position.reader is me, place)
        for bundle, among, plan in bundles:
            ids = bundle.pop().reshape(among, -1) if deal else None
            size = len(bundle[0]) // among
            if count < HEAD:  # The user may change a batch in place, and we may need its rows again.
                bundle = [column.copy() for column in bundle]
            for number in range(among):
                count, rows = count + 1, rows + size
                if may_stop and not link.stop.allows((share.id, count)):
                    return position.terminate()
                with position.lock:
                    if position.reader is not me:
                        raise Interrupted
                    link.tick()
                    if followed and ids is not None:
                        position.trail.hand_out(ids[number], plan is not None)
                    tally = _tally(request, count, rows, share.waited, plan)
                    tally.peek, tally.settled = looking, tally.finished and knows_the_end
                    share.rewindable = share.rewindable and extent(tally) is Extent.LOOK
                    if not (looking and share.rewindable):
                        position.note(tally)
                    if plan and not share.rewindable:
                        position.leave()
                yield Batch(bundle, among, number, bool(plan and plan.padded))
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


def scoring(
    rows: ClusterRows, qname: str, request: Request, shaper: Shaper, looking: bool
) -> Iterator[Batch]:
    """A batch is short rather than wait for another chunk. A reader that is `looking` takes no rows."""
    form, chunk, size = request.form("train"), rows.scoring, request.batch_size
    while True:
        if not rows.wait_for_chunk(qname):
            if looking or not (others := rows.next_batch(size, qname, False)):
                return
            yield Batch(shaper.shape(from_rows.convert(others, form)))
            continue
        place = chunk.place
        for batch in batching.as_they_come(shaper.blocks([chunk.stripe(form)]), lambda: shaper.paths, size):
            if chunk.place != place or rows.done:  # Another reader has taken rows, or the feed has ended.
                break
            chunk.skip(0 if looking else len(batch[0]))
            place = chunk.place
            yield Batch([column.copy() for column in batch])  # The columns of a table are not writable.
        if looking:
            return


def validation(position: Position, request: Request, shaper: Shaper, extra: str | None) -> Iterator[Batch]:
    share = validation_share(position, request, extra)
    try:
        for bundle, among, plan in _bundles(position, share, request, shaper, lambda: True):
            for number in range(among):
                position.link.tick()
                yield Batch(bundle, among, number, bool(plan and plan.padded))
    except Interrupted:
        raise SupersededError(
            f"These {extra or 'validation'} rows are gone, as the workers have entered a later train call."
        ) from None


def validation_share(position: Position, request: Request, extra: str | None) -> Share:
    link, form = position.link, request.form("validation", extra)
    assert position.round
    with link.starving():
        pass_id, totals = link.passes.validation(position.round.number, form)
    return Share(link, form, pass_id, totals, pass_id)


def _place(position: Position, share: Share, deal: Deal, batch_size: int) -> Place:
    """At the start of a pass."""
    place = Place(share.id, position.epoch, deal.resumes, batch_size)
    if deal.whole and (skip := share.wait_until_whole()) is not None and deal.shuffle:
        place.shuffle, place.skip = deal.shuffle, skip
        if not deal.resumes and deal.shuffle.dealt != position.epoch:
            place.shuffle = replace(deal.shuffle, epoch=position.epoch, lanes=position.link.briefing.workers)
    return place


def _with_ids(stripes: Iterable[Any], shaped: Callable[[Iterable[Any]], Iterator[Block]]) -> Iterator[Block]:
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


def _tally(request: Request, count: int, rows: int, waited: float, plan: Plan | None) -> Tally:
    if plan is None:
        return Tally(request.batch_size, count, rows, waited=waited)
    return Tally(
        request.batch_size, count, rows - plan.padded, plan.dropped, plan.padded, waited, finished=True
    )


def _bundles(
    position: Position,
    share: Share,
    request: Request,
    shaper: Shaper,
    wanted: Callable[[], bool],
    place: Place | None = None,
) -> Iterator[tuple[Block, int, Plan | None]]:
    link, rank = position.link, position.link.rank or 0
    # No further than another worker's queue lets the feeders go, as that one may be waiting for this one.
    patience = (
        0 if position.round and position.round.stream else min(link.briefing.queue_bytes // 2, _PATIENCE)
    )
    shaped = partial(shaper.blocks, patience=patience)
    blocks = _with_ids(share.stripes(wanted), shaped) if place else shaped(share.stripes(wanted))

    def paths() -> Any:
        return [*shaper.paths, ()] if place else shaper.paths

    def plan() -> Plan:
        assert share.totals
        return steps.plan(share.totals, rank, request.batch_size, request.drop_remainder)

    space = shuffling.Space(max(link.briefing.queue_bytes, _SHUFFLE_MEMORY), link.setup.folder, link.tick)
    if place and (shuffle := place.shuffle) and share.totals:
        places = range(place.skip, total := place.skip + sum(share.totals))
        if shuffle.lanes and not place.resumes:
            blocks = ([*block[:-1], order.in_later_epoch(shuffle, total, block[-1])] for block in blocks)
            blocks = shuffling.by_last_column(blocks, paths, share.totals[rank], places, space)
        else:
            own, sweeps = places[rank :: len(share.totals)], shuffling.sweeps_for(*share.kept_sizes(), space)
            sweep = partial(share.sweep, keep_open=sweeps > 1)
            blocks = shuffling.in_sweeps(lambda ids: _with_ids(sweep(ids), shaped), paths, own, sweeps, space)
    elif request.shuffle:
        blocks = (list(map(arrays.own, block)) for block in blocks)
        rng = np.random.default_rng(None if request.seed is None else [request.seed, rank, position.epoch])
        if share.kept_as and share.totals:
            blocks = shuffling.fully_shuffled(blocks, paths, share.totals[rank], space, rng)
        else:
            blocks = shuffling.shuffled(blocks, paths, request.shuffle, rng)
    return batching.bundles(
        blocks, paths, request.batch_size, request.drop_remainder, plan, shaper.batch_bytes
    )
