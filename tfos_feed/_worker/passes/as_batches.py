"""One pass as batches: where stripes become steps, and steps are counted."""

from collections.abc import Iterator
from dataclasses import replace

from tfos_feed._columns import from_rows
from tfos_feed._columns.layouts import as_array
from tfos_feed._columns.request import Request
from tfos_feed._columns.shaping import Shaper
from tfos_feed._core.epochs import HEAD, Extent, extent
from tfos_feed._core.messages import Deal, Tally
from tfos_feed._core.steps import LOOK
from tfos_feed._tfos.next_batch import ClusterRows
from tfos_feed._worker.batches import batching
from tfos_feed._worker.batches.batching import Batch
from tfos_feed._worker.passes.bundling import Bundler
from tfos_feed._worker.passes.position import Position
from tfos_feed._worker.passes.share import Interrupted, Share
from tfos_feed._worker.passes.trail import Trained
from tfos_feed.errors import ClusterError, DataError


class SupersededError(ClusterError):
    """A reader was read again after another was opened."""


def training(
    position: Position, request: Request, shaper: Shaper, looking: bool = False, purpose: str = "train"
) -> Iterator[Batch]:
    """A reader that is only `looking` is no epoch, and within the head it can always be rewound."""
    link, me = position.link, object()
    if request.drop_remainder and position.keeps_offsets and position.on_micro_batch_read:
        raise DataError(
            "With drop_remainder, a micro-batch's last rows would wait for the next, and be in no checkpoint when "
            "Spark commits them. Leave it out on a stream with checkpoints."
        )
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
    trains, is_stream = purpose == "train" and not looking, bool(position.round and position.round.stream)
    tally = Tally(request.batch_size)
    try:
        place = _place(position, share, deal, request.batch_size) if deal else None
        followed = bool(place and position.wants_ids)
        if trains:
            position.trail.begin(place if followed else None, link.pipelines.repeat)
            position.stream.begin()
        bundler, wanted = Bundler(position, share, request, shaper, place), lambda: position.reader is me
        for bundle, among, plan in (
            bundler.of_stream(wanted, looking) if is_stream else bundler.of_pass(wanted)
        ):
            ids = as_array(bundle.pop()).reshape(among, -1) if deal else None
            size, is_last = len(bundle[0]) // among, plan is not None and not is_stream
            dropped, padded = (plan.dropped, plan.padded) if plan else (0, 0)
            if tally.steps < HEAD:  # The user may change a batch in place, and we may need its rows again.
                bundle = [column.copy() for column in bundle]
            for number in range(among):
                if trains and not link.stop.allows((share.id, tally.steps + 1)):
                    return position.terminate()
                with position.lock:
                    if position.reader is not me:
                        raise Interrupted
                    link.tick()
                    if followed and ids is not None:
                        position.trail.hand_out(ids[number], is_last)
                    elif trains and is_stream:
                        position.stream.hand_out(plan.micro_batch if plan else None)
                    tally = Tally(
                        request.batch_size,
                        steps=tally.steps + 1,
                        rows=tally.rows + size - padded,
                        dropped=dropped,
                        padded=tally.padded + padded,
                        waited=share.waited,
                        finished=is_last,
                        settled=is_last and knows_the_end,
                        peek=looking,
                    )
                    share.rewindable = share.rewindable and extent(tally) is Extent.LOOK
                    if not (looking and share.rewindable):
                        position.note(tally)
                    if is_last and not share.rewindable:
                        position.leave()
                yield Batch(bundle, among, number, bool(padded))
        with position.lock:
            if position.reader is me and not looking:
                if (
                    not tally.finished and share.totals
                ):  # A stream has ended, or a checkpoint has left no batch.
                    position.note(
                        replace(tally, finished=True, dropped=share.totals[position.rank] - tally.rows)
                    )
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
        for bundle, among, plan in Bundler(position, share, request, shaper).of_pass(lambda: True):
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


def _place(position: Position, share: Share, deal: Deal, batch_size: int) -> Trained:
    """At the start of a pass."""
    place = Trained(share.id, position.epoch, deal.resumes, batch_size, position.cursor)
    if deal.whole and (skip := share.wait_until_whole()) is not None and deal.shuffle:
        place.shuffle, place.skip = deal.shuffle, skip
        if not deal.resumes and deal.shuffle.dealt != position.epoch:
            place.shuffle = replace(deal.shuffle, epoch=position.epoch, lanes=position.link.briefing.workers)
    return place
