"""The Spark executor that this task runs in."""

from dataclasses import dataclass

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
    arguments = jvm.cmdline()
    flags = dict(zip(arguments, arguments[1:], strict=False))
    return Executor(jvm.pid, flags.get("--executor-id", "driver"), flags.get("--hostname"))
