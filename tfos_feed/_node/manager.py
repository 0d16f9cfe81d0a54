"""What a node's Manager serves: the queue between the feeders and the worker, and the error queue.

feeder --join, put--> Inbox --get, task_done--> worker
  ^                                               |
  '-- the cause <-- coordinator <-- error queue <-'
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from tfos_feed._core import options
from tfos_feed._core.commands import Command, PassCommands, WorkCommands
from tfos_feed._core.failures import Failure
from tfos_feed._core.inbox import Inbox, Item, Stripe, Tier
from tfos_feed._core.messages import NodeStatus, Role, Round
from tfos_feed._node.inference import ScoringQueue
from tfos_feed._node.shared_memory import SharedMemory
from tfos_feed._wire import calls, queues, spool
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import caller
from tfos_feed._wire.shared_memory import Placed
from tfos_feed.errors import ClusterError


class ErrorQueue(queues.ServedQueue):
    """What is put here goes to the coordinator, which chooses the cause among all nodes' and puts that back."""

    def __init__(self, changed: threading.Condition, node: str, report: Callable[[Failure], None]) -> None:
        super().__init__(changed)
        self._node, self._report = node, report
        self.cause: str | None = None  # It stays, so that a retried task fails for the same reason.

    def put_item(self, item: Payload, meaning: Failure | None) -> None:
        super().put_item(item, meaning)
        if meaning:
            self._report(dataclasses.replace(meaning, node=self._node))

    def put_cause(self, cause: str) -> None:
        self.cause = cause
        self.put_item(Payload.of(cause), None)

    def raise_cause(self) -> None:
        if self.cause:
            raise ClusterError(self.cause)


class FeedQueue(calls.FeedQueue):
    def __init__(
        self,
        rank: int,
        limit: int,
        folder: str,
        memory: SharedMemory,
        changed: threading.Condition,
        errors: ErrorQueue,
    ) -> None:
        self._memory, self._changed, self._errors = memory, changed, errors
        self.inbox = Inbox(rank, limit, options.spill_bytes(limit), self._free)
        self._files = (os.path.join(folder, f"stripe-{number}") for number in itertools.count())
        self._remover = ThreadPoolExecutor(1)  # The disk must not hold the lock, which heartbeats need.
        self._waiting: Counter[int] = Counter()  # Feeders in `join`, by run.
        self._held: dict[int, Tier] = {}  # Since the last status.

    def status(self) -> NodeStatus:
        with self._changed:
            for run in self._waiting:
                self._has_room(run)
            held, self._held = self._held, {}
            return NodeStatus(self.inbox.rows, held)

    def join(self, run: int, last_stripe_bytes: int) -> calls.JoinReply:
        def may_go_on() -> bool:
            self._errors.raise_cause()
            return self._has_room(run)

        with self._changed:
            self._waiting[run] += 1
            try:
                caller().wait(self._changed, may_go_on)
            finally:
                self._waiting -= Counter([run])
            return calls.JoinReply(self.inbox.wants(run), self._memory.lend(last_stripe_bytes))

    def put(self, run: int, stripe: Stripe) -> calls.PutReply:
        with self._changed:
            tier = self.inbox.tier_for(run) if stripe.payload else "memory"
            if tier == "memory":
                self._memory.filled(stripe.payload)
            file = None if tier == "memory" else next(self._files)
        if file:  # The feeder keeps its slot.
            spool.append(file, self._memory.whole(stripe.payload))
            stripe = dataclasses.replace(stripe, payload=file)
        with self._changed:
            self._changed.notify_all()
            exact = self.inbox.put(run, stripe, tier)
            is_ready = self.inbox.wants(run) and not (self._errors.cause or self.inbox.holds_back(run))
            room = calls.JoinReply(True, self._memory.lend(stripe.nbytes)) if is_ready else None
            return calls.PutReply(exact, room)

    def get(self, pass_id: int, unused: list[calls.Slot]) -> calls.GetReply | None:
        with self._changed:
            for slot in unused:
                self._memory.take_back(slot)
            caller().wait(self._changed, lambda: self.inbox.has_news(pass_id))
            found = self.inbox.get(pass_id)
            if found is None:
                return None
            reply = calls.GetReply(*found)
            for item in reply.items:
                self._memory.hand_over(item.payload)
            return reply

    def task_done(self, pass_id: int) -> None:
        with self._changed:
            self.inbox.task_done(pass_id)
            self._changed.notify_all()

    def kept(self, pass_id: int) -> list[Item] | None:
        with self._changed:
            caller().wait(self._changed, lambda: self.inbox.is_sealed(pass_id))
            return self.inbox.kept.get(pass_id)

    def _has_room(self, run: int) -> bool:
        if full := self.inbox.holds_back(run):
            self._held[run] = full
        return self.inbox.knows(run) and not full

    def _free(self, payload: object) -> None:
        if isinstance(payload, Placed):
            self._memory.take_back(payload.slot)
        elif isinstance(payload, str):
            self._remover.submit(os.remove, payload)


