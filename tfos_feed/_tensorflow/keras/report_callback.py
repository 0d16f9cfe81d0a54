"""`ctx.report_callback()`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorflow import keras

from tfos_feed._tensorflow.aliases import Logs
from tfos_feed._worker.link import Link


class ReportCallback(keras.callbacks.Callback):
    def __init__(self, link: Link, report: Callable[[dict[str, Any]], bool]) -> None:
        super().__init__()
        self._link, self._report, self._epochs = link, report, 0
        self._rank = -1 if link.rank is None else link.rank

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self._epochs = 0
        self._link.reports.fitting(self._rank, True)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._epochs += 1
        self._report({"epoch": epoch, **(logs or {})})
        if self._link.reports.epoch_reported(self._rank, self._epochs):
            self._link.stop.halt()
            self.model.stop_training |= self._link.stop.reached

    def on_train_end(self, logs: Logs | None = None) -> None:
        self._link.reports.fitting(self._rank, False)
