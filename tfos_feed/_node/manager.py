"""A node's Manager: the queues between the feeders and the worker.

    feeder --put--> Inbox (one for each pass) --take--> worker
                      `--> spool file, for cached and validation rows

Methods marked `remote` are called by feeders and the worker; `on_...` are the coordinator's orders.
"""

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterable
from typing import Any

from tfos_feed._core.inbox import Answer, Inbox, Item, Stripe
from tfos_feed._core.messages import NodeStatus, Round
from tfos_feed._node.inference import ScoringDesk
from tfos_feed._node.shared_memory import Lender
from tfos_feed._wire import frames, spool
from tfos_feed._wire.queues import QueueService
from tfos_feed._wire.rpc import Peer, remote
from tfos_feed.errors import ClusterError

_TAKE_BYTES = 1 << 20


class NodeManager:
    def __init__(
        self, rank: int | None, queues: Iterable[str], queue_bytes: int, folder: str, lender: Lender
    ) -> None:
        self._rank, self._limit, self._folder, self._lender = rank, queue_bytes, folder, lender
        self._changed = threading.Condition()
        self.queues = QueueService(queues, self._changed)
        self.scoring = ScoringDesk(self._changed, self._check)
        self._inboxes: dict[int, Inbox] = {}
        self._spooled: set[int] = set()
        self._rounds: dict[int, Round] = {}
        self._last_pass = self._last_run = 0
        self._running: int | None = None  # The pass of the last run, until that is stopped.
        self._held: list[int] = []  # The run of each feeder that is waiting for room.
        self._was_held = 0
        self._error: str | None = None  # Sticky, so that a retried task fails for the same reason.
        self._no_more_work = self._released = False

    def status(self) -> NodeStatus:
        with self._changed:
            held, self._was_held = max([self._was_held, *self._held]), 0
            return NodeStatus(sum(inbox.rows for inbox in self._inboxes.values()), self._bytes(), held)

    # For feeders.

    @remote
    def begin(self, peer: Peer, run: int) -> Answer:
        with self._changed:
            peer.wait(self._changed, lambda: self._last_run >= run or self._error)
            inbox = self._inbox_of(run)
            if inbox:
                peer.state = 0
                peer.on_close.callback(self._feeder_gone, peer, inbox)
            return Answer(inbox is not None)

    @remote
    def put(self, peer: Peer, run: int, stripe: Stripe) -> Answer:
        with self._changed:
            inbox = self._inbox_of(run)
            if inbox is None:
                return Answer(is_open=False)
            peer.state, spooled = stripe.rows, self._running in self._spooled
            self._lender.filled(peer, stripe.payload)
            if item := inbox.accept(stripe):
                inbox.put(self._spool(item) if spooled else item)
                self._changed.notify_all()
                if not spooled and inbox.holds_back(self._bytes(), self._limit):
                    self._wait_for_room(peer, run, inbox)
            slot = None if spooled else self._lender.lend(peer, stripe.nbytes)
            return Answer(self._inbox_of(run) is not None, inbox.exact, slot)

    @remote
    def end(self, peer: Peer, run: int) -> Answer:
        peer.state = None
        return Answer(is_open=True)

    def _wait_for_room(self, peer: Peer, run: int, inbox: Inbox) -> None:
        self._held.append(run)
        self._was_held = run
        try:
            peer.wait(
                self._changed,
                lambda: not (self._inbox_of(run) and inbox.holds_back(self._bytes(), self._limit)),
            )
        finally:
            self._held.remove(run)

    def _feeder_gone(self, peer: Peer, inbox: Inbox) -> None:
        if peer.state is not None:
            with self._update():
                inbox.feeder_lost(peer.state)

    def _inbox_of(self, run: int) -> Inbox | None:
        self._check()
        return self._inboxes.get(self._running or 0) if run == self._last_run else None

    def _check(self) -> None:
        if self._error:
            raise ClusterError(self._error)

    def _bytes(self) -> int:
        return sum(inbox.nbytes for inbox in self._inboxes.values())

    def _spool(self, item: Item) -> Item:
        """On disk, a stripe takes no room in the queue: only its place in the file goes there."""
        offset = spool.append(spool.path(self._folder, self._running or 0), (item.skip, item.payload))
        return dataclasses.replace(item, nbytes=0, payload=offset)

    # For the worker.

    @remote
    def take(self, peer: Peer, pass_id: int) -> tuple[list[Any], tuple[int, ...] | None] | None:
        """Stripes, and the totals once the pass is sealed; None if the worker is no longer in the pass."""
        with self._changed:
            peer.wait(self._changed, lambda: self._last_pass >= pass_id)
            inbox = self._inboxes.get(pass_id)
            if inbox is None:
                return None
            peer.wait(self._changed, lambda: inbox.items or inbox.totals or inbox.left)
            if inbox.left:
                return None
            if pass_id in self._spooled and inbox.items:
                with open(spool.path(self._folder, pass_id), "rb") as file:
                    file.seek(inbox.take().payload)
                    return [frames.read(file.readinto)], inbox.totals
            stripes, nbytes = [], 0
            while inbox.items and nbytes < min(_TAKE_BYTES, self._limit):
                item = inbox.take()
                self._lender.handed_over(item.payload)
                stripes.append((item.skip, item.payload))
                nbytes += item.nbytes
            self._changed.notify_all()
            return stripes, inbox.totals

    @remote
    def next_work(
        self, peer: Peer, round_number: int, qname: str | None, wait: bool
    ) -> tuple[str, Any] | None:
        """A `train` call's round, or the end. With a `qname`, also user code's items, and chunks to score."""

        def find() -> tuple[str, Any] | None:
            if qname and (items := self.queues.items.get(qname)):
                return "items", len(items)
            if round_number in self._rounds:
                return "round", self._rounds[round_number]
            if qname and self.scoring.waiting:
                return "chunk", None
            return ("end", None) if self._no_more_work else None

        with self._changed:
            peer.wait(self._changed, lambda: find() or not wait)
            found = find()
            return ("chunk", self.scoring.take()) if found == ("chunk", None) else found

    @remote
    def terminate(self, peer: Peer) -> None:
        self.on_worker_done()

    @remote
    def wait_for_release(self, peer: Peer) -> None:
        with self._changed:
            peer.wait(self._changed, lambda: self._released)

    # The coordinator's orders.

    @contextlib.contextmanager
    def _update(self) -> Any:
        with self._changed:
            yield
            self._changed.notify_all()

    def on_round(self, round_: Round) -> None:
        with self._update():
            self._rounds[round_.number] = round_

    def on_open(self, pass_id: int, floor: int, spooled: bool) -> None:
        with self._update():
            self._inboxes[pass_id], self._last_pass = Inbox(floor), pass_id
            if spooled:
                self._spooled.add(pass_id)

    def on_start_run(self, run: int, pass_id: int, fresh: bool) -> None:
        with self._update():
            self._last_run, self._running = run, pass_id
            if fresh:
                self._inboxes[pass_id].forget_partitions()

    def on_stop_run(self) -> None:
        with self._update():
            self._running = None

    def on_seal(self, pass_id: int, totals: tuple[int, ...]) -> None:
        with self._update():
            self._inboxes[pass_id].seal(totals, self._rank or 0)

    def on_leave(self, pass_id: int) -> None:
        with self._update():
            self._inboxes[pass_id].leave()

    def on_close(self, pass_id: int) -> None:
        with self._update():
            self._inboxes.pop(pass_id).leave()
            self._spooled.discard(pass_id)

    def on_drop_spool(self, pass_id: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(spool.path(self._folder, pass_id))

    def on_no_more_work(self) -> None:
        with self._update():
            self._no_more_work = True

    def on_worker_done(self) -> None:
        with self._update():
            self._no_more_work = self.scoring.closed = True

    def on_fail(self, text: str) -> None:
        with self._update():
            self._error = text

    def on_release(self) -> None:
        with self._update():
            self._released = True
