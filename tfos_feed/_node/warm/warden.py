"""A warm worker's parent."""

import contextlib
import importlib
import os
import signal
import socket
import sys
import threading
import traceback
from typing import NoReturn

import numpy as np

from tfos_feed._host import libc
from tfos_feed._node.sweeping import sweep
from tfos_feed._node.warm.protocol import Forked, Request
from tfos_feed._wire.transport import Channel, LinkError


def run(supervisor: Channel, request: Request) -> NoReturn:
    """It holds the node's control connection, so that the driver sees that close only after the sweep."""
    try:
        libc.name_process(os.path.basename(sys.executable))
        os.setsid()
        libc.adopt_orphans()
        stdin, stdout, stderr, control, *tf_socket = socket.recv_fds(supervisor.socket, 1, 5)[1]
        supervisor.socket.settimeout(None)
        worker = os.fork()
        if worker == 0:
            supervisor.close()
            os.close(control)
            _be_the_worker([stdin, stdout, stderr], request)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # As the keeper does.
        for descriptor in stdin, stdout, stderr, *tf_socket:
            os.close(descriptor)
        with contextlib.suppress(LinkError):
            supervisor.send((Forked(worker, os.getpid(), tf_socket[0] if tf_socket else -1),))
            threading.Thread(target=_reap, args=(supervisor, worker), daemon=True).start()
            supervisor.recv()  # Nothing comes but the connection's end.
        sweep(request.folder)
    finally:
        os._exit(0)


def _reap(supervisor: Channel, worker: int) -> None:
    with contextlib.suppress(ChildProcessError, LinkError):
        while True:
            pid, status = os.wait()
            if pid == worker:
                supervisor.send((os.waitstatus_to_exitcode(status),))


def _be_the_worker(streams: list[int], request: Request) -> NoReturn:
    try:
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
            os.close(descriptor)
        os.environ.update(request.environment)
        np.random.seed()  # Python's own generator is seeded anew by the fork.
        importlib.import_module("tfos_feed._worker.main").main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
