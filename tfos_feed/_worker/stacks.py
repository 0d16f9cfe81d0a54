"""What TensorFlow and Keras are doing, read off the stack, since they do not say."""

import dataclasses
import itertools
import re
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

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


def _trainer_frames(top: FrameType | None, *names: str) -> list[FrameType]:
    """Innermost first."""
    return [f for f in outwards(top) if f.f_code.co_name in names and "keras/src/" in f.f_code.co_filename]


def is_peeking() -> bool:
    """Whether, in any thread, Keras 3's `fit` or `evaluate` is at the batch that it builds the model from.

    That is before their `logs` exist. A peek that is prefetched can read a short pass to its end,
    and must not be taken for an epoch.
    """
    for top in sys._current_frames().values():
        calls = [
            f for f in _trainer_frames(top, "fit", "evaluate") if "_maybe_symbolic_build" in f.f_code.co_names
        ]
        if calls and "logs" not in calls[-1].f_locals:
            return True
    return False


def is_building() -> bool:
    """Whether this thread is in Keras's peek."""
    return bool(_trainer_frames(sys._getframe(), "_maybe_symbolic_build"))


def model_starting_to_fit() -> Any:
    calls = _trainer_frames(sys._getframe(), "fit")
    return calls[0].f_locals.get("self") if calls and "logs" not in calls[0].f_locals else None


def epoch_iterator_of_fit() -> Any:
    calls = _trainer_frames(sys._getframe(), "fit")
    return calls[0].f_locals.get("epoch_iterator") if calls else None


def model_asking_for_batches() -> Any:
    """The model whose `fit` or `evaluate` is having the strategy distribute a dataset."""
    _, _, *callers = outwards(sys._getframe())
    own = list(itertools.takewhile(lambda frame: "keras/src/" in frame.f_code.co_filename, callers))
    is_asking = len(own) > 1 and own[1].f_code.co_name in ("fit", "evaluate")
    return own[1].f_locals.get("self") if is_asking else None


def is_inside(function: str) -> bool:
    return bool(_trainer_frames(sys._getframe(), function))


def is_in_a_layer() -> bool:
    calls = _trainer_frames(sys._getframe(), "__call__")
    return any(frame.f_code.co_filename.endswith("layers/layer.py") for frame in calls)
