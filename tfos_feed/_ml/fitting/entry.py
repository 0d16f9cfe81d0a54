"""The `map_fun` behind `tfos_feed.ml`. The driver imports it too, so Keras is imported late."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tfos_feed._ml.job import Fitted, Training

if TYPE_CHECKING:
    from tfos_feed._worker.context import Context


@contextlib.contextmanager
def _importing_quickly() -> Iterator[None]:
    """Keras's import is most of a small fit. The objects that it makes last, so none is searched for garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def train(job: Training, ctx: Context) -> Fitted | None:
    if ctx.rank is None:
        return None
    with _importing_quickly():
        from tfos_feed._ml.fitting import training
    return training.fit(job, ctx)
