"""Inference: lends each free worker to one feeder at a time."""

from dataclasses import dataclass

from tfos_feed._driver import exceptions
from tfos_feed._driver.coordinator.state import Node, State
from tfos_feed._wire import calls
from tfos_feed._wire.rpc import Caller, caller
from tfos_feed.errors import ClusterError, DataError

_CAUSE_SECONDS = 5.0


@dataclass(frozen=True)
class Lease:
    node: Node
    feed_timeout: float
    since: float


class Leases(calls.Leases):
    def __init__(self, state: State) -> None:
        self._state = state
        self.active: dict[Caller, Lease] = {}
        self._feeders: set[Caller] = set()
        self.in_use = False  # Then the port stays open after a failure, to tell retried tasks the cause.
        self._last_lent: dict[str, float] = {}

    def lease(self, feed_timeout: float) -> int:
        state = self._state

        def free() -> list[Node]:
            self._raise_cause()
            able = [node for node in state.workers if not (node.returned or node.worker.terminated)]
            if not able:
                raise DataError(
                    "There are rows to score, but every worker has returned or terminated its feed. Keep "
                    "calling next_batch until feed.should_stop()."
                )
            return [node for node in able if all(node is not each.node for each in self.active.values())]

        with state.changed:
            if caller() not in self._feeders:
                self._feeders.add(caller())
                caller().on_close.callback(self._feeders.discard, caller())
                caller().on_close.callback(self.end_lease)
            caller().wait(state.changed, free)
            node = min(free(), key=lambda node: self._last_lent.get(node.name, 0.0))
            self._last_lent[node.name] = now = state.now()
            self.active[caller()] = Lease(node, feed_timeout, now)
            return state.workers.index(node)

    def end_lease(self) -> None:
        with self._state.changed:
            self.active.pop(caller(), None)
            self._state.changed.notify_all()

    def raise_cause(self) -> None:
        with self._state.changed:
            self._state.wait(lambda: self._state.cause, _CAUSE_SECONDS)
            self._raise_cause()

    def _raise_cause(self) -> None:
        if self._state.cause:
            raise ClusterError(exceptions.for_tasks(self._state.cause))
