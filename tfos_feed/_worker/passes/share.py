"""A worker's share of one pass, stripe by stripe: from its node's queue, or from a spool."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from tfos_feed._core import nest
from tfos_feed._core.messages import Form
from tfos_feed._wire import spool
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.shared_memory import Placed
from tfos_feed._worker.link import Link


class Interrupted(Exception):
    """The worker is no longer in the pass."""


def _open(link: Link, skip: int, payload: Payload | Placed) -> Any:
    if isinstance(payload, Placed):
        stripe = payload.open(link.shared_memory)
        link.node.call("give_back", payload.slot)
    else:
        stripe = payload.open()
    if not skip:
        return stripe
    return (
        stripe[skip:] if isinstance(stripe, list) else nest.transform(lambda _, column: column[skip:], stripe)
    )


class Share:
    def __init__(
        self, link: Link, form: Form, pass_id: int, totals: Any = None, spooled: int | None = None
    ) -> None:
        self.id, self.form = pass_id, form
        self.totals: tuple[int, ...] | None = totals
        self.spool = None if spooled is None else spool.path(link.setup.folder, spooled)
        self.rewindable = not form.as_rows  # Until then every stripe is kept.
        self.waited = 0.0
        self._link = link
        self._fetching = threading.Lock()
        self._kept: deque[Any] = deque()
        self._forgotten = self._received = 0

    def stripes(self, wanted: Callable[[], bool] = lambda: True) -> Iterator[Any]:
        """From the start. A reader that is no longer `wanted` is interrupted before it takes from another."""
        if self.spool:
            for skip, payload in spool.read(self.spool):
                self._link.tick()
                yield _open(self._link, skip, payload)
            return
        index = 0
        while True:
            with self._fetching:
                while wanted() and index == self._forgotten + len(self._kept):
                    if not self._fetch():
                        return
                if not wanted():
                    raise Interrupted
                stripe = self._kept[index - self._forgotten]
                index += 1
                while not self.rewindable and self._forgotten < index:
                    self._kept.popleft()
                    self._forgotten += 1
            yield stripe

    def _fetch(self) -> bool:
        link = self._link
        if self.totals and self._received == self.totals[link.rank or 0]:
            return False
        began = time.monotonic()
        with link.starving():
            answer = link.node.call("take", self.id)
        self.waited += time.monotonic() - began
        if answer is None:
            raise Interrupted
        taken, self.totals = answer
        for skip, payload in taken:
            self._kept.append(stripe := _open(link, skip, payload))
            self._received += len(stripe if isinstance(stripe, list) else next(nest.leaves(stripe))[1])
        link.tick()
        return True
