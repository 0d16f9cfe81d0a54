"""A worker's stdout and stderr: all of it for the executor's log, and at a bounded rate for the driver."""

import contextlib
import os
import re
import threading
import time
from collections import deque
from typing import IO

from tfos_feed._core.messages import Line
from tfos_feed._host import tensorflow_log

_LINES_PER_SECOND = 100
_BURST = 1000
_LONGEST = 8000
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\x08")


class Output:
    def __init__(self, name: str, shares_console: bool) -> None:
        self._name, self._shares_console = name, shares_console
        self._lock = threading.Lock()
        self._pending: list[Line] = []
        self._recent: deque[str] = deque(maxlen=5)
        self._allowance, self._refilled = float(_BURST), time.monotonic()
        self._skipped, self._confessed = 0, time.monotonic()
        self._pumps: list[threading.Thread] = []
        self._after_noise = False

    def follow(self, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        for pipe in (stdout, stderr):
            self._pumps.append(threading.Thread(target=self._pump, args=(pipe, pipe is stderr), daemon=True))
            self._pumps[-1].start()

    def drain(self, last: bool = False) -> list[Line]:
        with self._lock:
            lines, self._pending = self._pending, []
            if self._skipped and (last or time.monotonic() - self._confessed > 5):
                lines.append(("stderr", f"({self._skipped:,} more lines were left out)"))
                self._skipped, self._confessed = 0, time.monotonic()
        return lines

    def last_lines(self) -> list[str]:
        with self._lock:
            return [line[:300] for line in self._recent]

    def wait_for_the_end(self, seconds: float) -> None:
        """Not for long, as the worker's children may keep the pipes open."""
        for pump in self._pumps:
            pump.join(seconds)

    def _pump(self, pipe: IO[bytes], is_stderr: bool) -> None:
        rest = b""
        while data := os.read(pipe.fileno(), 1 << 16):
            *lines, rest = (rest + data).split(b"\n")
            rest = rest[rest.rfind(b"\r", 0, -1) + 1 :]
            if len(rest) > 1 << 16:
                lines, rest = [*lines, rest], b""
            for line in lines:
                self._add(line, is_stderr)
        self._add(rest, is_stderr)

    def _add(self, raw: bytes, is_stderr: bool) -> None:
        # Of a progress bar that redraws itself, only the last state is kept.
        line = _CONTROL.sub("", raw.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")).rstrip()
        if not line:
            return
        is_noise = is_stderr and tensorflow_log.is_noise(line, self._after_noise)
        if is_stderr:
            self._after_noise = is_noise
        with self._lock:
            now = time.monotonic()
            self._allowance = min(self._allowance + (now - self._refilled) * _LINES_PER_SECOND, _BURST)
            self._refilled = now
            if not is_noise:
                self._recent.append(line)
            if self._allowance >= 1 and len(self._pending) < 2 * _BURST:
                self._allowance -= 1
                self._pending.append(
                    ("noise" if is_noise else "stderr" if is_stderr else "stdout", line[:_LONGEST])
                )
            else:
                self._skipped += 1
        if not self._shares_console:
            with contextlib.suppress(OSError):  # The pipe breaks once Spark has stopped.
                os.write(2, f"[{self._name}] {line}\n".encode())
