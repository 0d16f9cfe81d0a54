"""Calls over a channel. A server gives each connection a thread, so a call may wait as long as it must."""

import contextlib
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from tfos_feed._core.messages import BEAT, Address
from tfos_feed._wire.transport import Channel, LinkError

F = TypeVar("F", bound=Callable[..., Any])


def remote(method: F) -> F:
    """Marks a method that peers may call. It gets the `Peer` as its first argument."""
    method.is_remote = True  # type: ignore[attr-defined]
    return method


class Peer:
    """The caller, as a remote method sees it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.on_close = contextlib.ExitStack()
        self.state: Any = None
        self.is_local = channel.socket.family == socket.AF_UNIX
        self.send_descriptor = channel.send_descriptor

    def wait(self, condition: threading.Condition, ready: Callable[[], object]) -> None:
        """Waits with the condition held, for as long as the caller is there. It hears that we are, too."""
        checked = time.monotonic()
        while not ready():
            condition.wait(BEAT)
            if time.monotonic() - checked >= BEAT:
                checked = time.monotonic()
                # A caller sends nothing while it waits, so any input is its end.
                if self._channel.has_input():
                    raise LinkError("the caller has gone")
                # A caller that is not reading must not block us, as we hold the lock.
                if self._channel.has_room():
                    self._channel.send(("waiting", None))


class Server:
    def __init__(self, key: bytes, listeners: Iterable[socket.socket], *services: object) -> None:
        self._key = key
        self._listeners = list(listeners)
        self._methods = {
            name: getattr(service, name)
            for service in services
            for name in dir(type(service))
            if getattr(getattr(type(service), name), "is_remote", False)
        }
        self._peers: dict[Channel, threading.Thread] = {}
        self._wake, self._waker = socket.socketpair()
        self._acceptor = threading.Thread(target=self._accept, name="tfos_feed accept", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._waker.close()
        self._acceptor.join()
        peers = dict(self._peers)
        for channel in peers:
            channel.interrupt()
        deadline = time.monotonic() + 30
        for thread in peers.values():
            thread.join(max(deadline - time.monotonic(), 0))

    def _accept(self) -> None:
        sockets = {sock.fileno(): sock for sock in (self._wake, *self._listeners)}
        poll = select.poll()
        for number in sockets:
            poll.register(number, select.POLLIN)
        while self._wake not in (ready := [sockets[number] for number, _ in poll.poll()]):
            for listener in ready:
                with contextlib.suppress(OSError):
                    channel = Channel(listener.accept()[0], "a caller")
                    self._peers[channel] = thread = threading.Thread(
                        target=self._serve, args=(channel,), name="tfos_feed peer", daemon=True
                    )
                    thread.start()
        for sock in sockets.values():
            sock.close()

    def _serve(self, channel: Channel) -> None:
        peer = Peer(channel)
        try:
            with peer.on_close, contextlib.suppress(OSError, EOFError):
                channel.admit(self._key)
                while True:
                    channel.send(self._answer(peer, *channel.receive()))
        finally:
            channel.close()
            del self._peers[channel]

    def _answer(self, peer: Peer, name: str, args: tuple[Any, ...]) -> tuple[str, Any]:
        try:
            return "returned", self._methods[name](peer, *args)
        except LinkError:
            raise
        except Exception as error:
            return "raised", error


class Client:
    """One connection. `ask` and `answer` let a caller keep several servers busy at once."""

    def __init__(self, address: Address, key: bytes, patience: float | None) -> None:
        self.channel = Channel.connect(address, key, patience)

    def ask(self, name: str, *args: Any) -> None:
        self.channel.send((name, args))

    def answer(self) -> Any:
        while True:
            outcome, value = self.channel.receive()
            if outcome == "returned":
                return value
            if outcome == "raised":
                raise value

    def call(self, name: str, *args: Any) -> Any:
        self.ask(name, *args)
        return self.answer()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()


class Pool:
    """Connections to one server, so that any thread may call while another waits."""

    def __init__(self, address: Address, key: bytes, patience: float | None = None) -> None:
        self.address, self.key, self._patience = address, key, patience
        self._idle: list[Client] = []
        self._pid = os.getpid()

    def connect(self) -> Client:
        return Client(self.address, self.key, self._patience)

    def call(self, name: str, *args: Any) -> Any:
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        try:
            client = self._idle.pop()
        except IndexError:
            client = self.connect()
        try:
            value = client.call(name, *args)
        except BaseException:
            # An interrupted call may leave its answer in the socket.
            client.channel.close()
            raise
        self._idle.append(client)
        return value

    def close(self) -> None:
        while self._idle:
            self._idle.pop().channel.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self.address, self.key, self._patience)
