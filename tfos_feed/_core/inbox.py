"""A node's queue: for each pass a log of stripes, in memory as far as there is room, and then on disk.

A stripe is always taken in. What a full queue holds back is the feeder's next `join`, and a feeder puts all
stripes of a chunk before it joins. So whenever the feeders wait, every worker has had the same chunks, and a
worker that can take a step proves that all the others can too.
"""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from tfos_feed._core.commands import PassCommands
from tfos_feed._core.dealing import UNSTABLE
from tfos_feed._core.messages import MicroBatch, Totals
from tfos_feed.errors import DataError

_GET_BYTES = 1 << 20

# Spilled stripes are on disk until they are read, and kept ones for as long as their round lasts.
Tier = Literal["memory", "spilled", "kept"]


@dataclass(frozen=True)
class Stripe:
    partition: int
    start: int  # How many rows of the partition this attempt has sent to this node before.
    rows: int
    checksum: int  # Of all that this attempt has sent to this node, this stripe included.
    nbytes: int
    payload: Any


@dataclass(frozen=True)
class Item:
    """A stripe in the queue. Its first `skip` rows came with an earlier attempt."""

    rows: int
    skip: int
    nbytes: int
    tier: Tier
    payload: Any


@dataclass
class _Account:
    """Of one partition."""

    rows: int = 0
    checksum: int = 0
    largest_stripe: int = 0


@dataclass
class _Log:
    id: int
    floor: int  # So many rows come in whatever the limit, for a worker to look at alone.
    items: deque[Item] = field(default_factory=deque)
    rows: int = 0  # In `items`.
    received: int = 0
    totals: Totals | None = None
    exact: bool = True
    left: bool = False
    giving_way: bool = False
    accounts: dict[int, _Account] = field(default_factory=dict)
    lost: set[int] = field(default_factory=set)  # Partitions.

    def has_enough(self) -> bool:
        """Other nodes may lack a lost feeder's last stripe and its tail row, and its retry may get no slot."""
        slack = sum(self.accounts.get(partition, _Account()).largest_stripe + 1 for partition in self.lost)
        return self.rows > slack and self.received > self.floor + slack


