"""A worker's share of one pass, stripe by stripe: from its node's queue, or from the files that it has kept."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from tfos_feed._core import nest
from tfos_feed._core.inbox import Item
from tfos_feed._core.messages import ColumnSpec, MicroBatch, Totals
from tfos_feed._wire import spool
from tfos_feed._wire.shared_memory import Placed
from tfos_feed._worker.link import Link

T = TypeVar("T")


class Interrupted(Exception):
    """The worker is no longer in the pass."""


def _open(link: Link, item: Item) -> Any:
    payload: Any = item.payload
    skip = item.skip
    if isinstance(payload, MicroBatch):
        return payload
    if isinstance(payload, str):
        try:
            [payload] = spool.read(payload)
        except FileNotFoundError:
            raise Interrupted from None
    stripe = link.slots.open(payload) if isinstance(payload, Placed) else payload.open()
    if not skip:
        return stripe
    return (
        stripe[skip:] if isinstance(stripe, list) else nest.transform(lambda _, column: column[skip:], stripe)
    )


class Share:
    def __init__(
        self,
        link: Link,
        form: ColumnSpec,
        pass_id: int,
        totals: Totals | None = None,
        kept_as: int | None = None,
    ) -> None:
        self.id, self.form = pass_id, form
        self.totals, self.kept_as = totals, kept_as
        self.rewindable = not form.as_rows  # Until then every stripe is kept.
        self.waited = 0.0
        self._link = link
        self._fetching = threading.Lock()
        self._head: deque[Any] = deque()
        self._forgotten = self._received = 0
        self._known: dict[str, Any] = {}

    def stripes(self, wanted: Callable[[], bool] = lambda: True) -> Iterator[Any]:
        """From the start. A reader that is no longer `wanted` is interrupted before it takes from another.

        In a stream, a `MicroBatch` follows the stripes of each.
        """
        if self.kept_as:
            yield from self.kept_stripes()
            return
        index = 0
        while True:
            with self._fetching:
                while wanted() and index == self._forgotten + len(self._head):
                    if not self._fetch():
                        return
                if not wanted():
                    raise Interrupted
                stripe = self._head[index - self._forgotten]
                index += 1
                while not self.rewindable and self._forgotten < index:
                    self._head.popleft()
                    self._forgotten += 1
            yield stripe

    def once(self, key: str, find: Callable[[], T]) -> T:
        """For what the workers find out together. One of them may rewind the pass more often than another."""
        found: T = self._known[key] if key in self._known else find()
        if self.rewindable:
            self._known[key] = found
        return found

    def kept_stripes(self) -> Iterator[Any]:
        for item in self._kept():
            self._link.tick()
            yield _open(self._link, item)

    def _kept(self) -> list[Item]:
        assert self.kept_as
        if (items := self._link.feed.kept(self.kept_as)) is None:
            raise Interrupted
        return items

    def wait_until_whole(self) -> int | None:
        """Its rows are then read from the node's files. If they went by place, returns the place of the first."""
        link, began = self._link, time.monotonic()
        with link.starving(self.id):
            answer = link.passes.sealed(link.rank or 0, self.id)
        self.waited += time.monotonic() - began
        if answer is None:
            raise Interrupted
        (self.totals, skip), self.kept_as = answer, self.kept_as or self.id
        return skip

    def _fetch(self) -> bool:
        link = self._link
        if self.totals and self._received == self.totals[link.rank or 0]:
            return False
        began = time.monotonic()
        with link.starving(self.id):
            answer = link.feed.get(self.id, link.slots.give_back())
        self.waited += time.monotonic() - began
        if answer is None:
            raise Interrupted
        items, self.totals = answer
        try:
            self._head += [_open(link, item) for item in items]
        finally:
            link.feed.task_done(self.id)
        self._received += sum(item.rows for item in items)
        link.tick()
        return True
