"""Stops all workers at the same step, when the driver asks them to stop."""

import threading
from collections.abc import Callable

Position = tuple[int, int]  # A pass, and how many of its steps have been handed out.


class Gate:
    """Each worker stands still, all agree on the furthest position among them, and the others catch up."""

    def __init__(self, agree: Callable[[Position], Position]) -> None:
        self._agree = agree
        self._changed = threading.Condition()
        self._position: Position = (0, 0)
        self._halted = False
        self._limit: Position | None = None

    @property
    def reached(self) -> bool:
        return self._limit is not None and self._position >= self._limit

    def allows(self, position: Position) -> bool:
        with self._changed:
            if self._halted:
                self._changed.wait_for(lambda: self._limit)
                if self._limit and position > self._limit:
                    self._position = self._limit
                    return False
            self._position = position
            return True

    def halt(self) -> None:
        """Returns when the workers have agreed."""
        with self._changed:
            if self._halted:
                self._changed.wait_for(lambda: self._limit)
                return
            self._halted = True
        limit = self._agree(self._position)
        with self._changed:
            self._limit = limit
            self._changed.notify_all()
