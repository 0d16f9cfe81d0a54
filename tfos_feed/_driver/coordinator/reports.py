"""What workers report to the driver, and the driver's word to stop."""

import threading
from collections import deque
from dataclasses import dataclass, field

from tfos_feed._driver.coordinator.state import Hub
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import Peer, remote


@dataclass
class Report:
    node: str
    values: Payload
    handled: threading.Event = field(default_factory=threading.Event)


class Reports:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._epochs_reported: dict[int, int] = {}  # By rank, for the workers inside `fit` with our callback.
        self._with_callback: set[int] = set()
        self.pending: deque[Report] = deque(maxlen=10_000)
        self.listening = False
        self.stop = False

    @remote
    def report(self, peer: Peer, name: str, values: Payload) -> bool:
        """Whether the driver has asked to stop."""
        with self._hub.changed:
            if not self.stop:
                self.pending.append(report := Report(name, values))
                self._hub.changed.notify_all()
                peer.wait(self._hub.changed, lambda: report.handled.is_set() or not self.listening)
            return self.stop

    @remote
    def fitting(self, peer: Peer, rank: int, inside: bool) -> None:
        with self._hub.changed:
            if inside:
                self._epochs_reported[rank] = 0
                self._with_callback.add(rank)
            else:
                self._epochs_reported.pop(rank, None)
            self._hub.changed.notify_all()

    @remote
    def epoch_reported(self, peer: Peer, rank: int, count: int) -> bool:
        """Waits for the others' reports of this epoch, and says whether all of them can and should stop."""
        reported = self._epochs_reported
        with self._hub.changed:
            reported[rank] = count
            self._hub.changed.notify_all()
            peer.wait(self._hub.changed, lambda: min(reported.values()) >= count)
            return self.stop and len(self._with_callback) == self._hub.options.workers
