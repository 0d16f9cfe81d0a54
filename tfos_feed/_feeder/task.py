"""What a feeder knows of the Spark task that it runs in."""

import contextlib
import select
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from tfos_feed._core.messages import RUN_PROPERTY


@dataclass(frozen=True)
class Task:
    run: int
    partition: int
    # When the JVM's side of a task fails, Python's rows just end. What is made of them from then on is wrong.
    is_cut_off: Callable[[], bool] = lambda: False


def current() -> Task:
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    frame = sys._getframe()
    while frame.f_back and not (frame.f_code.co_name == "main" and "infile" in frame.f_code.co_varnames):
        frame = frame.f_back
    # The JVM keeps the task's socket open until a sound task has answered.
    closing = select.poll()
    with contextlib.suppress(KeyError, OSError):  # Without pyspark's daemon, the socket is out of our reach.
        closing.register(frame.f_locals["infile"].fileno(), getattr(select, "POLLRDHUP", select.POLLHUP))
    return Task(
        int(context.getLocalProperty(RUN_PROPERTY) or 0), context.partitionId(), lambda: bool(closing.poll(0))
    )


def leave_the_rest_unread() -> None:
    """For a task that ends with rows unread, so that pyspark will not use this process again.

    pyspark then reads those rows to no purpose, and the JVM looks for our answer only when it cannot write. So until
    the process ends, it pauses again and again.
    """
    signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.4))
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.5)
