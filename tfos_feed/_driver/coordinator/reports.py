"""What workers report to the driver, and the driver's word to stop."""

import threading
from collections import deque
from dataclasses import dataclass, field

from tfos_feed._driver.coordinator.state import State
from tfos_feed._wire import calls
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import caller


@dataclass
class Report:
    node: str
    values: Payload
    handled: threading.Event = field(default_factory=threading.Event)


class Reports(calls.Reports):
    def __init__(self, state: State) -> None:
        self._state = state
        self._epochs_reported: dict[int, int] = {}  # By rank, for the workers inside `fit` with our callback.
        self._with_callback: set[int] = set()
        self.pending: deque[Report] = deque(maxlen=10_000)
        self.listening = self.being_handled = self.has_any = False
        self.stop = False
        self.interrupted = False  # The feed ends as for `stop`, but the training has not run its course.

    def report(self, name: str, values: Payload) -> bool:
        with self._state.changed:
            self.has_any = True
            if not self.stop:
                self.pending.append(report := Report(name, values))
                self._state.changed.notify_all()
                caller().wait(self._state.changed, lambda: report.handled.is_set() or not self.listening)
            return self.stop

    def fitting(self, rank: int, inside: bool) -> None:
        with self._state.changed:
            if inside:
                self._epochs_reported[rank] = 0
                self._with_callback.add(rank)
            else:
                self._epochs_reported.pop(rank, None)
            self._state.changed.notify_all()

    def epoch_reported(self, rank: int, count: int) -> bool:
        reported = self._epochs_reported
        with self._state.changed:
            reported[rank] = count
            self._state.changed.notify_all()
            caller().wait(self._state.changed, lambda: min(reported.values()) >= count)
            return self.stop and len(self._with_callback) == self._state.options.workers
