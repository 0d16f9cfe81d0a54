"""`ctx.checkpoint_callback()`: a training loop's calls, made from `fit`."""

from typing import Any

from tensorflow import keras

from tfos_feed._worker.checkpoints.loop import Loop
from tfos_feed._worker.keras import fitting


class CheckpointCallback(Loop, keras.callbacks.Callback):
    _short_epoch: "_ShortEpoch | None" = None

    def on_train_begin(self, logs: Any = None) -> None:
        if not hasattr(self.model, "_initial_epoch"):
            raise TypeError(
                "With Keras 2, call the callback's restore and save, and give fit its initial_epoch."
            )
        self.model._initial_epoch = self.restore(self.model, self.model.optimizer) or None
        if self._step:
            rest, batch = self._position.rest, self._position.tally.batch_size * self._context.num_workers
            self._short_epoch = _ShortEpoch(
                self._step * rest.global_batch // batch if rest and batch else self._step
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._short_epoch:
            self._short_epoch.end(pass_is_over=self._position.epoch != self._position.interrupted)
            self._short_epoch = None
        self.save(epoch + 1)

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None
        self._saver.wait()

    def _build(self, model: Any, optimizer: Any) -> None:
        with self._context.strategy().scope() if _is_distributed(model) else keras.name_scope("optimizer"):
            super()._build(model, optimizer)


class MidEpochCallback(CheckpointCallback):
    """A class of its own, as Keras waits for each step's logs once a callback has a method for steps."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._stepped(int(self.model.steps_per_execution))


class _ShortEpoch:
    """Keras takes its first epoch's steps for those of all, and counts `steps_per_epoch` from 0."""

    def __init__(self, steps_done: int) -> None:
        self._iterator = fitting.epoch_iterator_of_fit()
        self._given = self._iterator.steps_per_epoch
        self._iterator.steps_per_epoch = self._given and max(self._given - steps_done, 1)

    def end(self, pass_is_over: bool) -> None:
        self._iterator.steps_per_epoch = None
        is_endless = self._iterator.num_batches is None
        self._iterator.steps_per_epoch = self._given
        if not self._given or (pass_is_over and not is_endless):
            self._iterator.reset()


def _is_distributed(model: Any) -> bool:
    return any(hasattr(getattr(v, "value", v), "distribute_strategy") for v in model.trainable_variables[:1])
