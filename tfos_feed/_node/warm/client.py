"""A warm worker, from the supervisor's side."""

import contextlib
import errno
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import IO

import psutil

from tfos_feed._core import warmth
from tfos_feed._node.launch import Setup
from tfos_feed._node.warm.interpreter import Start
from tfos_feed._node.warm.protocol import COMMAND, Forked, Request
from tfos_feed._wire.transport import Channel, LinkError, bind_local

_IMPORT_SECONDS = 120.0


class WarmWorker:
    """It has what the supervisor uses of a `Popen`."""

    def __init__(self, warden: Channel, forked: Forked, streams: list[IO[bytes]]) -> None:
        self._warden, self._group = warden, forked.warden_pid
        self.pid, self.tf_socket = forked.pid, forked.tf_socket
        self.stdin, self.stdout, self.stderr = streams
        self._process = psutil.Process(forked.pid)  # It notices if the pid is given to another.

    def wait(self) -> int:
        try:
            return int(self._warden.recv()[0])
        except LinkError:  # The warden was killed, and the worker with it.
            with contextlib.suppress(OSError):
                os.killpg(self._group, signal.SIGKILL)
            return -signal.SIGKILL

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.send_signal(number)


def fork(setup: Setup, folder: str, environment: dict[str, str], descriptors: list[int]) -> WarmWorker | None:
    """None where no interpreter can be had. A cold worker then meets the cause, if there is one, and reports it."""
    settings = setup.settings
    if not (settings.keep_warm and setup.executor_pid and setup.spark_files and sys.platform == "linux"):
        return None
    key, seconds = settings.application_key, settings.keep_warm
    choice = warmth.choose(key, setup.executor_pid, sys.executable, os.getcwd(), environment)
    # The one that is there may be stale, or just ending.
    for _ in range(2):
        listener = None
        with contextlib.suppress(OSError, psutil.Error):
            if listener := _listen(choice.address):
                with listener:
                    ends_with = setup.executor_pid, setup.spark_files, settings.lifeline
                    _start(choice, Start(key, listener.fileno(), seconds, *ends_with))
            channel = Channel.connect(choice.address, key, _IMPORT_SECONDS)
            return _ask(channel, Request(seconds, folder, choice.own), descriptors)
        if listener:
            break
    return None


def _listen(address: str) -> socket.socket | None:
    """Of the supervisors that need an interpreter at once, the one that gets its address starts it."""
    try:
        return bind_local(address)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise


def _start(choice: warmth.Choice, start: Start) -> None:
    process = subprocess.Popen(
        [sys.executable, "-c", COMMAND, choice.family],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,  # As a worker's are, since Python's stream objects remember what they can do.
        stderr=subprocess.STDOUT,
        env=choice.shared,
        pass_fds=[start.listener],
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    process.stdout.close()
    with process.stdin:
        pickle.dump(start, process.stdin)


def _ask(channel: Channel, request: Request, descriptors: list[int]) -> WarmWorker:
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as on_failure:
        on_failure.callback(channel.close)
        streams: list[IO[bytes]] = []
        given = []
        for mode in "wb", "rb", "rb":
            reader, writer = os.pipe()
            our_end, their_end = (writer, reader) if mode == "wb" else (reader, writer)
            streams.append(on_failure.enter_context(open(our_end, mode, buffering=0)))
            theirs.callback(os.close, their_end)
            given.append(their_end)
        channel.send((request,))
        socket.send_fds(channel.socket, [b"."], [*given, *descriptors])
        worker = WarmWorker(channel, channel.recv()[0], streams)
        channel.socket.settimeout(None)
        on_failure.pop_all()
    return worker
