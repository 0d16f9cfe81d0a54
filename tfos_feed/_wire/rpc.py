"""`multiprocessing`'s Manager, over our authenticated channel.

The standard library dispatches the calls. What is served lives as long as its server and has a fixed name, so
nothing counts references. Each connection has a thread, so a call may wait as long as it must.
"""

import contextlib
import functools
import math
import multiprocessing
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from multiprocessing import managers
from typing import Any, Protocol, TypeVar, cast

from tfos_feed._core.messages import BEAT, Address
from tfos_feed._wire.transport import Channel, LinkError

T = TypeVar("T")

_SERIALIZER = "tfos_feed"
_CLOSE_SECONDS = 30.0
_thread = threading.local()


class Remote(Protocol):
    """A protocol that derives from this one lists calls. A service derives from the protocols that it answers."""


class Caller:
    """One connection, as a service sees it."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.on_close = contextlib.ExitStack()
        self.is_local = channel.socket.family == socket.AF_UNIX

    def wait(self, condition: threading.Condition, ready: Callable[[], T], seconds: float = math.inf) -> T:
        """Waits with the condition held, for as long as the caller is there. It hears that we are, too."""
        told = began = time.monotonic()
        while not (found := ready()) and (left := began + seconds - time.monotonic()) > 0:
            condition.wait(min(left, BEAT))
            # A caller sends nothing while it waits, so any input is its end.
            if self._channel.has_input():
                raise LinkError("the caller has gone")
            if time.monotonic() - told >= BEAT:
                told = time.monotonic()
                self._channel.keep_alive()
        return found


def caller() -> Caller:
    """Whose call this thread is answering."""
    return cast(Caller, _thread.caller)


class _Listener:
    def __init__(self, address: Iterable[socket.socket], backlog: int) -> None:
        self.address = list(address)
        self._wake, self._waker = socket.socketpair()

    def channels(self) -> Iterable[Channel]:
        """Until `close`."""
        sockets = {sock.fileno(): sock for sock in (self._wake, *self.address)}
        poll = select.poll()
        for number in sockets:
            poll.register(number, select.POLLIN)
        while self._wake not in (ready := [sockets[number] for number, _ in poll.poll()]):
            for listener in ready:
                with contextlib.suppress(OSError):
                    yield Channel(listener.accept()[0], "a caller")
        for sock in sockets.values():
            sock.close()

    def close(self) -> None:
        self._waker.close()


managers.listener_client[_SERIALIZER] = _Listener, Channel.connect  # type: ignore[attr-defined]


class Server(managers.Server):
    """The stock one cannot be closed, and lets a stranger keep it waiting for ever."""

    listener: Any
    authkey: bytes

    def __init__(self, key: bytes, listeners: Iterable[socket.socket], services: Iterable[object]) -> None:
        super().__init__({}, cast(Any, listeners), key, _SERIALIZER)
        for service in services:
            for name, each in service.items() if isinstance(service, Mapping) else [("", service)]:
                for kind in type(each).__mro__:
                    if Remote in kind.__bases__:
                        exposed = {method for method in vars(kind) if not method.startswith("_")}
                        self.id_to_obj[kind.__name__ + name] = each, exposed, {}
        self.stop_event = threading.Event()
        self._threads: dict[Channel, threading.Thread] = {}
        self._accepter = threading.Thread(target=self.accepter, name="tfos_feed accept", daemon=True)
        self._accepter.start()

    def accepter(self) -> None:
        for channel in self.listener.channels():
            self._threads[channel] = thread = threading.Thread(
                target=self.handle_request, args=(channel,), name="tfos_feed caller", daemon=True
            )
            thread.start()

    def handle_request(self, channel: Any) -> None:
        _thread.caller = Caller(channel)
        try:
            with caller().on_close, contextlib.suppress(OSError, EOFError, SystemExit):
                channel.admit(self.authkey)
                self.serve_client(channel)
        finally:
            channel.close()
            del self._threads[channel]

    def close(self) -> None:
        self.listener.close()
        self._accepter.join()
        threads = dict(self._threads)
        for channel in threads:
            channel.interrupt()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in threads.values():
            thread.join(max(deadline - time.monotonic(), 0))


class Manager(managers.BaseManager):
    """A handle on a server. It connects once more only while another call waits, as that of another thread may."""

    def __init__(self, address: Address, key: bytes, silence_timeout: float | None = None) -> None:
        """`silence_timeout` is the longest silence to bear, or None where another process does the watching."""
        # It starts no process, but asking for the default context would fix the program's start method.
        super().__init__(address, key, _SERIALIZER, multiprocessing.get_context("spawn"))
        self._state.value = managers.State.STARTED  # type: ignore[attr-defined]
        self._way = address, key, silence_timeout
        self._idle: list[Channel] = []
        self._pid = os.getpid()
        self._server: Server | None = None

    def serve(self, listeners: Iterable[socket.socket], *services: object) -> None:
        """In threads of this process. Several services of one kind come as a dict by name."""
        self._server = Server(self._way[1], listeners, services)

    def proxy(self, kind: type[T], name: str = "") -> T:
        return cast(T, _Calls(self, kind.__name__, name))

    def connect(self, channel: Channel | None = None) -> None:
        self._idle.append(channel or Channel.connect(*self._way))

    def shutdown(self) -> None:  # type: ignore[override]
        """Closes this handle, and stops the server if it is this handle's."""
        while self._idle:
            self._idle.pop().close()
        if self._server:
            self._server.close()

    def _call(self, request: tuple[Any, ...]) -> Any:
        if self._pid != os.getpid():
            self._idle, self._pid = [], os.getpid()
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = Channel.connect(*self._way)
        try:
            channel.send(request)
            kind, result = channel.recv()
        except BaseException:
            # An interrupted call may leave its answer in the socket.
            channel.close()
            raise
        self._idle.append(channel)
        if kind != "#RETURN":
            raise managers.convert_to_error(kind, result)  # type: ignore[attr-defined]
        return result


class Proxy(managers.BaseProxy):
    _id: str

    def __init__(self, manager: Manager, kind: str, name: str) -> None:
        super().__init__(
            managers.Token(kind, manager.address, kind + name), _SERIALIZER, manager, incref=False
        )
        self._owner = manager

    def _callmethod(self, methodname: str, args: Any = (), kwds: Any = None) -> Any:
        return self._owner._call((self._id, methodname, args, kwds or {}))

    def _incref(self) -> None:
        """After a fork, too, there is nothing to count."""


class _Calls(Proxy):
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._call, name)

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._callmethod(method, args, kwargs)
