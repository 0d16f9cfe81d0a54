"""The leak check. It goes by a mark in the environment, so it sees only what this test run has started."""

import contextlib
import glob
import os
import re
import secrets
import threading
import time

import psutil
import pyspark

MARK = "TFOS_FEED_TEST_RUN"
os.environ.setdefault(MARK, secrets.token_hex(8))
DRIVER = "TFOS_FEED_TEST_DRIVER"  # The pid of the process whose own Spark session the tests share.
os.environ.setdefault(DRIVER, str(os.getpid()))  # Spark's Python workers import this module too.


def begin_a_run():
    """In a worker of pytest-xdist, so that it takes nothing of another one's for a leak."""
    os.environ.update({MARK: secrets.token_hex(8), DRIVER: str(os.getpid())})


def wait_until(ready, seconds, what="a condition"):
    deadline = time.monotonic() + seconds
    while not (value := ready()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value


def marked():
    for process in psutil.process_iter():
        try:
            if process.status() != psutil.STATUS_ZOMBIE and process.environ().get(MARK) == os.environ[MARK]:
                yield process, process.environ(), " ".join(process.cmdline())
        except psutil.Error:
            continue


def warm_interpreters(drivers=None):
    """Of this driver's own session, or of those with these pids."""
    found, drivers = [], {str(pid) for pid in drivers or [os.getpid()]}
    for process, environment, _ in marked():
        with contextlib.suppress(psutil.Error):
            if process.name() == "tfos_feed-warm" and environment.get(DRIVER) in drivers:
                found.append(process)
    return found


def processes():
    """Keepers, supervisors, workers, TensorBoards, and whatever a worker has started.

    Warm interpreters of this driver, and of the one that started it, may stay. Those of one that it started may not.
    """
    warm = warm_interpreters([os.getpid(), os.getppid()])
    return [
        f"{process.pid} {command}"
        for process, environment, command in marked()
        if (
            "tfos_feed._" in command
            or "TF_NUM_INTRAOP_THREADS" in environment
            or "tensorboard.main" in command
        )
        and process not in warm
    ]


def ports():
    """Of this process, but for the one that Spark opens for a stream's callbacks."""
    gateway = hasattr(pyspark, "SparkContext") and pyspark.SparkContext._gateway  # A thin client has none.
    callbacks = gateway and gateway.get_callback_server()
    listening = (
        each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN
    )
    return {
        address for address in listening if not (callbacks and address.port == callbacks.get_listening_port())
    }


def shared_memory():
    """What this process has of named memory, and what Spark's Python workers still have of a node's."""
    with open("/proc/self/maps") as maps:
        found = {line.split()[5] for line in maps if "/dev/shm/" in line and "(deleted)" not in line}
    for process, _, command in marked():
        with contextlib.suppress(OSError), open(f"/proc/{process.pid}/maps") as maps:
            if re.search("pyspark[._]daemon", command) and "memfd:tfos_feed" in maps.read():
                found.add(f"a node's memory in {process.pid}")
    return found


def files(scratch):
    found = glob.glob(f"{scratch}/**/tfos_feed-*", recursive=True)
    return found + glob.glob(f"{scratch}/**/_tfos_feed-*", recursive=True)


def threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("tfos_feed")]


class Check:
    def __init__(self, scratch):
        self.scratch, self.ports, self.shared_memory = scratch, ports(), shared_memory()

    def left(self):
        return [
            *processes(),
            *(ports() - self.ports),
            *(shared_memory() - self.shared_memory),
            *files(self.scratch),
            *threads(),
        ]

    def assert_nothing_left(self, seconds=10):
        deadline = time.monotonic() + seconds
        while (left := self.left()) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not left, f"left behind: {left}"
