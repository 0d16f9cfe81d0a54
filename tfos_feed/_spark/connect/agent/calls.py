"""What a client and its agent say to each other."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from tfos_feed._core.messages import Address
from tfos_feed._spark.ports import Wish
from tfos_feed._wire.junction import Piece
from tfos_feed._wire.rpc import Manager, Remote


@dataclass(frozen=True)
class Order:
    """How a client wants its agent."""

    name: str  # Random. It is on the agent's command line.
    key: bytes = field(repr=False)
    settings: dict[str, str] = field(repr=False)  # The session's.
    wish: Wish
    silence_timeout: float


class Started(NamedTuple):
    pid: int
    local: Address  # On the agent's own host.
    address: tuple[str, int]  # In the cluster.


class Agent(Remote, Protocol):
    # Its life.

    def attach(self) -> None:
        """The agent ends when this connection does."""

    def ping(self, silence_timeout: float) -> None:
        """The agent ends if the next one does not come within so many seconds."""

    def stop(self) -> None:
        """It never answers."""

    def once(self, line: str, number: int, method: str, arguments: tuple[Any, ...]) -> Any:
        """Another call, which Spark may deliver twice. The calls of one line come one after another."""

    # Ports, by their numbers.

    def open_port(self, settings: dict[str, str], wish: Wish) -> tuple[str, int]: ...

    def take(self, port: int) -> list[Piece]:
        """What its callers have sent. It waits a little for some."""

    def give(self, port: int, pieces: list[Piece]) -> None: ...

    def close_port(self, port: int) -> None: ...

    # Files. `settings` are the session's, as they are now.

    def storage(self, settings: dict[str, str], name: str, *arguments: str) -> Any:
        """A property or a method of `Storage`. Of `resolve`, only the path."""

    def files(self, settings: dict[str, str], method: str, path: str, *more: str) -> Any:
        """A method of `LocalFiles`."""

    def open_file(self, settings: dict[str, str], path: str, to_write: bool) -> int:
        """Its handle."""

    def write(self, handle: int, data: bytes) -> None: ...

    def read(self, handle: int) -> bytes:
        """The next piece, or nothing at the end."""

    def close_file(self, handle: int) -> None: ...


def call_once(
    local: Address, key: bytes, line: str, number: int, method: str, arguments: tuple[Any, ...]
) -> Any:
    """In one of Spark's Python workers, on a client's behalf."""
    with Manager(local, key) as manager:
        return manager.proxy(Agent).once(line, number, method, arguments)
