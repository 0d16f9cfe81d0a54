"""The agent's start and end, and its answers."""

import collections
import contextlib
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil

from tfos_feed._core.messages import Address
from tfos_feed._host import executor
from tfos_feed._spark import ports
from tfos_feed._spark.connect.agent import calls
from tfos_feed._spark.connect.agent.storage import ServerStorage
from tfos_feed._spark.settings import Settings
from tfos_feed._wire import transport
from tfos_feed._wire.junction import Junction, Piece
from tfos_feed._wire.rpc import Manager, caller
from tfos_feed.errors import StartupError

_COMMAND = "from tfos_feed._spark.connect.agent.main import main; main()"
_LOOK_SECONDS = 0.2
_TAKE_SECONDS = 1.0


def start(order: calls.Order) -> calls.Started:
    """In one of Spark's Python workers. Its sockets listen from now on, so nobody has to wait for it."""
    server = executor.current().pid
    if server is None:
        raise StartupError("The Spark Connect server runs Python where its own process is out of sight.")
    with contextlib.ExitStack() as stack:
        port = ports.on_sparks_driver(Settings(order.settings.get), order.wish)
        listeners = [stack.enter_context(port.listener)]
        local: Address = port.address
        if sys.platform == "linux":
            local = f"\0{order.name}"
            listeners.append(stack.enter_context(transport.bind_local(local)))
        descriptors = [each.fileno() for each in listeners]
        started = subprocess.run(
            [sys.executable, "-c", _COMMAND, order.name],
            input=pickle.dumps((order, server, descriptors)),
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pass_fds=descriptors,
            start_new_session=True,
            check=True,
        )
    return calls.Started(int(started.stdout.split()[-1]), local, port.address)


def main() -> None:
    order, server_pid, descriptors = pickle.load(sys.stdin.buffer)
    if pid := os.fork():
        print(pid, flush=True)
        os._exit(0)
    os.dup2(2, 1)
    server = psutil.Process(server_pid)
    os.chdir(server.cwd())
    agent = _Agent(ServerStorage(server), order.silence_timeout)
    signal.signal(signal.SIGTERM, lambda *_: agent.stop())
    Manager("", order.key).serve([socket.socket(fileno=each) for each in descriptors], agent)
    while executor.lives(server) and time.monotonic() < agent.deadline:
        time.sleep(_LOOK_SECONDS)
    agent.stop()


@dataclass
class _Line:
    lock: threading.Lock = field(default_factory=threading.Lock)
    number: int = -1
    answer: Any = None
    error: Exception | None = None


class _Relay:
    """A port, whose callers the client answers."""

    def __init__(self, listener: socket.socket) -> None:
        self.junction, self._listener = Junction(), listener
        self._is_closed = False
        listener.settimeout(_LOOK_SECONDS)
        self._accepter = threading.Thread(target=self._accept, daemon=True)
        self._accepter.start()

    def _accept(self) -> None:
        with self._listener:
            while not self._is_closed:
                with contextlib.suppress(OSError):
                    self.junction.accept(self._listener.accept()[0])

    def close(self) -> None:
        self._is_closed = True
        self.junction.close()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # On Linux, that spares the wait.
        self._accepter.join()


class _Agent(calls.Agent):
    def __init__(self, storage: ServerStorage, silence_timeout: float) -> None:
        self._storage = storage
        self._lines: dict[str, _Line] = collections.defaultdict(_Line)
        self._relays: dict[int, _Relay] = {}
        self._handles = itertools.count()
        self._open_files: dict[int, tuple[contextlib.ExitStack, Callable[..., Any]]] = {}
        self.ping(silence_timeout)

    def attach(self) -> None:
        caller().on_close.callback(self.stop)

    def ping(self, silence_timeout: float) -> None:
        self.deadline = time.monotonic() + silence_timeout

    def stop(self) -> None:
        try:
            self._storage.close()
        finally:
            os._exit(0)

    def once(self, line: str, number: int, method: str, arguments: tuple[Any, ...]) -> Any:
        last = self._lines[line]
        with last.lock:
            if number > last.number:
                last.number, last.answer, last.error = number, None, None
                try:
                    last.answer = getattr(self, method)(*arguments)
                except Exception as error:
                    last.error = error
            if last.error:
                raise last.error
            return last.answer

    def open_port(self, settings: dict[str, str], wish: ports.Wish) -> tuple[str, int]:
        port = ports.on_sparks_driver(Settings(settings.get), wish)
        self._relays[port.address[1]] = _Relay(port.listener)
        return port.address

    def take(self, port: int) -> list[Piece]:
        relay = self._relays.get(port)
        return (relay and relay.junction.take(_TAKE_SECONDS)) or []

    def give(self, port: int, pieces: list[Piece]) -> None:
        self._relays[port].junction.give(pieces)

    def close_port(self, port: int) -> None:
        self._relays.pop(port).close()

    def storage(self, settings: dict[str, str], name: str, *arguments: str) -> Any:
        found = getattr(self._storage.under(settings), name)
        if name == "resolve":
            return found(*arguments)[1]
        return found(*arguments) if arguments else found

    def files(self, settings: dict[str, str], method: str, path: str, *more: str) -> Any:
        files, _ = self._storage.under(settings).resolve(path)
        return getattr(files, method)(path, *more)

    def open_file(self, settings: dict[str, str], path: str, to_write: bool) -> int:
        files, _ = self._storage.under(settings).resolve(path)
        stack, handle = contextlib.ExitStack(), next(self._handles)
        if to_write:
            self._open_files[handle] = stack, stack.enter_context(files.writer(path))
        else:
            pieces = files.read(path)
            self._open_files[handle] = stack, lambda: next(pieces, b"")
        return handle

    def write(self, handle: int, data: bytes) -> None:
        self._open_files[handle][1](data)

    def read(self, handle: int) -> bytes:
        return bytes(self._open_files[handle][1]())

    def close_file(self, handle: int) -> None:
        self._open_files.pop(handle)[0].close()
