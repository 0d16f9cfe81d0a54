"""A worker's place in the training data: its round, its open pass, and the one reader of that pass."""

import contextlib
import threading
from typing import Any

from tfos_feed._core.messages import Form, Round, Tally
from tfos_feed._core.steps import HEAD
from tfos_feed._wire.transport import LinkError
from tfos_feed._worker.link import Link
from tfos_feed._worker.passes.share import Share
from tfos_feed.errors import ClusterError, DataError


class Intake:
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
        self.resumed = 0  # The epochs in the checkpoint that this round went on from.
        self.saved = 0  # The epochs in the last checkpoint that this worker made.
        self.counted = False
        self.batched_by: object = None  # The feed that has read this round with `batches` or `dataset`.

    def wait(self, qname: str | None) -> tuple[str, Any]:
        """Waits for the driver's next word. A round that comes is entered."""
        link = self.link
        if not link.briefing.fed:
            raise ClusterError(
                "Nothing is fed with InputMode.TENSORFLOW: read your own data, or use InputMode.SPARK."
            )
        if link.rank is None:
            raise ClusterError(f"Only training workers are fed, and this is {link.name}. Check ctx.job_name.")
        number = self.round.number if self.round else 0
        work: tuple[str, Any] | None = link.node.call("next_work", number + 1, qname, not number)
        if work is None:
            link.coordinator.call("waits_for_more", link.rank, number)
            work = link.node.call("next_work", number + 1, qname, True)
            link.coordinator.call("waits_for_more", link.rank, None)
        assert work
        if work[0] == "round":
            with self.lock:
                if number:
                    self.leave(for_good=True)
                    link.coordinator.call("quit_round", link.rank, number)
                    self.resumed = 0
                self.round, self.finished_passes, self.counted = work[1], 0, False
                self.batched_by = None
        return work

    def open(self, form: Form, batch_size: int, floor: int, reader: object) -> Share:
        """Rewinds the open pass if that can be done, and otherwise leaves it for the next."""
        link, call = self.link, self.link.coordinator.call
        assert self.round
        with self.lock:
            share, self.reader = self.share, reader
            rewinds = share is not None and share.form == form and share.rewindable
            if share and rewinds and self.tally.steps > 1:
                link.warn(
                    f"a pass was opened again after at most {HEAD} batches, so it starts over with the same rows, "
                    "and the report counts them once."
                )
            if not (share and rewinds and call("set_reading", link.rank, share.id, True, Tally(batch_size))):
                self.leave()
                share = Share(link, form, *call("open", link.rank, self.round.number, form, floor))
            self.share, self.reader = share, reader
            self.note(Tally(batch_size))
            return share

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
                    self.link.coordinator.call(
                        "set_reading", self.link.rank, self.share.id, False, self.tally
                    )
                else:
                    self.leave()

    def leave(self, for_good: bool = False) -> None:
        with self.lock:
            share, tally = self.share, self.tally
            self.share = self.reader = self.link.seat = None
            if share is None:
                return
            # A lone batch that was only looked at, on the way to another form, is no epoch.
            tally.finished &= for_good or not share.rewindable
            tally.waited = share.waited
            self.link.coordinator.call("leave", self.link.rank, share.id, tally, for_good)
            if share.form.purpose == "train" and not tally.look and (tally.finished or tally.steps > HEAD):
                self.epoch += 1
                self.finished_passes += tally.finished
                self.cursor += sum(share.totals or ()) if self.round and not self.round.cache else 0

    def terminate(self) -> None:
        link = self.link
        if not link.terminated:
            link.terminated = True
            self.leave(for_good=True)
            if link.rank is not None and link.briefing.fed:
                link.coordinator.call("quit_round", link.rank, None)
            link.node.call("terminate")

    def fact(self, name: str) -> Any:
        assert self.round
        with self.link.starving():
            value = self.link.coordinator.call("fact", self.round.number, name)
        self.link.tick()
        return value

    def check_queue(self, qname: str) -> None:
        if self.round and self.round.qname != qname:
            raise DataError(
                f"This feed reads the queue {qname!r}, and the driver is feeding {self.round.qname!r}."
            )