class Node(calls.Driver, WorkCommands):
    def __init__(
        self,
        role: Role,
        names: Iterable[str],
        queue_bytes: int,
        folder: str,
        memory: SharedMemory,
        report: Callable[[Failure], None],
    ) -> None:
        self._changed = threading.Condition()
        self._errors = ErrorQueue(self._changed, role.name, report)
        self._names = queues.Names(names, self._changed)
        self._queues = self._names.queues
        self._queues[queues.ERROR] = self._errors
        self._scoring = ScoringQueue(self._changed, self._errors.raise_cause)
        self.feed = FeedQueue(role.rank or 0, queue_bytes, folder, memory, self._changed, self._errors)
        self.services = self, self.feed, self._names, self._queues, self._scoring, memory
        self._rounds: dict[int, Round] = {}
        self._no_more_work = self._released = False
        for name, served in self._queues.items():
            served.has_sparks_rows = functools.partial(self._has_rows_for, name)

    def obey(self, command: Command) -> None:
        with self._update():
            command.give_to(self.feed.inbox if command.is_one_of(PassCommands) else self)

    @contextlib.contextmanager
    def _update(self) -> Iterator[None]:
        with self._changed:
            yield
            self._changed.notify_all()

    # For the worker.

    def next_work(self, round_number: int, qname: str | None, wait: bool) -> calls.Work | None:
        def find() -> calls.Work | None:
            if qname and self._queues[qname].qsize():
                return "items"
            if round_number in self._rounds:
                return self._rounds[round_number]
            return (self._scoring.take() if qname else None) or ("end" if self._no_more_work else None)

        with self._changed:
            return caller().wait(self._changed, find, math.inf if wait else 0)

    def is_fed(self, qname: str) -> bool:
        with self._changed:
            return self._has_rows_for(qname) or (qname == "input" and self._no_more_work)

    def _has_rows_for(self, qname: str) -> bool:
        return qname == self._scoring.qname or any(qname == each.qname for each in self._rounds.values())

    def wait_for_item_or_rows(self, qname: str, seconds: float) -> None:
        with self._changed:
            caller().wait(self._changed, lambda: self._queues[qname].qsize() or self.is_fed(qname), seconds)

    def terminate(self) -> None:
        self.worker_done()

    def wait_for_release(self) -> None:
        with self._changed:
            caller().wait(self._changed, lambda: self._released)

    # The coordinator's commands.

    def round(self, round_: Round) -> None:
        self._rounds[round_.number] = round_

    def no_more_work(self) -> None:
        self._no_more_work = True

    def worker_done(self) -> None:
        with self._update():
            self._no_more_work = self._scoring.closed = True

    def fail(self, cause: str) -> None:
        self._errors.put_cause(cause)

    def release(self) -> None:
        with self._update():
            self._released = True
