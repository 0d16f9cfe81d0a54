"""The Spark executor that this task runs in."""

import contextlib
import os
from dataclasses import dataclass
from itertools import pairwise

import psutil

_remembered: dict[str, str] = {}


@dataclass(frozen=True)
class Executor:
    pid: int | None = None
    id: str = "driver"
    host: str | None = None


def lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def current() -> Executor:
    jvm = next((parent for parent in psutil.Process().parents() if parent.name() == "java"), None)
    if jvm is None:
        return Executor()
    flags = dict(pairwise(jvm.cmdline()))
    return Executor(jvm.pid, flags.get("--executor-id", "driver"), flags.get("--hostname"))


def remember_environment() -> None:
    """Call it before a task sets a variable, or imports TensorFlow, which sets some."""
    _remembered.update(environment())


def environment() -> dict[str, str]:
    """Spark reuses its Python workers, and what one task has set must not count for the next."""
    return dict(_remembered or os.environ)
