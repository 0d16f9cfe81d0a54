"""Inference: lends each free worker to one feeder at a time."""

import time
from dataclasses import dataclass

from tfos_feed._driver import exceptions
from tfos_feed._driver.coordinator.state import Hub, Node
from tfos_feed._wire.rpc import Peer, remote
from tfos_feed.errors import ClusterError, DataError

_CAUSE_SECONDS = 5.0


@dataclass(frozen=True)
class Lease:
    node: Node
    feed_timeout: float
    since: float


class Leases:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.active: dict[Peer, Lease] = {}
        self.in_use = False  # Then the port stays open after a failure, to tell retried tasks the cause.
        self._last_lent: dict[str, float] = {}

    @remote
    def lease(self, peer: Peer, feed_timeout: float) -> int | None:
        """The rank of a free worker."""
        hub = self._hub

        def free() -> list[Node]:
            self._raise_cause()
            able = [node for node in hub.workers if not (node.returned or node.worker.terminated)]
            if not able:
                raise DataError(
                    "There are rows to score, but every worker has returned or terminated its feed. Keep "
                    "calling next_batch until feed.should_stop()."
                )
            return [node for node in able if all(node is not each.node for each in self.active.values())]

        with hub.changed:
            if peer.state is None:
                peer.state = "feeder"
                peer.on_close.callback(self.end_lease, peer)
            peer.wait(hub.changed, free)
            node = min(free(), key=lambda node: self._last_lent.get(node.name, 0.0))
            self._last_lent[node.name] = now = time.monotonic()
            self.active[peer] = Lease(node, feed_timeout, now)
            return node.role.rank

    @remote
    def end_lease(self, peer: Peer) -> None:
        with self._hub.changed:
            self.active.pop(peer, None)
            self._hub.changed.notify_all()

    @remote
    def raise_cause(self, peer: Peer) -> None:
        """For a feeder that has lost a node, so that its task fails with the reason."""
        with self._hub.changed:
            self._hub.wait(lambda: self._hub.cause, _CAUSE_SECONDS)
            self._raise_cause()

    def _raise_cause(self) -> None:
        if self._hub.cause:
            raise ClusterError(exceptions.for_tasks(self._hub.cause))
