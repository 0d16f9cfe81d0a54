"""The callbacks that an estimator adds to every fit."""

from __future__ import annotations

import math

import numpy as np
from tensorflow import keras

from tfos_feed._ml.job import NotFinite
from tfos_feed._tensorflow.aliases import Logs
from tfos_feed._worker.link import Link


class Interrupted(Exception):
    """Ends `fit` with no further callback, so that none takes the part of an epoch for a whole one."""


class EndIfInterrupted(keras.callbacks.Callback):
    """It comes first. At Ctrl-C the feed ends at one step on all workers, and so Keras ends its epoch."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        self._link.running_loss = float((logs or {}).get("loss", 0))

    def on_test_begin(self, logs: Logs | None = None) -> None:
        self._check()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self._check()

    def _check(self) -> None:
        if any(self._link.gather("interrupted", self._link.terminated)):
            raise Interrupted


class StopIfNotFinite(keras.callbacks.Callback):
    """Logs and weights are the same on all workers, so all raise at one step."""

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        self._epoch = epoch + 1

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if not math.isfinite(loss := (logs or {}).get("loss", 0)):
            raise NotFinite(f"The loss became {loss} in step {batch + 1:,} of epoch {self._epoch}.")

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if not math.isfinite(loss := (logs or {}).get("val_loss", 0)):
            raise NotFinite(f"The validation loss became {loss} after epoch {epoch + 1}.")
        self.check_weights()

    def check_weights(self) -> None:
        for variable in self.model.weights:
            if np.isnan(value := variable.numpy()).any() or (variable.trainable and np.isinf(value).any()):
                name = getattr(variable, "path", variable.name)
                raise NotFinite(f"The weight {name!r} became NaN or infinite in epoch {self._epoch}.")
