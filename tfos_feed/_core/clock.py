"""A clock that stands still while its process does, so that nobody else is blamed for that time."""

import time
from collections.abc import Callable

_PAUSE_SECONDS = 1.0  # It is read several times in this long, unless nothing runs.


class Clock:
    """For one thread at a time."""

    def __init__(self, real: Callable[[], float] = time.monotonic) -> None:
        self._real = real
        self._read = self._now = real()
        self._pauses: list[tuple[float, float]] = []  # When each ended, and its length.

    def now(self) -> float:
        before, self._read = self._read, self._real()
        self._now += min(self._read - before, _PAUSE_SECONDS)
        if self._read - before > _PAUSE_SECONDS:
            self._pauses = [*self._pauses[-20:], (self._now, self._read - before)]
        return self._now

    def longest_pause(self, since: float) -> float:
        return max((length for ended, length in self._pauses if ended >= since), default=0.0)
