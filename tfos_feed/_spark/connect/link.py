"""A client's line to one agent, from its start to its end."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import pickle
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from pyspark.errors import PySparkException

from tfos_feed._core import options
from tfos_feed._core.log import log
from tfos_feed._core.messages import Address, Lifeline
from tfos_feed._spark.connect import on_server
from tfos_feed._spark.connect.agent.calls import Agent, Order, Started, call_once
from tfos_feed._spark.ports import Wish
from tfos_feed._version import VERSION
from tfos_feed._wire.rpc import Manager
from tfos_feed._wire.transport import Channel, LinkError
from tfos_feed.errors import StartupError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_PROBE_SECONDS = 1.0
_CALL_SECONDS = 600.0  # A rename on an object store is a copy.
_STOP_SECONDS = 5.0
_MARGIN_SECONDS = 2.0  # Nodes give up on a silent driver before the agent does, so that they can say why.


class Link:
    def __init__(self, session: SparkSession) -> None:
        self._session = session
        name, key = f"tfos_feed-agent-{secrets.token_hex(8)}", secrets.token_bytes(32)
        self._order = Order(name, key, session.conf.getAll, Wish.from_environment(), _silence_timeout())
        self._started = _start(session, self._order)
        self.lifeline = Lifeline(self._started.address, key)
        self._problem: str | None = None
        self._ended = threading.Event()
        self._asked_at: float | None = None  # Of the ping that is under way.
        self._managers: list[Manager] = []
        self.agent = self._direct() or cast(Agent, _ThroughSpark(session, self._started.local, key))
        log.debug("The agent is reached %s.", "directly" if self._managers else "through Spark")
        for keep in self._keep_the_agent, self._keep_the_session:
            threading.Thread(target=keep, name="tfos_feed link", daemon=True).start()

    @property
    def problem(self) -> str | None:
        """pyspark goes on trying for minutes, so the lack of an answer has to count too."""
        asked_at = self._asked_at
        if asked_at and time.monotonic() - asked_at > _silence_timeout():
            self.has_failed(f"it has not answered for {_silence_timeout():.0f} s")
        return self._problem

    def has_failed(self, why: object) -> None:
        self._problem = self._problem or (
            "The connection to the Spark Connect server, or to our process beside it, is lost: "
            f"{str(why).strip().partition(chr(10))[0]}."
        )

    def end(self) -> None:
        if not self._ended.is_set():
            self._ended.set()
            in_time(self._stop)

    def _direct(self) -> Agent | None:
        """Over a socket, on its own host or by the server's name. Its address may be another host's, out here."""
        key, local = self._order.key, self._started.local
        named = self._session.client.host, self._started.address[1]
        addresses: list[Address] = [local, named] if isinstance(local, str) else [named]
        for address in addresses:
            with contextlib.suppress(LinkError):
                Channel.connect(address, key, _PROBE_SECONDS).close()
                self._managers = [Manager(address, key, _CALL_SECONDS) for _ in range(2)]
                self._managers[0].proxy(Agent).attach()
                return self._managers[1].proxy(Agent)
        return None

    def _ticks(self) -> Iterator[None]:
        while not (self._problem or self._ended.wait(min(_silence_timeout() / 4, 5))):
            yield

    def _keep_the_session(self) -> None:
        """The server ends one that looks idle, as it does in epochs that need no job."""
        for _ in self._ticks():
            with contextlib.suppress(Exception):  # The session may be going down.
                self._session.conf.get("spark.sql.session.timeZone")

    def _keep_the_agent(self) -> None:
        for _ in self._ticks():
            self._asked_at = time.monotonic()
            try:
                self.agent.ping(_silence_timeout())
            except OSError as error:
                self.has_failed(error)
            self._asked_at = None

    def _stop(self) -> None:
        with contextlib.suppress(OSError):
            self.agent.stop()
        if self._session.client.is_closed and not self._managers:
            with contextlib.suppress(PySparkException), _another_session(self._session) as session:
                on_server.run(session, _terminating(self._started.pid, self._order.name))
        for manager in self._managers:
            manager.shutdown()


def in_time(action: Callable[[], object]) -> None:
    """For the last words to a server that may be gone."""
    thread = threading.Thread(target=action, name="tfos_feed link", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # From Python 3.12 on, none starts while the program exits.
        action()
    else:
        thread.join(_STOP_SECONDS)


def _silence_timeout() -> float:
    return options.heartbeat_timeout(os.environ) + _MARGIN_SECONDS


def _start(session: SparkSession, order: Order) -> Started:
    version, pickled = VERSION, pickle.dumps(order)

    # Nested, so that it travels by value and can speak up where the package is missing or different.
    def start() -> Started | str:
        import socket
        import sys

        where = f"The Spark Connect server on {socket.gethostname()} ({sys.executable})"
        try:
            from tfos_feed._version import VERSION as theirs

            if theirs != version:
                return f"{where} has tfos_feed version {theirs}, and the client has {version}."
            from tfos_feed._spark.connect.agent import main
        except ImportError as error:
            return f"{where} cannot import tfos_feed: {error}. Install it there, and on the executors."
        return main.start(pickle.loads(pickled))

    try:
        started = on_server.run(session, start)
    except PySparkException as error:
        said = str(error).partition("JVM stacktrace")[0].strip()
        raise StartupError(
            f"The Spark Connect server did not run our Python code. It has to allow Python UDTFs, and to have this "
            f"client's minor version of Python. It said: {said}"
        ) from None
    if isinstance(started, str):
        raise StartupError(started)
    return started


class _ThroughSpark:
    """An agent's calls, for a client that can reach nothing but the server's own port."""

    def __init__(self, session: SparkSession, local: Address, key: bytes) -> None:
        self._session, self._local, self._key = session, local, key
        self._idle_lines: list[str] = []
        self._numbers = itertools.count()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            line = self._idle_lines.pop()
        except IndexError:
            line = secrets.token_hex(8)
        call = partial(call_once, self._local, self._key, line, next(self._numbers), method, arguments)
        try:
            answer = on_server.run(self._session, call)
        except PySparkException as error:
            raise LinkError(str(error)) from None
        self._idle_lines.append(line)
        return answer


@contextlib.contextmanager
def _another_session(stopped: Any) -> Iterator[SparkSession]:
    """With the same server."""
    builder = copy.copy(stopped.client._builder)
    builder._params = {name: value for name, value in builder._params.items() if name != "session_id"}
    session = type(stopped)(builder)
    try:
        yield session
    finally:
        session.client.release_session()
        session.client.close()


def _terminating(pid: int, name: str) -> Callable[[], None]:
    # Nested, as our package may have been there only for the session that has stopped.
    def terminate() -> None:
        import psutil

        with contextlib.suppress(psutil.Error):
            if name in (agent := psutil.Process(pid)).cmdline():
                agent.terminate()

    return terminate
