"""The worker's process, from the supervisor's side."""

import contextlib
import os
import pickle
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tfos_feed._core import failures, stalls
from tfos_feed._core.failures import Failure
from tfos_feed._core.messages import ASKED_STACKS, STACK_SIGNAL, Address, WorkerSetup
from tfos_feed._node.launch import Setup
from tfos_feed._node.output import Output
from tfos_feed._node.warm import client

_ASK_SECONDS = 4.0
_TERM_SECONDS = 0.5
_STACK_SECONDS = 0.6  # For each way of asking.

_Process = subprocess.Popen[bytes] | client.WarmWorker


class WorkerProcess:
    def __init__(self, setup: Setup, folder: str, output: Output) -> None:
        self._setup, self._folder, self._output = setup, folder, output
        self._stacks = Path(folder, "stacks")
        self._broadcasts = {
            number: os.path.join(folder, f"broadcast-{number}") for number in setup.broadcasts
        }
        self._process: _Process | None = None
        self._ended = threading.Event()
        self._stopping = False

    def stage_broadcasts(self) -> None:
        """Spark may delete its own files as soon as the launch task is over."""
        for number, stored in self._setup.broadcasts.items():
            if isinstance(stored, bytes):
                Path(self._broadcasts[number]).write_bytes(stored)
            else:
                shutil.copyfile(stored, self._broadcasts[number])

    def start(
        self,
        env: dict[str, str],
        node: Address,
        control: socket.socket,
        tf_socket: socket.socket | None,
        report: Callable[[Failure], None],
    ) -> None:
        """Returns at once, as a warm interpreter may still be importing. It closes `tf_socket`."""

        def run() -> None:
            try:
                with tf_socket or contextlib.nullcontext():
                    process = self._launch(
                        env, node, control.fileno(), tf_socket.fileno() if tf_socket else -1
                    )
            except OSError as error:
                name = self._setup.role.name
                return report(Failure("startup", f"{name} cannot start its worker: {error}", name))
            self._watch(
                process, report
            )  # In this thread, since the worker ends with the one that has started it.

        threading.Thread(target=run, daemon=True).start()

    def _launch(self, env: dict[str, str], node: Address, control: int, tf_socket: int) -> _Process:
        settings, role = self._setup.settings, self._setup.role
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON_WORKER_FACTORY_")}
        full = {**inherited, "PYTHONUNBUFFERED": "1", **env}
        full["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), inherited["PYTHONPATH"]]))
        held = [tf_socket] if tf_socket >= 0 else []
        warm = client.fork(self._setup, self._folder, full, [control, *held])
        self._process = process = warm or subprocess.Popen(
            [sys.executable, "-c", "from tfos_feed._worker.main import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=full,
            pass_fds=held,
        )
        assert process.stdout and process.stderr
        self._output.follow(process.stdout, process.stderr)
        setup = WorkerSetup(
            key=settings.key,
            coordinator=settings.coordinator,
            node=node,
            name=role.name,
            folder=self._folder,
            stacks=str(self._stacks),
            spark_files=self._setup.spark_files,
            broadcasts=self._broadcasts,
            tf_socket=warm.tf_socket if warm else tf_socket,
        )
        self._tell(pickle.dumps(setup))
        return process

    def _tell(self, data: bytes) -> None:
        assert self._process and self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), data)

    def stack(self) -> str:
        """The signal is answered even while the GIL is held, but can crash a worker whose threads are running."""
        if not ((process := self._process) and self._stacks.exists()):
            return ""
        asked = self._added_to(Path(f"{self._stacks}{ASKED_STACKS}"), lambda: self._tell(b"?"))
        return asked or self._added_to(self._stacks, lambda: process.send_signal(STACK_SIGNAL))

    def _added_to(self, file: Path, ask: Callable[[], None]) -> str:
        start = size = file.stat().st_size
        ask()
        deadline = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline and not self._ended.wait(0.05):
            size, before = file.stat().st_size, size
            if size == before > start:
                break
        return file.read_bytes()[start:].decode(errors="replace")

    def stop(self, ask: bool) -> None:
        """Ask, TERM, KILL. Only a worker whose `map_fun` is over listens when it is asked."""
        self._stopping = True
        if self._process:
            if not (ask and self._ended.wait(_ASK_SECONDS)):
                self._process.send_signal(signal.SIGTERM)
            if not self._ended.wait(_TERM_SECONDS):
                self._process.send_signal(signal.SIGKILL)
            self._output.wait_for_the_end(0.2)

    def _watch(self, process: _Process, report: Callable[[Failure], None]) -> None:
        code = process.wait()
        self._ended.set()
        if self._stopping:
            return
        name = self._setup.role.name
        lines = [f"{name} ({self._setup.host}, pid {process.pid}) {failures.describe_exit(code)}"]
        limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if limit != resource.RLIM_INFINITY:
            lines.append(failures.describe_memory_limit(limit))
        dump = self._stacks.read_text(errors="replace") if self._stacks.exists() else ""
        _, fatal, crash = dump.rpartition("Fatal Python error")
        if fatal:
            lines += ["Its Python stack:", *(f"    {line}" for line in stalls.format_stack(crash))]
        self._output.wait_for_the_end(0.05)
        if last := self._output.last_lines():
            lines += ["Its last output:", *(f"    {line}" for line in last)]
        report(
            Failure(
                "died", "\n".join(lines), name, crash if fatal else "", signal=-code if code < 0 else None
            )
        )
