"""`ctx.checkpoint_callback()`: a training loop's calls, made from `fit`, with all that Keras adds to the state."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras

from tfos_feed._tensorflow import dataset as datasets
from tfos_feed._tensorflow.aliases import Logs
from tfos_feed._tensorflow.keras import callback_state, fitting, internals, layer_state, mirroring
from tfos_feed._tensorflow.keras.epochs import EpochSteps
from tfos_feed._tensorflow.keras.team import team_of
from tfos_feed._worker.checkpoints import holdings as held
from tfos_feed._worker.checkpoints.holdings import Holdings, Mismatch, Variable
from tfos_feed._worker.checkpoints.items import Items
from tfos_feed._worker.checkpoints.loop import ONE_BATCH_A_STEP, Loop
from tfos_feed._worker.checkpoints.saver import own_items

_ONLY_AFTER_EPOCHS = (
    "this fit is saved only after each epoch. Its dataset ends by .take() or .repeat(count), and could not be resumed "
    "in the middle. Give fit steps_per_epoch in their place."
)


class CheckpointCallback(Loop, keras.callbacks.Callback):
    """Saves a training to `checkpoint_dir`, and resumes it from there. Give it to `fit`, or call it from a loop.

    Example:
        model.fit(feed.dataset(64), epochs=feed.num_epochs, callbacks=[ctx.checkpoint_callback()])
    """

    _fit: fitting.Call | None = None
    _steps: EpochSteps
    _preprocessing: list[Items] | None = None  # It stays the same for a phase, and may be large.
    _ends_with_the_pass = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        if not hasattr(self.model, "_initial_epoch"):
            raise TypeError(
                "With Keras 2, call the callback's restore and save, and give fit its initial_epoch."
            )
        self._fit = fit = fitting.running_fit()
        self._check_stream(fit.data)
        # It restores after the others have set themselves up, and saves after they have had their say.
        fit.last.append(
            keras.callbacks.LambdaCallback(
                on_train_begin=lambda _: self._after_train_begin(),
                on_epoch_begin=lambda epoch, _: self._after_epoch_begin(epoch),
                on_epoch_end=self._after_epoch_end,
            )
        )
        self._steps = EpochSteps(fit.epoch_iterator, self._before_step, self._after_step)
        self._counts_steps = True
        self._position.wants_ids |= bool(self._steps.per_epoch)
        self._begin(self.model, self.model.optimizer)
        if self._start:
            if not self.model.built or self._start.moment[1]:
                fitting.make_variables(self.model)
            self._put_back()
            self._choose_first_step()

    def on_train_end(self, logs: Logs | None = None) -> None:
        internals.set_first_epoch(self.model, None)
        self._position.on_micro_batch_read = self._fit = None
        self._position.leave_the_rest()
        self._folder.forget()
        self._saver.wait()

    def _check_stream(self, data: Any) -> None:
        takes_several = self.model.steps_per_execution > 1
        if self._position.keeps_offsets and (takes_several or datasets.is_regrouped(data)):
            raise ValueError(
                f"{ONE_BATCH_A_STEP} Leave out steps_per_execution, and filter the rows in Spark, not in tf.data."
            )

    def _choose_first_step(self) -> None:
        assert self._start and self._folder.found
        stored, rest = self._folder.read(self._start.moment), self._position.rest
        # A run that has ended well is resumed only to train on.
        has_stopped = stored.get("stopped") and not self._folder.found.has_finished
        is_over = self._is_over or has_stopped
        internals.set_first_epoch(self.model, self.params["epochs"] if is_over else self._epoch or None)
        if is_over:
            return
        steps, batch = self._step, self._position.tally.batch_size * self._link.briefing.workers
        if rest:
            self._steps.read_a_rest()
            if batch and batch != rest.global_batch:
                steps, self._ends_with_the_pass = steps * rest.global_batch // batch, True
        if rest or self._steps.per_epoch:
            self._steps.skip(steps)

    def _after_train_begin(self) -> None:
        assert self._fit
        callback_state.check(self._fit.callbacks)
        callback_state.replay(self._fit.active_callbacks, self._folder.histories[-1])
        if not self._step or self._is_over:
            self._put_back_all()

    def _after_epoch_begin(self, epoch: int) -> None:
        self._epoch = epoch
        if self._step:  # Keras has reset the metrics, and callbacks have begun this epoch a second time.
            self._put_back_all()
            self._put_back_metrics()
        self._folder.forget()

    def _before_step(self) -> bool:
        if self._ends_with_the_pass and self._position.trail.is_at_end:
            return False
        assert self._fit
        if self._is_due and not self._steps.per_epoch and datasets.has_its_own_end(self._fit.data):
            self._link.warn(_ONLY_AFTER_EPOCHS)
            self._is_due = self._position.keeps_offsets and self._position.stream.is_between
        self._save_if_due()
        return True

    def _after_step(self) -> None:
        self._count(int(self.model.steps_per_execution))

    def _after_epoch_end(self, epoch: int, logs: Logs) -> None:
        assert self._fit
        trail, self._ends_with_the_pass = self._position.trail, False
        self._steps.end_epoch(self.model.stop_training, trail.is_at_end)
        self._folder.histories[-1].append((epoch, callback_state.plain_logs(logs)))
        in_a_pass = self._steps.goes_on and datasets.is_from_a_feed(self._fit.data)
        is_last = self.model.stop_training or epoch + 1 == self.params["epochs"]
        if in_a_pass and trail.is_at_end and not (is_last or datasets.repeats(self._fit.data)):
            self._step = (
                0  # Keras finds the data's end in an empty epoch, which a resumed fit would leave out.
            )
        else:
            self._end_epoch(epoch + 1, in_a_pass)

    def _begin(self, model: keras.Model, optimizer: keras.Optimizer) -> None:
        self._preprocessing = None
        super()._begin(model, optimizer)

    def _build(self, optimizer: keras.Optimizer, variables: list[Variable]) -> None:
        strategy = (
            getattr(internals.tf_variable(variables[0]), "distribute_strategy", None) if variables else None
        )
        if team_of(strategy) and hasattr(optimizer, "built"):
            return mirroring.prepare_optimizer(strategy, optimizer, variables)
        with strategy.scope() if strategy else tf.name_scope("optimizer"):
            optimizer.build(variables)

    def _shared_items(self, holdings: Holdings) -> Items:
        if self._preprocessing is None:
            self._preprocessing = layer_state.of(holdings.parts)
        items = holdings.items() | {"preprocessing": self._preprocessing}
        if self._fit:
            items["callbacks"] = callback_state.of_keras(self._fit.callbacks)
            items["stopped"] = bool(self.model.stop_training)
        if self._fit and self._step:
            # In a fit, each replica's copy holds the state of all rows.
            items["metrics"] = [copies[0].numpy() for copies in _copies(self.model.metrics_variables)]
        return items

    def _own_items(self, holdings: Holdings) -> Items:
        states = [held.values_of(copies) for copies in _copies(internals.states_by_row(holdings.parts))]
        return {
            "states": states,
            "callbacks": callback_state.of_the_users(self._fit.callbacks if self._fit else []),
        }

    def _put_back_more(self, holdings: Holdings, stored: Items) -> None:
        if "preprocessing" in stored:
            layer_state.put_back(holdings.parts, stored["preprocessing"])
        states = own_items(stored, self._link.rank or 0).get("states", [])
        for copies, values in zip(_copies(internals.states_by_row(holdings.parts)), states, strict=False):
            if len(copies) == len(values):
                held.assign(copies, values, "model")

    def _put_back_all(self) -> None:
        assert self._fit
        self._put_back()
        if self._start and self._start.is_own:
            stored = self._folder.read(self._start.moment)
            users = own_items(stored, self._link.rank or 0).get("callbacks", {})
            callback_state.put_back(self._fit.callbacks, stored.get("callbacks", {}), users)

    def _put_back_metrics(self) -> None:
        assert self._start
        values = self._folder.read(self._start.moment).get("metrics")
        if values is None or not (
            self._position.rest or self._steps.per_epoch or self._position.stream.last_whole
        ):
            return  # The epoch starts over.
        variables = _copies(self.model.metrics_variables)
        if [tuple(copies[0].shape) for copies in variables] != [np.shape(value) for value in values]:
            raise Mismatch(
                f"The checkpoint {self._folder.path(self._start.moment)} was made in mid-epoch, with other metrics. "
                "Compile the model with those, or use resume=False."
            )
        for copies, value in zip(variables, values, strict=True):
            for copy in copies:
                copy.assign(value)


def _copies(variables: list[Variable]) -> list[list[Any]]:
    """Of each variable, those on this worker's replicas."""
    plain = map(internals.tf_variable, variables)
    return [
        list(each.values) if isinstance(each, tf.distribute.DistributedValues) else [each] for each in plain
    ]
