"""The Spark executor that this task runs in."""

from dataclasses import dataclass
from itertools import pairwise

import psutil


@dataclass(frozen=True)
class Executor:
    pid: int | None = None
    id: str = "driver"
    host: str | None = None


def current() -> Executor:
    jvm = next((parent for parent in psutil.Process().parents() if parent.name() == "java"), None)
    if jvm is None:
        return Executor()
    flags = dict(pairwise(jvm.cmdline()))
    return Executor(jvm.pid, flags.get("--executor-id", "driver"), flags.get("--hostname"))
