"""A node's queue for one pass, and its account of the rows that it has had.

A stripe is always taken in. What a full queue holds back is the *answer* to the feeder, which sends
all stripes of a chunk before it waits for any answer. So whenever the feeders wait, every worker
has had the same chunks, and a worker that can take a step proves that all the others can too.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

from tfos_feed._core.dealing import UNSTABLE
from tfos_feed.errors import DataError


@dataclass(frozen=True)
class Stripe:
    partition: int
    start: int  # How many rows of the partition this attempt has sent to this node before.
    rows: int
    checksum: int  # Of all that this attempt has sent to this node, this stripe included.
    nbytes: int
    payload: Any


@dataclass(frozen=True)
class Answer:
    """To a feeder."""

    is_open: bool  # The run wants more rows.
    exact: bool = True
    slot: tuple[int, int] | None = None  # Shared memory for its next stripe.


@dataclass(frozen=True)
class Item:
    """A stripe in the queue. Its first `skip` rows came with an earlier attempt."""

    rows: int
    skip: int
    nbytes: int
    payload: Any


class Inbox:
    def __init__(self, floor: int = 0) -> None:
        self.items: deque[Item] = deque()
        self.rows = 0
        self.nbytes = 0
        self.received = 0
        self.exact = True
        self.left = False
        self.totals: tuple[int, ...] | None = None
        self._floor = floor
        self._slack = 0
        self._partitions: dict[int, tuple[int, int]] = {}

    def accept(self, stripe: Stripe) -> Item | None:
        """Books a stripe, and returns the part of it that is new."""
        had, checksum = self._partitions.get(stripe.partition, (0, 0))
        end = stripe.start + stripe.rows
        # Chunks are cut by content alone, so an attempt with the same rows meets the same boundaries.
        if stripe.start < had < end or (stripe.rows and end == had and stripe.checksum != checksum):
            self.exact = False
        if end <= had:
            return None
        self._partitions[stripe.partition] = end, stripe.checksum
        self.received += end - had
        return Item(end - had, had - stripe.start, stripe.nbytes, stripe.payload)

    def put(self, item: Item) -> None:
        if not self.left:
            self.items.append(item)
            self.rows += item.rows
            self.nbytes += item.nbytes

    def take(self) -> Item:
        item = self.items.popleft()
        self.rows -= item.rows
        self.nbytes -= item.nbytes
        return item

    def holds_back(self, node_bytes: int, limit: int) -> bool:
        """Whether feeders have to wait, given the bytes in all of the node's inboxes."""
        return node_bytes > limit and self.rows > self._slack and self.received > self._floor + self._slack

    def feeder_lost(self, last_stripe_rows: int) -> None:
        """Other nodes may lack this feeder's last stripe and its tail row, and its retry may get no slot."""
        self._slack += last_stripe_rows + 1

    def forget_partitions(self) -> None:
        self._partitions.clear()

    def leave(self) -> None:
        self.left = True
        self.items.clear()
        self.rows = self.nbytes = 0

    def seal(self, totals: tuple[int, ...], rank: int) -> None:
        if self.received != totals[rank]:
            raise DataError(
                f"A worker was dealt {self.received:,} rows where {totals[rank]:,} were due: a partition had "
                f"another length when Spark ran it again. {UNSTABLE}"
            )
        self.totals = totals