class Inbox(PassCommands):
    def __init__(self, rank: int, limit: int, spill_limit: int, free: Callable[[Any], object]) -> None:
        """`free` gets each payload that nobody needs any more."""
        self._rank, self._limit, self._spill_limit, self._free = rank, limit, spill_limit, free
        self.nbytes: Counter[Tier] = Counter()
        self._logs: dict[int, _Log] = {}
        self._runs: dict[int, _Log] = {}
        self._being_read: dict[int, list[Item]] = {}
        self.kept: dict[int, list[Item]] = {}
        self._last_pass = self._last_run = 0

    @property
    def rows(self) -> int:
        return sum(log.rows for log in self._logs.values())

    # For feeders.

    def wants(self, run: int) -> bool:
        return run in self._runs

    def knows(self, run: int) -> bool:
        """A task may be quicker than the command that starts its run."""
        return run <= self._last_run

    def holds_back(self, run: int) -> Tier | None:
        """The tier that is full, if the run's feeders have to wait."""
        log = self._runs.get(run)
        if log is None or log.id in self.kept or not log.has_enough():
            return None
        if log.giving_way:
            return "spilled" if self.nbytes["spilled"] > self._spill_limit else None
        return "memory" if self.nbytes["memory"] > self._limit else None

    def tier_for(self, run: int) -> Tier:
        log = self._runs.get(run)
        if log and log.id in self.kept:
            return "kept"
        return "spilled" if log and log.giving_way and self.nbytes["memory"] > self._limit else "memory"

    def put(self, run: int, stripe: Stripe, tier: Tier) -> bool:
        """Takes in the part of a stripe that is new. Whether the pass is still exact."""
        log = self._runs.get(run)
        account = log.accounts.setdefault(stripe.partition, _Account()) if log else _Account()
        had, end = account.rows, stripe.start + stripe.rows
        # Chunks are cut by content alone, so an attempt with the same rows meets the same boundaries.
        if log and (
            stripe.start < had < end or (stripe.rows and end == had and stripe.checksum != account.checksum)
        ):
            log.exact = False
        if log is None or end <= had:
            self._free(stripe.payload)
            return log is None or log.exact
        account.rows, account.checksum = end, stripe.checksum
        account.largest_stripe = max(account.largest_stripe, stripe.rows)
        item = Item(end - had, had - stripe.start, stripe.nbytes, tier, stripe.payload)
        log.received += item.rows
        self.nbytes[tier] += item.nbytes
        if tier == "kept":
            self.kept[log.id].append(item)
        if log.left:
            self._done_with(item)
        else:
            log.items.append(item)
            log.rows += item.rows
        return log.exact

    # For the worker.

    def has_news(self, pass_id: int) -> bool:
        log = self._logs.get(pass_id)
        return bool(log.items or log.totals or log.left) if log else pass_id <= self._last_pass

    def is_sealed(self, pass_id: int) -> bool:
        log = self._logs.get(pass_id)
        return log.totals is not None if log else pass_id <= self._last_pass

    def get(self, pass_id: int) -> tuple[list[Item], Totals | None] | None:
        log = self._logs.get(pass_id)
        if log is None or log.left:
            return None
        items, nbytes = [], 0
        while log.items and nbytes < min(_GET_BYTES, self._limit):
            items.append(item := log.items.popleft())
            log.rows, nbytes = log.rows - item.rows, nbytes + item.nbytes
        if items:
            self._being_read.setdefault(pass_id, []).extend(items)
        return items, log.totals

    def task_done(self, pass_id: int) -> None:
        for item in self._being_read.pop(pass_id, ()):
            self._done_with(item)

    def _done_with(self, item: Item) -> None:
        if item.tier != "kept":
            self._discard(item)

    def _discard(self, item: Item) -> None:
        self.nbytes[item.tier] -= item.nbytes
        self._free(item.payload)

    # The coordinator's commands.

    def open(self, pass_id: int, floor: int, kept: bool) -> None:
        self._logs[pass_id], self._last_pass = _Log(pass_id, floor), pass_id
        if kept:
            self.kept[pass_id] = []

    def start_run(self, run: int, pass_id: int, fresh: bool) -> None:
        self._runs[run], self._last_run = (log := self._logs[pass_id]), run
        log.giving_way = False
        if fresh:
            log.accounts, log.lost = {}, set()

    def give_way(self, pass_id: int) -> None:
        self._logs[pass_id].giving_way = True

    def feeder_lost(self, pass_id: int, partition: int) -> None:
        self._logs[pass_id].lost.add(partition)

    def stop_run(self, run: int) -> None:
        del self._runs[run]

    def start_over(self, pass_id: int) -> None:
        self.drop_kept(pass_id)
        before = self._logs[pass_id]
        self._logs[pass_id], self.kept[pass_id] = _Log(pass_id, before.floor, left=before.left), []

    def end_micro_batch(self, pass_id: int, end: MicroBatch) -> None:
        log = self._checked(pass_id, end.totals)
        if not log.left:
            log.items.append(Item(0, 0, 0, "memory", end))

    def seal(self, pass_id: int, totals: Totals) -> None:
        self._checked(pass_id, totals).totals = totals

    def _checked(self, pass_id: int, totals: Totals) -> _Log:
        log = self._logs[pass_id]
        if log.received != totals[self._rank]:
            raise DataError(
                f"A worker was dealt {log.received:,} rows where {totals[self._rank]:,} were due: a partition had "
                f"another length when Spark ran it again. {UNSTABLE}"
            )
        return log

    def leave(self, pass_id: int) -> None:
        log = self._logs[pass_id]
        log.left, log.rows = True, 0
        while log.items:
            self._done_with(log.items.pop())

    def close(self, pass_id: int) -> None:
        self.leave(pass_id)
        del self._logs[pass_id]

    def drop_kept(self, pass_id: int) -> None:
        for item in self.kept.pop(pass_id):
            self._discard(item)
