"""A port on the host of Spark's driver, whose callers are passed on to a port of this process.

Only bytes are passed. Callers prove the cluster's key to the coordinator itself, and the agent never learns it.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from tfos_feed._spark import ports
from tfos_feed._spark.connect import agents
from tfos_feed._spark.connect.link import in_time
from tfos_feed._wire.junction import Junction

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_LAST_ANSWERS_SECONDS = 1.0


class RelayedPort(ports.Port):
    def __init__(self, session: SparkSession, settings: dict[str, str], keep_warm: float) -> None:
        with contextlib.ExitStack() as on_failure:
            self._link = on_failure.enter_context(agents.using(session, idle=0, warm=keep_warm))
            own = ports.on_loopback()
            on_failure.callback(own.listener.close)
            address = self._link.agent.open_port(settings, ports.Wish.from_environment())
            self._on_close = on_failure.pop_all()
        super().__init__(own.listener, address, self._link.lifeline)
        self._number = address[1]
        self._junction = Junction(lambda: socket.create_connection(own.address))
        self._closing, self._is_closed = threading.Lock(), False
        self._sender = self._start(self._send)
        self._start(self._receive)

    @property
    def problem(self) -> str | None:
        if self._link.problem:
            self._junction.close()
        return self._link.problem

    def close(self) -> None:
        with self._closing, self._on_close:
            if not self._is_closed:
                self._is_closed = True
                self._junction.wait_until_quiet(_LAST_ANSWERS_SECONDS)
                self._junction.close()
                if not self._link.problem:
                    in_time(self._sender.join)

    def _start(self, pump: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            try:
                pump()
            except OSError as error:
                if not self._is_closed:
                    self._link.has_failed(error)
                self._junction.close()

        thread = threading.Thread(target=run, name="tfos_feed relay", daemon=True)
        thread.start()
        return thread

    def _receive(self) -> None:
        while not self._is_closed:
            self._junction.give(self._link.agent.take(self._number))

    def _send(self) -> None:
        while (pieces := self._junction.take(60)) is not None:
            if pieces:
                self._link.agent.give(self._number, pieces)
        self._link.agent.close_port(self._number)
