"""Where workers exchange values with each other."""

from typing import Any

from tfos_feed._driver.coordinator.state import State
from tfos_feed._wire import calls
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import caller


class Gathers(calls.Gathers):
    def __init__(self, state: State) -> None:
        self._state = state
        self._gathering: dict[Any, dict[int, Payload]] = {}

    def gather(self, key: Any, rank: int, value: Payload) -> dict[int, Payload]:
        state = self._state
        with state.changed:
            values = self._gathering.setdefault(key, {})
            values[rank] = value
            state.changed.notify_all()
            caller().wait(
                state.changed, lambda: all(n.returned or n.role.rank in values for n in state.workers)
            )
            self._gathering.pop(key, None)
            return values
