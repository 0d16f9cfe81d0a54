"""Where a worker is stuck, read off its stack, for the message of a timeout."""

import dataclasses
import re
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType

from tfos_feed._core.messages import WorkerStatus

_COLLECTIVE = re.compile(r"tensorflow/.*(cross_device_|collective_)\w+\.py$")


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


class MainThread:
    """Sees from outside where the thread that made it is stuck."""

    def __init__(self, gather: CodeType) -> None:
        self._ident, self._gather = threading.get_ident(), gather
        self._stuck: tuple[FrameType, int, float] | None = None

    def has_moved(self) -> None:
        self._stuck = None

    def add_to(
        self, status: WorkerStatus, stepping: str | None, in_lockstep: bool, now: float
    ) -> WorkerStatus:
        top = sys._current_frames().get(self._ident)
        codes = [frame.f_code for frame in outwards(top)]
        gathering = self._gather in codes
        # An eager collective runs in a pool of threads, and this one waits in the standard library.
        in_collective = gathering or any(_COLLECTIVE.search(code.co_filename) for code in codes)
        if top is None or not (in_collective or "/tensorflow/" in top.f_code.co_filename):
            self._stuck = None
            return status
        if not self._stuck or self._stuck[:2] != (top, top.f_lasti):
            self._stuck = top, top.f_lasti, now
        return dataclasses.replace(
            status,
            op_seconds=now - self._stuck[2],
            in_collective=in_collective or stepping is not None,
            stepping=stepping,
            gathering=gathering,
            in_lockstep=in_lockstep,
            serving=top.f_code.co_filename.endswith("server_lib.py") and top.f_code.co_name == "join",
        )
