"""A worker's place in the training data: its round, its open pass, and the one reader of that pass."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from tfos_feed._core.checkpoint import Manifest, Rest
from tfos_feed._core.epochs import HEAD, Extent, extent
from tfos_feed._core.messages import ColumnSpec, Deal, Round, SeatState, ShuffleKey, Tally
from tfos_feed._wire import calls
from tfos_feed._wire.transport import LinkError
from tfos_feed._worker.link import Link
from tfos_feed._worker.passes.share import Share
from tfos_feed._worker.passes.trail import StreamTrail, Trail
from tfos_feed.errors import ClusterError, DataError


def _is_trained_on(share: Share, tally: Tally) -> bool:
    return share.form.purpose == "train" and extent(tally) in (Extent.PART, Extent.WHOLE)


class Position:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.lock = threading.RLock()
        self.round: Round | None = None
        self.share: Share | None = None
        self.reader: object = None
        self.tally = Tally()
        self.finished_passes = 0  # In this round.
        self.epoch = 0  # Passes that were trained on, or that a checkpoint stands for.
        self.cursor = 0  # Where the dealing of tail rows has got to, for a checkpoint.
        self.resumed = 0  # The passes in the checkpoint that this round went on from.
        self.saved = 0  # The epochs in the last checkpoint that this worker made.
        self.first_epoch = 0  # What `epoch` was when this round began.
        self.rest: Rest | None = None  # From a checkpoint, of the pass with the number `interrupted`.
        self.interrupted: int | None = None
        self.wants_ids = False  # For checkpoints inside a pass.
        self.trail, self.stream = Trail(), StreamTrail()
        self.on_micro_batch_read: Callable[[], None] | None = None  # Set while a loop makes checkpoints.
        self.counted = False
        self.batched_by: object = None  # The feed that has read this round with `batches` or `dataset`.
        self._parked: dict[ColumnSpec, tuple[Share, Tally]] = {}

    @property
    def rank(self) -> int:
        assert self.link.rank is not None
        return self.link.rank

    @property
    def keeps_offsets(self) -> bool:
        return self.round is not None and self.round.keeps_offsets

    def go_on_from(self, manifest: Manifest) -> None:
        self.epoch = self.resumed = manifest.passes
        self.cursor, self.rest, self.interrupted = manifest.cursor, manifest.rest, manifest.passes
        self.stream.last_whole = manifest.micro_batch or ""

    def leave_the_rest(self) -> None:
        """A fit that had no epoch left has ended. The unbroken one left its pass there."""
        if self.rest and self.epoch == self.interrupted and not (self.share and self.share.form.deal):
            self.epoch += 1

    def is_in_a_pass(self) -> bool:
        """Whether a reader has had some of the training rows, and can still be asked for the others."""
        with self.lock:
            is_read = self.share and self.reader and self.share.form.purpose == "train"
            return bool(is_read and self.tally.steps and not self.tally.finished)

    def next_number(self) -> int:
        """What `epoch` will be once the open pass has been left."""
        with self.lock:
            return self.epoch + bool(self.share and _is_trained_on(self.share, self.tally))

    def micro_batch_read(self, name: str, had_batches: bool) -> None:
        """The reader has come back for more. Where there are checkpoints, the next one gives the word."""
        if had_batches and self.keeps_offsets and self.on_micro_batch_read:
            self.on_micro_batch_read()
        else:
            self.link.passes.has_had(self.rank, name)

    def wait(self, qname: str | None) -> calls.Work:
        """Waits for the driver's next word. A round that comes is entered."""
        link = self.link
        link.check_process()
        if not link.briefing.fed:
            raise ClusterError(
                "Nothing is fed with InputMode.TENSORFLOW: read your own data, or use InputMode.SPARK."
            )
        if link.rank is None:
            raise ClusterError(f"Only training workers are fed, and this is {link.name}. Check ctx.job_name.")
        number = self.round.number if self.round else 0
        work = link.driver.next_work(number + 1, qname, wait=not number)
        if work is None:
            link.passes.waits_for_more(link.rank, number)
            work = link.driver.next_work(number + 1, qname, wait=True)
            link.passes.waits_for_more(link.rank, None)
        assert work
        if isinstance(work, Round):
            with self.lock:
                if number:
                    self.leave(for_good=True)
                    link.passes.quit_round(link.rank, number)
                    self.resumed, self.first_epoch, self.interrupted = 0, self.epoch, None
                self.round, self.finished_passes, self.counted = work, 0, False
                self.batched_by, self._parked = None, {}
        return work

    def deal(self, shuffles: bool, seed: int | None) -> Deal | None:
        """For the next pass over the training rows."""
        assert self.round
        with self.lock:
            if self.share and not self.share.rewindable:
                self.leave()
        if self.round.stream:
            if shuffles:
                raise DataError(
                    "shuffle=True needs all rows, and a stream has no end. Give the size of a buffer."
                )
            return None
        seeded = shuffles and seed is not None
        if self.rest and self.epoch == self.interrupted:
            return Deal(self.rest.shuffle, seeded, shuffles or bool(self.rest.shuffle), resumes=True)
        if not shuffles:
            return Deal() if self.wants_ids else None
        entropy = self.link.briefing.entropy if seed is None else int(seed)
        return Deal(
            ShuffleKey(entropy, self.first_epoch if self.round.cache else self.epoch), seeded, whole=True
        )

    def open(self, form: ColumnSpec, batch_size: int, floor: int, reader: object) -> Share:
        """Rewinds a pass of this form that has only been looked at, or else enters the next."""
        assert self.round
        self.link.check_process()
        with self.lock:
            if self.share and self.share.rewindable:
                self._parked[self.share.form] = self.share, self.tally
                self.share = None
            self.leave()
            share, tally = self._parked.pop(form, (None, Tally()))
            if tally.steps > 1:
                self.link.warn(
                    f"a pass was opened again after at most {HEAD} batches, so it starts over with the same rows, "
                    "and the report counts them once."
                )
            self._parked = {form: each for form, each in self._parked.items() if self._move(*each, "parked")}
            if not (share and self._move(share, Tally(batch_size), "reading")):
                share = Share(
                    self.link, form, *self.link.passes.open(self.rank, self.round.number, form, floor)
                )
            self.share, self.reader = share, reader
            self.note(Tally(batch_size))
            return share

    def _move(self, share: Share, tally: Tally, state: SeatState) -> bool:
        return self.link.passes.move(self.rank, share.id, state, tally)

    def note(self, tally: Tally) -> None:
        assert self.share
        self.tally, self.link.seat = tally, (self.share.id, tally)

    def put_down(self, reader: object) -> None:
        """A reader has been dropped."""
        with (
            self.lock,
            contextlib.suppress(LinkError),
        ):  # Garbage collection may come after the cluster's end.
            if self.reader is reader and self.share:
                self.reader = None
                if self.share.rewindable:
                    self._move(self.share, self.tally, "idle")
                else:
                    self.leave()

    def leave(self, for_good: bool = False) -> None:
        with self.lock:
            share, tally = self.share, self.tally
            self.share = self.reader = self.link.seat = None
            if share is None:
                return
            tally.settled, tally.waited = tally.settled or for_good, share.waited
            self._move(share, tally, "left")
            if _is_trained_on(share, tally):
                self.epoch += 1
                self.finished_passes += extent(tally) is Extent.WHOLE
                self.cursor += sum(share.totals or ()) if self.round and not self.round.cache else 0

    def terminate(self) -> None:
        link = self.link
        if not link.terminated:
            link.terminated = True
            self.leave(for_good=True)
            if link.rank is not None and link.briefing.fed:
                link.passes.quit_round(link.rank, None)
            link.driver.terminate()

    def fact(self, name: calls.Fact) -> Any:
        assert self.round
        with self.link.starving():
            value = self.link.passes.fact(self.round.number, name)
        self.link.tick()
        return value

    def check_queue(self, qname: str) -> None:
        if self.round and self.round.qname != qname:
            raise DataError(
                f"This feed reads the queue {qname!r}, and the driver is feeding {self.round.qname!r}."
            )
