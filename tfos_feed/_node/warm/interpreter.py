"""The process that stays: it imports Keras, runs no op, and forks."""

import contextlib
import gc
import importlib
import os
import pickle
import select
import socket
import struct
import sys
import time
from dataclasses import dataclass, field

import psutil

from tfos_feed._core.messages import Lifeline
from tfos_feed._host import keras_setup, libc
from tfos_feed._host.executor import lives
from tfos_feed._node.warm import warden
from tfos_feed._node.warm.protocol import NAME, Request
from tfos_feed._node.warm.sources import Sources
from tfos_feed._wire.transport import HANDSHAKE_SECONDS, Channel

_LOOK_SECONDS = 0.2
_MOST_IN_A_FAMILY = 3  # Each holds most of a gigabyte. Fits on one and on two workers need one each.
_IMPORTED = ("tensorflow.keras", "pyspark", "pyarrow", "tfos_feed._worker.main")


@dataclass(frozen=True)
class Start:
    """What the supervisor that starts it writes to its standard input."""

    key: bytes = field(repr=False)
    listener: int
    seconds: float
    executor_pid: int
    spark_files: str  # Spark deletes this folder with the session, also where the JVM goes on.
    lifeline: Lifeline | None


def main() -> None:
    libc.name_process(NAME)
    with open(os.devnull, "w") as nothing:
        for stream in sys.stdout, sys.stderr:
            os.dup2(nothing.fileno(), stream.fileno())
    start: Start = pickle.load(sys.stdin.buffer)
    executor, listener = psutil.Process(start.executor_pid), socket.socket(fileno=start.listener)
    session = start.lifeline and Channel.connect(
        start.lifeline.address, start.lifeline.key, HANDSHAKE_SECONDS
    )
    _make_room(family=sys.argv.pop())
    sources = _import()
    may_fork = not _has_opened_a_gpu()  # A fork could not use it. We then stay only to say so at once.
    seconds, last_used = start.seconds, time.monotonic()
    while lives(executor) and os.path.isdir(start.spark_files) and not (session and session.has_input()):
        is_busy = _has_wardens()
        if is_busy:
            last_used = time.monotonic()
        if select.select([listener], [], [], _LOOK_SECONDS)[0]:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                channel = _admit(connection, start.key)
                request: Request = channel.recv()[0]
                if sources.have_changed():
                    listener.close()  # Before the supervisor hears of it, and starts our successor.
                    break
                seconds, last_used = request.seconds, time.monotonic()
                if may_fork and os.fork() == 0:
                    listener.close()
                    if session:
                        session.close()
                    warden.run(channel, request)
        elif not is_busy and time.monotonic() - last_used > seconds:
            break
    os._exit(0)


def _import() -> Sources:
    """The objects that this makes last, so none is searched for garbage, here or in a fork."""
    sources = Sources()
    keras_setup.choose_tensorflow()
    gc.disable()
    for name in _IMPORTED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    home = os.environ.get("KERAS_HOME", os.path.expanduser("~/.keras"))
    sources.remember([os.path.join(home, "keras.json")])
    return sources


def _admit(connection: socket.socket, key: bytes) -> Channel:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    if struct.unpack("iII", credentials)[1] != os.geteuid():
        raise PermissionError("another user's process")
    channel = Channel(connection, "a supervisor")
    channel.admit(key)
    connection.settimeout(HANDSHAKE_SECONDS)
    return channel


def _make_room(family: str) -> None:
    """Ends the oldest of our own application's interpreters that are idle."""
    found = psutil.process_iter(["name", "cmdline", "create_time"])
    relatives = [
        each for each in found if each.info["name"] == NAME and family in (each.info["cmdline"] or ())
    ]
    relatives.sort(key=lambda each: each.info["create_time"] or 0)
    for each in relatives[:-_MOST_IN_A_FAMILY]:
        with contextlib.suppress(psutil.Error):
            if each.pid != os.getpid() and not each.children():
                each.terminate()


def _has_opened_a_gpu() -> bool:
    folder = "/proc/self/fd"
    return any(os.path.realpath(f"{folder}/{name}").startswith("/dev/nvidia") for name in os.listdir(folder))


def _has_wardens() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
