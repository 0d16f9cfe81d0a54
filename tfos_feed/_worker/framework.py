"""What the worker's core asks of a framework. It imports none itself: `main.py` hands it TensorFlow's."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from tfos_feed._columns.request import Request
from tfos_feed._columns.shaping import Shaper
from tfos_feed._worker.batches.batching import Batch
from tfos_feed._worker.checkpoints.saver import Saver
from tfos_feed._worker.link import Link

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

Read = Callable[
    [Request, Shaper, bool], Generator[Batch, None, None]
]  # One pass; or with True, a look at one.


@dataclass(frozen=True)
class FedRows:
    """What is known of the rows of `train`, as against those that are scored."""

    is_stream: Callable[[], bool]
    steps: Callable[[Request], int | None]
    on_training: Callable[[], None]  # Called when a dataset has given more than a look.


class Framework(Protocol):
    def before_map_fun(self) -> None: ...

    def strategy(self, communication_options: object, batch_norm: str) -> tf.distribute.Strategy: ...

    def before_a_dataset(self) -> None:
        """Of the training rows."""

    def dataset(
        self,
        request: Request,
        shaper: Shaper,
        read: Read,
        per_row: Callable[..., Any] | None,
        rows: FedRows | None,
    ) -> tf.data.Dataset: ...

    def warn_if_training_apart(self) -> None:
        """Several workers train on a dataset, and may have no strategy between them."""

    def adapt(self, saver: Saver, layers: Mapping[Any, Any], fill_null: object, truncate: object) -> None: ...

    def local_model(self, model: keras.Model) -> keras.Model: ...

    def report_callback(self, report: Callable[[Mapping[str, Any]], bool]) -> keras.callbacks.Callback: ...

    def checkpoint_callback(
        self, saver: Saver, every_steps: int | None, every_seconds: float | None
    ) -> keras.callbacks.Callback: ...


# From the link, and a function that frees the port which was kept for the framework.
MakeFramework = Callable[[Link, Callable[[], None]], Framework]
