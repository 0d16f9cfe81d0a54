"""Where workers exchange values with each other."""

from typing import Any

from tfos_feed._driver.coordinator.state import Hub
from tfos_feed._wire.rpc import Peer, remote


class Gathers:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._gathering: dict[Any, dict[int, Any]] = {}

    @remote
    def gather(self, peer: Peer, key: Any, rank: int, value: Any) -> dict[int, Any]:
        """Every worker's value by rank, but for the workers that have returned."""
        hub = self._hub
        with hub.changed:
            values = self._gathering.setdefault(key, {})
            values[rank] = value
            hub.changed.notify_all()
            peer.wait(hub.changed, lambda: all(n.returned or n.role.rank in values for n in hub.workers))
            self._gathering.pop(key, None)
            return values
