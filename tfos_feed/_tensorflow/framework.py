"""TensorFlow as the worker's `Framework`. It is imported only when the program first needs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tfos_feed._columns.request import Request
from tfos_feed._columns.shaping import Shaper
from tfos_feed._tensorflow.keras import loading
from tfos_feed._worker.checkpoints.saver import Saver
from tfos_feed._worker.framework import FedRows, Framework, Read
from tfos_feed._worker.link import Link

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

    from tfos_feed._tensorflow.strategy import Strategies


class TensorFlow(Framework):
    def __init__(self, link: Link, release_port: Callable[[], None]) -> None:
        self._link, self._release_port = link, release_port

    @functools.cached_property
    def _strategies(self) -> Strategies:
        loading.patch_keras()
        from tfos_feed._tensorflow.strategy import Strategies

        return Strategies(self._link, self._release_port)

    def before_map_fun(self) -> None:
        loading.patch_keras_on_import()

    def strategy(self, communication_options: object, batch_norm: str) -> tf.distribute.Strategy:
        loading.patch_keras()
        return self._strategies.get(communication_options, batch_norm)

    def before_a_dataset(self) -> None:
        self._strategies.prepare()

    def dataset(
        self,
        request: Request,
        shaper: Shaper,
        read: Read,
        per_row: Callable[..., Any] | None,
        rows: FedRows | None,
    ) -> tf.data.Dataset:
        from tfos_feed._tensorflow import source

        return source.build(self._link, request, shaper, read, per_row, rows)

    def warn_if_training_apart(self) -> None:
        self._strategies.warn_if_separate()

    def adapt(
        self, saver: Saver, layers: Mapping[Any, keras.Layer], fill_null: object, truncate: object
    ) -> None:
        from tfos_feed._tensorflow.keras import adapt

        adapt.adapt(saver.position, saver.folder, layers, fill_null, truncate)

    def local_model(self, model: keras.Model) -> keras.Model:
        from tfos_feed._tensorflow.keras import local_model, starting

        copy = local_model.copy_outside_strategy(model, self._link.setup.folder)
        starting.mark_as_separate(copy)
        return copy

    def report_callback(self, report: Callable[[Mapping[str, Any]], bool]) -> keras.callbacks.Callback:
        from tfos_feed._tensorflow.keras.report_callback import ReportCallback

        return ReportCallback(self._link, report)

    def checkpoint_callback(
        self, saver: Saver, every_steps: int | None, every_seconds: float | None
    ) -> keras.callbacks.Callback:
        loading.patch_keras()
        from tfos_feed._tensorflow.keras.checkpoint_callback import CheckpointCallback

        return CheckpointCallback(saver, every_steps, every_seconds)
