"""The supervisor's parent, which does nothing but clean up after it, however it ends.

    launch task -> keeper -> supervisor -> worker -> whatever map_fun starts

The keeper shares the supervisor's connection to the coordinator, so the driver sees that connection
close only when every process and file of the node is gone.
"""

import contextlib
import os
import pickle
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback

import psutil

from tfos_feed._host import libc
from tfos_feed._node.launch import Setup
from tfos_feed._node.supervisor import Supervisor
from tfos_feed._wire.transport import Channel

_TERM_SECONDS = 0.5


def main() -> None:
    setup: Setup = pickle.load(sys.stdin.buffer)
    if os.fork():
        os._exit(0)
    os.setsid()
    libc.adopt_orphans()
    control = Channel.connect(
        setup.settings.coordinator, setup.settings.key, setup.settings.heartbeat_timeout
    )
    folder = tempfile.mkdtemp(prefix="tfos_feed-", dir=setup.scratch)
    try:
        pulse, pulse_writer = os.pipe()
        if os.fork() == 0:
            _supervise(setup, control, folder, pulse_writer)
        os.close(pulse_writer)
        os.dup2(2, 1)
        # Whoever ends a container signals every process in it, and this one has to be the last.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        while select.select([pulse], [], [], setup.settings.heartbeat_timeout)[0] and os.read(pulse, 4096):
            _reap()
    finally:
        _sweep(folder)
    # Where orphans cannot be adopted, they are still in our process group.
    os.killpg(0, signal.SIGKILL)


def _supervise(setup: Setup, control: Channel, folder: str, pulse: int) -> None:
    keeper = os.getppid()
    libc.reuse_freed_memory(one_arena=True)
    try:
        Supervisor(setup, control, folder, pulse).run()
    except BaseException:
        traceback.print_exc()
    finally:
        if os.getppid() != keeper:
            _sweep(folder)
            os.killpg(0, signal.SIGKILL)
        os._exit(0)


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _sweep(folder: str) -> None:
    started = time.monotonic()
    while (left := psutil.Process().children(recursive=True)) and time.monotonic() - started < 10:
        patient = time.monotonic() - started < _TERM_SECONDS
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGTERM if patient else signal.SIGKILL)
        psutil.wait_procs(left, timeout=0.1)
        _reap()
    shutil.rmtree(folder, ignore_errors=True)
