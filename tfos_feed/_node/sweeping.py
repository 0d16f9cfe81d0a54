"""Removes what is left of a node: this process's descendants, and the node's folder."""

import contextlib
import os
import shutil
import signal
import time

import psutil

_TERM_SECONDS = 0.5


def reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def sweep(folder: str, spared_command: str | None = None) -> None:
    """A process with `spared_command` among its arguments stays, with its descendants."""
    started = time.monotonic()
    while (left := _descendants(spared_command)) and time.monotonic() - started < 10:
        patient = time.monotonic() - started < _TERM_SECONDS
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGTERM if patient else signal.SIGKILL)
        psutil.wait_procs(left, timeout=0.1)
        reap()
    shutil.rmtree(folder, ignore_errors=True)


def _descendants(spared_command: str | None) -> set[psutil.Process]:
    found = set(psutil.Process().children(recursive=True))
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            if spared_command in process.cmdline():
                found -= {process, *process.children(recursive=True)}
    return found
