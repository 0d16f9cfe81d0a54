"""The `map_fun` behind `tfos_feed.ml`. The driver imports it too, so Keras is imported late."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

from tfos_feed._ml.job import Fitted, Training

# Keras imports these if it can, for folders of audio and for its scikit-learn wrappers. A fit uses neither.
_NOT_FOR_A_FIT = ("scipy.signal", "sklearn")


@contextlib.contextmanager
def _importing_quickly() -> Iterator[None]:
    """Keras's import is most of a small fit. The objects that it makes last, so none is searched for garbage."""
    hidden = [name for name in _NOT_FOR_A_FIT if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden, None))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]


def train(job: Training, ctx: Any) -> Fitted | None:
    if ctx.rank is None:
        return None
    with _importing_quickly():
        from tfos_feed._ml.fitting import training
    return training.fit(job, ctx)
