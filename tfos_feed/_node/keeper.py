"""The supervisor's parent, which does nothing but clean up after it, however it ends.

    launch task -> keeper -> supervisor -> worker -> whatever map_fun starts

The keeper shares the supervisor's connection to the coordinator, so the driver sees that connection
close only when every process and file of the node is gone.
"""

import os
import pickle
import select
import signal
import sys
import tempfile
import traceback

from tfos_feed._host import libc
from tfos_feed._node.launch import Setup
from tfos_feed._node.supervisor import Supervisor
from tfos_feed._node.sweeping import reap, sweep
from tfos_feed._node.warm import protocol as warm
from tfos_feed._wire.transport import Channel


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
            reap()
    finally:
        sweep(folder, warm.COMMAND)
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
            sweep(folder, warm.COMMAND)
            os.killpg(0, signal.SIGKILL)
        os._exit(0)
