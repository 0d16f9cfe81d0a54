"""The launch task: offers its place to the coordinator, starts a supervisor, and gives its slot back."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tfos_feed._core.messages import Address, NodeSettings, Offer, Role
from tfos_feed._host import executor, gpus, libc
from tfos_feed._wire import calls
from tfos_feed._wire.rpc import Manager
from tfos_feed._wire.transport import Channel

if TYPE_CHECKING:
    from pyspark import Broadcast

CONNECT_SECONDS = 15.0


@dataclass(frozen=True)
class Setup:
    """What a fresh interpreter lacks of the task's surroundings."""

    settings: NodeSettings
    role: Role
    host: str
    executor_pid: int | None
    scratch: str
    spark_files: str | None
    broadcasts: dict[int, str | bytes]  # A file, or the pickle itself.


def in_task(settings: NodeSettings, broadcasts: dict[int, Broadcast[Any]]) -> str | None:
    """Returns what went wrong, if anything did."""
    from pyspark import SparkFiles

    return start(settings, broadcasts, os.path.abspath(SparkFiles.getRootDirectory()))


def hold_slot(coordinator: Address, key: bytes, heartbeat_timeout: float) -> None:
    with Manager(coordinator, key, heartbeat_timeout) as manager:
        manager.proxy(calls.Members).hold_slot()


def start(
    settings: NodeSettings,
    broadcasts: dict[int, Broadcast[Any]],
    spark_files: str | None,
    role: Role | None = None,
) -> str | None:
    """`role` is given for a node on the driver, which needs no admission."""
    here = executor.Executor() if role else executor.current()
    try:
        channel = Channel.connect(settings.coordinator, settings.key, CONNECT_SECONDS)
    except OSError as error:
        return (
            f"The executor on {here.host or socket.gethostname()} {error}. Open that port on the driver, "
            "or choose another with TFOS_SERVER_HOST and TFOS_SERVER_PORT."
        )
    with Manager(settings.coordinator, settings.key) as coordinator:
        coordinator.connect(channel)
        host = "127.0.0.1" if settings.loopback else _host(here.host, channel.socket)
        offer = Offer(host, here.id, gpus.sight(), libc.cores())
        role = coordinator.proxy(calls.Members).offer(offer, role)
        if role is None:
            return None
        scratch = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")[0]
        setup = Setup(
            settings,
            role,
            host,
            here.pid,
            scratch if os.path.isdir(scratch) else tempfile.gettempdir(),
            spark_files,
            {number: _stored(each) for number, each in broadcasts.items()},
        )
        # The process forks and exits at once. Its child closes stdout when the node has registered.
        started = subprocess.run(
            [sys.executable, "-c", "from tfos_feed._node.keeper import main; main()"],
            input=pickle.dumps(setup),
            stdout=subprocess.PIPE,
            env={**executor.environment(), "PYTHONPATH": os.pathsep.join(_python_path())},
            start_new_session=True,
        )
    answer = started.stdout.decode(errors="replace").strip()
    if answer.endswith("registered"):
        return None
    return f"{role.name} on {host}: {answer or 'the supervisor ended at once; see the executor log'}."


def _host(named: str | None, to_driver: socket.socket) -> str:
    """The address that Spark uses for this host, unless that is a loopback which others cannot reach."""
    with contextlib.suppress(OSError, ValueError):
        for *_, address in socket.getaddrinfo((named or "").strip("[]"), 0, to_driver.family):
            if not ipaddress.ip_address(address[0]).is_loopback:
                return str(address[0])
    return str(to_driver.getsockname()[0])


def _stored(broadcast: Broadcast[Any]) -> str | bytes:
    # With encryption on, the file is of no use outside the JVM.
    encrypted = getattr(broadcast._sc, "_encryption_enabled", False) or not hasattr(broadcast, "_path")
    return pickle.dumps(broadcast.value) if encrypted else str(broadcast._path)


def _python_path() -> list[str]:
    """The task's own, but without Spark's zip where the same pyspark is installed: a zip has no bytecode."""
    paths = list(dict.fromkeys(os.path.abspath(path) for path in sys.path))

    def version(path: str) -> str | None:
        with contextlib.suppress(OSError, KeyError, zipfile.BadZipFile):
            if path.endswith("pyspark.zip"):
                with zipfile.ZipFile(path) as archive:
                    return archive.read("pyspark/version.py").decode()
            with open(os.path.join(path, "pyspark", "version.py")) as file:
                return file.read()
        return None

    installed = next(filter(None, (version(path) for path in paths if os.path.isdir(path))), None)
    return [p for p in paths if not (installed and p.endswith("pyspark.zip") and version(p) == installed)]
