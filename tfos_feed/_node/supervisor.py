"""A node's main loop: beat, take the coordinator's commands, and watch the worker and the executor."""

import contextlib
import os
import secrets
import socket
import sys
import threading
import time

import psutil

from tfos_feed._core.commands import Command, ProcessCommands
from tfos_feed._core.failures import WHY_LOST, Failure
from tfos_feed._core.messages import BEAT, Address
from tfos_feed._core.options import port_range, port_setting
from tfos_feed._core.placement import tensorboard_path
from tfos_feed._host.executor import lives
from tfos_feed._node.launch import CONNECT_SECONDS, Setup
from tfos_feed._node.manager import Node
from tfos_feed._node.output import Output
from tfos_feed._node.process import WorkerProcess
from tfos_feed._node.shared_memory import SharedMemory
from tfos_feed._node.tensorboard import TensorBoard
from tfos_feed._wire import calls, queues, transport
from tfos_feed._wire.rpc import Manager
from tfos_feed.errors import DataError

_LAST_OUTPUT_SECONDS = 5.0


class Supervisor(ProcessCommands):
    def __init__(self, setup: Setup, control: transport.Channel, folder: str, pulse: int) -> None:
        self._setup, self._folder, self._pulse = setup, folder, pulse
        self._settings = settings = setup.settings
        self._name = setup.role.name
        keepers = Manager(settings.coordinator, settings.key, settings.heartbeat_timeout)
        keepers.connect(control)
        # For the main thread alone, so that it keeps to that channel.
        self._control, self._control_socket = keepers.proxy(calls.Members), control.socket
        self._events = Manager(settings.coordinator, settings.key, settings.heartbeat_timeout).proxy(
            calls.Members
        )
        self._executor = psutil.Process(setup.executor_pid) if setup.executor_pid else None
        # The worker has the stripe that it reads, and until its next `get` the one before.
        memory = SharedMemory(settings.stripe_bytes, settings.queue_bytes + 2 * settings.stripe_bytes)
        self._node = Node(setup.role, settings.queues, settings.queue_bytes, folder, memory, self._report)
        self._output = Output(self._name, self._settings.shares_console)
        self._worker = WorkerProcess(setup, folder, self._output)
        self._board: TensorBoard | None = None
        self._stopped = threading.Event()

    def run(self) -> None:
        threading.Thread(target=self._keep_pulse, daemon=True).start()
        try:
            self._register()
            answer = "registered"
        except (OSError, ValueError, ImportError) as error:
            answer = str(error)
            self._stopped.set()
        with contextlib.suppress(OSError):
            os.write(1, answer.encode())
        os.dup2(2, 1)
        forwarder = threading.Thread(target=self._forward_output, daemon=True)
        forwarder.start()
        # With the coordinator gone there is nobody to tell, and the keeper ends the rest.
        with contextlib.suppress(transport.LinkError):
            while not self._stopped.is_set() and self._executor_lives():
                for command in self._control.beat(self._name, self._node.feed.status()):
                    self._obey(command)
            if self._stopped.is_set():
                forwarder.join(_LAST_OUTPUT_SECONDS)

    def _forward_output(self) -> None:
        """Apart from the heartbeats, since the driver's console may block."""
        driver, last = Manager(self._settings.coordinator, self._settings.key).proxy(calls.Members), False
        with contextlib.suppress(transport.LinkError):
            while not last:
                last = self._stopped.wait(BEAT)
                if lines := self._output.drain(last):
                    driver.output(self._name, lines)

    def _register(self) -> None:
        host = self._setup.host
        listeners = [self._bind(host, "TFOS_NODE_PORT")]
        address = (host, listeners[0].getsockname()[1])
        self._local: Address = address
        if sys.platform == "linux":
            self._local = f"\0tfos_feed-{secrets.token_hex(8)}"
            listeners.append(transport.bind_local(self._local))
        queues.Manager(address, self._settings.key).serve(listeners, *self._node.services)
        self._tf_socket = self._bind(host, "TENSORFLOW_PORT")
        if self._settings.tensorboard and self._setup.role.rank == 0:
            log_dir = self._settings.log_dir or os.path.join(self._folder, "tensorboard")
            path = tensorboard_path(self._settings.key)
            self._board = TensorBoard(self._bind(host, "TENSORBOARD_PORT"), path, log_dir, self._folder)
        self._worker.stage_broadcasts()
        ports = self._tf_socket.getsockname()[1], self._board.port if self._board else 0
        self._control.register(self._setup.role, address, self._local, *ports, os.getpid())

    def _bind(self, host: str, setting: str) -> socket.socket:
        text = port_setting(os.environ, setting) or self._settings.ports.get(setting)
        return transport.bind(host, port_range(setting, text), setting)

    def _keep_pulse(self) -> None:
        with contextlib.suppress(OSError):
            while os.write(self._pulse, b"."):
                time.sleep(BEAT)

    def _executor_lives(self) -> bool:
        if self._executor is None or lives(self._executor):
            return True
        text = f"{self._name} ({self._setup.host}) has lost its executor. {WHY_LOST}"
        self._report(Failure("lost", text, self._name))
        return False

    def _report(self, failure: Failure) -> None:
        with contextlib.suppress(transport.LinkError):
            self._events.failed(failure)

    def _obey(self, command: Command) -> None:
        try:
            if command.is_one_of(ProcessCommands):
                command.give_to(self)
            else:
                self._node.obey(command)
        except DataError as error:
            self._report(Failure("data", str(error), self._name))

    def probe(self, neighbour: str, ports: dict[str, tuple[str, int]]) -> None:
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
        self._events.probed(neighbour)

    def start(self, env: dict[str, str]) -> None:
        if not self._settings.hold_port:
            self._tf_socket.close()
        held = self._tf_socket if self._settings.hold_port else None
        self._worker.start(env, self._local, self._control_socket, held, self._report)

    def stacks(self) -> None:
        self._events.stack(self._name, self._worker.stack())

    def scalars(self, step: int, values: dict[str, float]) -> None:
        if self._board:
            self._board.write(step, values)

    def stop(self, ask: bool) -> None:
        self._node.release()
        self._worker.stop(ask)
        self._stopped.set()
