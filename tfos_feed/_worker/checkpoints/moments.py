"""Turns "every so many seconds" into the same steps on all workers, with nothing added to a step."""

import contextlib
import threading

from tfos_feed._wire.transport import LinkError
from tfos_feed._worker.link import Link


class Moments:
    """When the time is up, each worker holds its count, and they choose the step after the furthest."""

    def __init__(self, link: Link, topic: str, seconds: float) -> None:
        self._link, self._topic, self._seconds = link, topic, seconds
        self._counting = threading.Lock()
        self._steps = 0
        self._chosen: set[int] = set()
        threading.Thread(target=self._choose, name="tfos_feed checkpoint timer", daemon=True).start()

    def is_due_after(self, steps: int) -> bool:
        with self._counting:
            self._steps += steps
            due = {step for step in self._chosen if step <= self._steps}
            self._chosen -= due
            return bool(due)

    def _choose(self) -> None:
        with contextlib.suppress(LinkError):
            self._link.gather(
                self._topic, None
            )  # From here on the timers run together, so nobody waits long.
            while not self._link.closed.wait(self._seconds):
                with self._counting:
                    self._chosen.add(max(self._link.gather(self._topic, self._steps)) + 1)
