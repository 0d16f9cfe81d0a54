"""What Keras is doing, read off the stack, since it does not say."""

import itertools
import sys
from types import FrameType
from typing import Any

from tfos_feed._worker.link import outwards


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
