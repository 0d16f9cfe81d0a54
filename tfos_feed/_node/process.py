"""The worker's process, from the supervisor's side."""

import contextlib
import os
import pickle
import resource
import shutil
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

_ASK_SECONDS = 4.0
_TERM_SECONDS = 0.5
_STACK_SECONDS = 0.6  # For each way of asking.


class WorkerProcess:
    def __init__(self, setup: Setup, folder: str, output: Output) -> None:
        self._setup, self._folder, self._output = setup, folder, output
        self._stacks = Path(folder, "stacks")
        self._broadcasts = {
            number: os.path.join(folder, f"broadcast-{number}") for number in setup.broadcasts
        }
        self._process: subprocess.Popen[bytes] | None = None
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
        self, env: dict[str, str], node: Address, tf_socket: int, report: Callable[[Failure], None]
    ) -> None:
        settings, role = self._setup.settings, self._setup.role
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON_WORKER_FACTORY_")}
        full = {**inherited, "PYTHONUNBUFFERED": "1", **env}
        full["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), inherited["PYTHONPATH"]]))
        self._process = process = subprocess.Popen(
            [sys.executable, "-c", "from tfos_feed._worker.main import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=full,
            pass_fds=[tf_socket] if tf_socket >= 0 else [],
        )
        assert process.stdin and process.stdout and process.stderr
        self._output.follow(process.stdout, process.stderr)
        threading.Thread(target=self._watch, args=(process, report), daemon=True).start()
        setup = WorkerSetup(
            key=settings.key,
            coordinator=settings.coordinator,
            node=node,
            name=role.name,
            folder=self._folder,
            stacks=str(self._stacks),
            spark_files=self._setup.spark_files,
            broadcasts=self._broadcasts,
            tf_socket=tf_socket,
        )
        self._tell(pickle.dumps(setup))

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
                self._process.terminate()
            if not self._ended.wait(_TERM_SECONDS):
                self._process.kill()
            self._output.wait_for_the_end(0.2)

    def _watch(self, process: "subprocess.Popen[bytes]", report: Callable[[Failure], None]) -> None:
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
