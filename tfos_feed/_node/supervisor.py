"""A node's main loop: beat, take the coordinator's orders, and watch the worker and the executor."""

import contextlib
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import psutil

from tfos_feed._core.failures import Failure
from tfos_feed._core.messages import BEAT, Address
from tfos_feed._core.options import port_range
from tfos_feed._node.launch import CONNECT_SECONDS, Setup
from tfos_feed._node.manager import NodeManager
from tfos_feed._node.output import Output
from tfos_feed._node.process import WorkerProcess
from tfos_feed._node.shared_memory import Lender
from tfos_feed._node.tensorboard import TensorBoard
from tfos_feed._wire import transport
from tfos_feed._wire.rpc import Client, Pool, Server
from tfos_feed.errors import DataError


class Supervisor:
    def __init__(self, setup: Setup, control: Client, folder: str, pulse: int) -> None:
        self._setup, self._control, self._folder, self._pulse = setup, control, folder, pulse
        self._settings, self._name = setup.settings, setup.role.name
        self._events = Pool(self._settings.coordinator, self._settings.key, self._settings.patience)
        self._executor = psutil.Process(setup.executor_pid) if setup.executor_pid else None
        self._lender = Lender(self._settings.stripe_bytes, self._settings.queue_bytes)
        self._manager = NodeManager(
            setup.role.rank, self._settings.queues, self._settings.queue_bytes, folder, self._lender
        )
        self._output = Output(self._name, self._settings.shares_console)
        self._worker = WorkerProcess(setup, folder, self._output)
        self._board: TensorBoard | None = None
        self._stopped = False

    def run(self) -> None:
        threading.Thread(target=self._keep_pulse, daemon=True).start()
        try:
            self._register()
            answer = "registered"
        except (OSError, ValueError, ImportError) as error:
            answer, self._stopped = str(error), True
        with contextlib.suppress(OSError):
            os.write(1, answer.encode())
        os.dup2(2, 1)
        # With the coordinator gone there is nobody to tell, and the keeper ends the rest.
        with contextlib.suppress(transport.LinkError):
            while not self._stopped and self._executor_lives():
                for order in self._control.call("beat", self._manager.status(), self._output.drain()):
                    self._obey(order.name, order.args)
            if self._stopped and answer == "registered":
                self._control.call("output", self._output.drain(last=True))

    def _register(self) -> None:
        host = self._setup.host
        listeners = [self._bind(host, "TFOS_NODE_PORT")]
        address = (host, listeners[0].getsockname()[1])
        self._local: Address = address
        if sys.platform == "linux":
            self._local = f"\0tfos_feed-{secrets.token_hex(8)}"
            listeners.append(socket.socket(socket.AF_UNIX))
            listeners[1].bind(self._local)
            listeners[1].listen(socket.SOMAXCONN)
        services = self._manager, self._manager.queues, self._manager.scoring, self._lender
        Server(self._settings.key, listeners, *services)
        self._tf_socket = self._bind(host, "TENSORFLOW_PORT")
        if self._settings.tensorboard and self._setup.role.rank == 0:
            log_dir = self._settings.log_dir or os.path.join(self._folder, "tensorboard")
            self._board = TensorBoard(self._bind(host, "TENSORBOARD_PORT"), log_dir, self._folder)
        self._worker.stage_broadcasts()
        ports = self._tf_socket.getsockname()[1], self._board.port if self._board else 0
        self._control.call("register", self._setup.role, address, self._local, *ports, os.getpid())

    def _bind(self, host: str, setting: str) -> socket.socket:
        text = os.environ.get(setting) or self._settings.ports.get(setting)
        return transport.bind(host, port_range(setting, text), setting)

    def _keep_pulse(self) -> None:
        with contextlib.suppress(OSError):
            while os.write(self._pulse, b"."):
                time.sleep(BEAT)

    def _executor_lives(self) -> bool:
        with contextlib.suppress(psutil.Error):
            jvm = self._executor
            if jvm is None or (jvm.is_running() and jvm.status() != psutil.STATUS_ZOMBIE):
                return True
        self._report(Failure("lost", f"{self._name} ({self._setup.host}) has lost its executor.", self._name))
        return False

    def _report(self, failure: Failure) -> None:
        with contextlib.suppress(transport.LinkError):
            self._events.call("failed", failure)

    def _obey(self, name: str, args: Sequence[Any]) -> None:
        try:
            (getattr(self, f"on_{name}", None) or getattr(self._manager, f"on_{name}"))(*args)
        except DataError as error:
            self._report(Failure("data", str(error), self._name))

    def on_probe(self, neighbour: str, ports: dict[str, tuple[str, int]]) -> None:
        """Tries a neighbour's ports, as a firewall would otherwise show only as a hang."""
        threading.Thread(target=self._probe, args=(neighbour, ports), daemon=True).start()

    def _probe(self, neighbour: str, ports: dict[str, tuple[str, int]]) -> None:
        for setting, address in ports.items():
            try:
                socket.create_connection(address, CONNECT_SECONDS).close()
            except OSError as error:
                text = (
                    f"{self._name} on {self._setup.host} cannot reach {neighbour} at {transport.show(address)}: "
                    f"{error}. Open that port, or choose a range that is open with {setting}."
                )
                return self._report(Failure("startup", text, self._name))
        self._events.call("probed", neighbour)

    def on_start(self, env: dict[str, str]) -> None:
        if not self._settings.hold_port:
            self._tf_socket.close()
        self._worker.start(env, self._local, self._tf_socket.fileno(), self._report)
        self._tf_socket.close()

    def on_stacks(self) -> None:
        self._events.call("stack", self._name, self._worker.stack())

    def on_scalars(self, step: int, values: dict[str, float]) -> None:
        if self._board:
            self._board.write(step, values)

    def on_stop(self, ask: bool) -> None:
        self._manager.on_release()
        self._worker.stop(ask)
        self._stopped = True
