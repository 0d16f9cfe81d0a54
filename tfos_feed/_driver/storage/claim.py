"""One job at a time on a checkpoint folder.

The job keeps a file in the folder, and rewrites it every few seconds. A newcomer that sees it change is refused.
One that does not takes the folder over, and deletes the file, by which a job that was only paused knows to stop.
"""

import contextlib
import itertools
import json
import os
import secrets
import socket
import sys
import threading
import time
from pathlib import Path

import psutil

from tfos_feed._core import checkpoint
from tfos_feed._core.log import log
from tfos_feed._spark.files import LocalFiles

_BEAT_SECONDS = 3.0
_SILENT_SECONDS = 10.0


class Claim:
    def __init__(self, files: LocalFiles, root: str) -> None:
        self._files, self._root = files, root
        self._name = checkpoint.CLAIM + secrets.token_hex(8)
        self._beats = itertools.count()
        self._released, self._writing = threading.Event(), threading.Lock()
        files.make_folder(root)
        self._clear_away(self._others())
        self._write()
        if self._others():  # Two have come at once.
            self.release()
            raise self._refusal("")
        threading.Thread(target=self._keep_up, name="tfos_feed claim", daemon=True).start()

    def is_held(self) -> bool:
        return self._files.stat(f"{self._root}/{self._name}") is not None

    def check(self) -> None:
        if not self.is_held():
            raise ValueError(
                f"checkpoint_dir {self._root} has been deleted, or another job has taken it over while this one "
                "gave no sign of life. Give each job a folder of its own."
            )

    def release(self) -> None:
        with self._writing, contextlib.suppress(OSError):  # If the file stays, the next job waits a little.
            if not self._released.is_set():
                self._released.set()
                self._files.delete(f"{self._root}/{self._name}")

    def _others(self) -> dict[str, bytes]:
        found = {}
        for entry in self._files.list(self._root):
            if entry.name.startswith(checkpoint.CLAIM) and entry.name != self._name:
                with contextlib.suppress(FileNotFoundError):
                    found[entry.name] = b"".join(self._files.read(f"{self._root}/{entry.name}"))
        return found

    def _clear_away(self, claims: dict[str, bytes]) -> None:
        deadline = time.monotonic() + _SILENT_SECONDS
        watched = {name: text for name, text in claims.items() if not _is_known_dead(text)}
        if watched:
            log.warning("%s is claimed by another job; seeing whether that still runs.", self._root)
        while watched and time.monotonic() < deadline:
            time.sleep(0.25)
            now = self._others()
            if any(text != claims.get(name) for name, text in now.items()):
                raise self._refusal(" on {host}, pid {pid}".format_map(_holder(max(watched.values()))))
            watched = {name: text for name, text in watched.items() if name in now}
        for name in claims:
            self._files.delete(f"{self._root}/{name}")

    def _refusal(self, where: str) -> ValueError:
        return ValueError(
            f"checkpoint_dir {self._root} is in use by another job{where}. Give each job a folder of its own, or "
            "shut that one down first."
        )

    def _write(self) -> None:
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "pid_space": _pid_space()}
        with self._files.writer(f"{self._root}/{self._name}") as write:
            write(json.dumps({"format": checkpoint.FORMAT, **holder, "beat": next(self._beats)}).encode())

    def _keep_up(self) -> None:
        while not self._released.wait(_BEAT_SECONDS):
            with self._writing, contextlib.suppress(OSError):
                if not self._released.is_set() and self.is_held():
                    self._write()


def _holder(text: bytes) -> dict[str, object]:
    with contextlib.suppress(ValueError, TypeError):  # It may have been read while it was written.
        return {"host": "?", "pid": "?"} | json.loads(text)
    return {"host": "?", "pid": "?"}


def _pid_space() -> str:
    """Where a pid means one process. Two containers may have one host name, and each has pids of its own."""
    if sys.platform != "linux":
        return socket.gethostname()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {os.readlink('/proc/self/ns/pid')}"


def _is_known_dead(text: bytes) -> bool:
    """Its process would be in sight from here, so there is no need to wait."""
    holder = _holder(text)
    if holder.get("pid_space") != _pid_space():
        return False
    try:
        return psutil.Process(int(str(holder["pid"]))).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
