"""A training loop's calls: `restore` once, `step` after each step, and `save` after each epoch."""

import itertools
import os
import shutil
from typing import TYPE_CHECKING, Any

import numpy as np

from tfos_feed._core import checkpoint
from tfos_feed._worker.checkpoints.moments import Moments
from tfos_feed._worker.checkpoints.saver import Saver, storage_errors

if TYPE_CHECKING:
    from tfos_feed._worker.context import Context

_NOT_EXACT = (
    "the rest of this epoch may repeat or miss rows. Before the checkpoint, the input changed, the workers took "
    "unequal batches, or the dataset was filtered, shuffled or batched again after the feed."
)
_STARTS_OVER = (
    "the checkpoint does not know which rows its steps had, as they did not come from a pass of feed.batches or "
    "feed.dataset over an RDD or a DataFrame. The weights go on, and the epoch's rows start over."
)

_timers = itertools.count()


class Loop:
    def __init__(self, context: "Context", every_steps: int | None, every_seconds: float | None) -> None:
        super().__init__()
        self._context, self._position = context, context.mgr._position
        self._root, arguments, self._manifest = context._link.recovery.checkpoint_to_restore()
        self._saver = Saver(self._position, self._root, arguments, context._saving_to)
        self._owners: dict[str, Any] = {}
        self._epoch = self._step = 0  # The epochs that are done, and the steps of the next.
        self._every_steps, self._moments = every_steps, None
        self._position.wants_ids |= bool(every_steps or every_seconds)
        if every_seconds:
            self._moments = Moments(context._link, f"checkpoint timer {next(_timers)}", every_seconds)

    def restore(self, model: Any, optimizer: Any = None) -> int:
        """Loads the newest checkpoint into them, if there is one, and returns how many epochs it has done."""
        self._owners = {"model": model, "optimizer": optimizer}
        manifest, position = self._manifest, self._position
        if manifest is None or position.saved:
            self._epoch = position.saved
            return 0
        if not getattr(model, "built", True):
            raise ValueError(
                "A checkpoint can only be restored into a model that is built: give it a keras.Input."
            )
        if optimizer is not None and not getattr(optimizer, "built", True):
            self._build(model, optimizer)
        folder = f"{self._root}/{checkpoint.folder_name(*manifest.moment)}"
        with storage_errors(f"read the checkpoint {folder}"):
            local = self._context.input_path(f"{folder}/{checkpoint.STATE}")
        with np.load(local) as state:
            _assign(self._variables(), state, folder)
        shutil.rmtree(os.path.dirname(local))
        self._epoch, self._step = manifest.moment
        position.epoch, position.resumed, position.cursor = manifest.passes, manifest.epoch, manifest.cursor
        position.rest, position.interrupted = manifest.rest, manifest.passes if manifest.step else None
        if manifest.step and not (manifest.rest and manifest.rest.exact) and self._context.is_chief:
            position.link.warn(_NOT_EXACT if manifest.rest else _STARTS_OVER)
        return int(manifest.epoch)

    def save(self, epochs_done: int) -> None:
        """Saves what was given to `restore`. Every worker calls it, and the chief writes."""
        position = self._position
        self._check_restored("save")
        if epochs_done <= position.saved:
            raise ValueError(
                f"Epoch {position.saved} has been saved, so epoch {epochs_done} cannot follow it. A checkpoint "
                "folder holds one run of epochs: give a second fit its initial_epoch."
            )
        position.saved, self._epoch, self._step = epochs_done, epochs_done, 0
        position.trail.end_epoch()
        self._saver.after_epoch(epochs_done, self._values)

    def step(self) -> None:
        """Every worker calls it, after each of its steps."""
        self._check_restored("step")
        self._stepped(1)

    def _stepped(self, steps: int) -> None:
        for _ in range(steps):
            self._position.trail.step()
        self._step += steps
        by_time = self._moments and self._moments.is_due_after(steps)
        if by_time or (self._every_steps and self._step % self._every_steps < steps):
            self._saver.in_epoch(self._epoch, self._step, self._values)

    def _build(self, model: Any, optimizer: Any) -> None:
        optimizer.build(model.trainable_variables)

    def _check_restored(self, call: str) -> None:
        if not self._owners:
            raise ValueError(f"Call restore(model, optimizer) before {call}, even on a first run.")

    def _values(self) -> dict[str, np.ndarray]:
        return {name: _stored(variable) for name, variable in self._variables().items()}

    def _variables(self) -> dict[str, Any]:
        # Reading a metric is a collective operation, and the chief is alone here.
        metrics = set(map(id, getattr(self._owners["model"], "metrics_variables", ())))
        return {
            f"{name}_{number}": variable
            for name, owner in self._owners.items()
            for number, variable in enumerate(
                v for v in getattr(owner, "variables", ()) if id(v) not in metrics
            )
        }


def _stored(variable: Any) -> Any:
    value = np.asarray(variable.numpy())  # A copy.
    return value.astype(np.float32) if value.dtype.name == "bfloat16" else value


def _assign(variables: dict[str, Any], state: Any, folder: str) -> None:
    other = f"The checkpoint {folder} is from a different model or optimizer"
    advice = "Use another checkpoint_dir, or resume=False."
    if set(state.files) != set(variables):
        raise ValueError(
            f"{other}: it has {len(state.files)} variables, and this one has {len(variables)}. {advice}"
        )
    for name, variable in variables.items():
        value = state[name]
        if value.shape != tuple(variable.shape):
            label = getattr(variable, "path", variable.name)
            raise ValueError(
                f"{other}: {label} is {value.shape} there, and {tuple(variable.shape)} here. {advice}"
            )
        variable.assign(value)
