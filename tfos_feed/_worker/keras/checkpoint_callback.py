"""`ctx.checkpoint_callback()`."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tensorflow import keras

from tfos_feed._core import checkpoint
from tfos_feed._core.checkpoint import Manifest

if TYPE_CHECKING:
    from tfos_feed._worker.context import Context


class CheckpointCallback(keras.callbacks.Callback):
    """For `fit`. A custom loop calls `restore` once, and `save` after each epoch."""

    def __init__(self, context: "Context") -> None:
        super().__init__()
        self._context, self._position = context, context.mgr._position
        self._root, self._arguments, self._manifest = context._link.recovery.checkpoint_to_restore()
        self._owners: dict[str, Any] = {}

    def on_train_begin(self, logs: Any = None) -> None:
        if not hasattr(self.model, "_initial_epoch"):
            raise TypeError(
                "With Keras 2, call the callback's restore and save, and give fit its initial_epoch."
            )
        self.model._initial_epoch = self.restore(self.model, self.model.optimizer) or None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.save(epoch + 1)

    def on_train_end(self, logs: Any = None) -> None:
        self.model._initial_epoch = None

    def restore(self, model: Any, optimizer: Any = None) -> int:
        """Loads the newest checkpoint into them, if there is one, and returns how many epochs it has done."""
        self._owners = {"model": model, "optimizer": optimizer}
        manifest, position = self._manifest, self._position
        if manifest is None or position.saved:
            return 0
        if not getattr(model, "built", True):
            raise ValueError(
                "A checkpoint can only be restored into a model that is built: give it a keras.Input."
            )
        if optimizer is not None and not getattr(optimizer, "built", True):
            with (
                self._context.strategy().scope() if _is_distributed(model) else keras.name_scope("optimizer")
            ):
                optimizer.build(model.trainable_variables)
        folder = f"{self._root}/{checkpoint.folder_name(manifest.epoch)}"
        local = self._context.input_path(f"{folder}/{checkpoint.STATE}")
        with np.load(local) as state:
            _assign(self._variables(), state, folder)
        shutil.rmtree(os.path.dirname(local))
        position.epoch = position.resumed = manifest.epoch
        position.cursor = manifest.cursor
        return int(manifest.epoch)

    def save(self, epochs_done: int) -> None:
        """Saves what was given to `restore`. Every worker calls it, and the chief writes."""
        context, position = self._context, self._position
        if not self._owners:
            raise ValueError("Call restore(model, optimizer) before save, even on a first run.")
        if epochs_done <= position.saved:
            raise ValueError(
                f"Epoch {position.saved} has been saved, so epoch {epochs_done} cannot follow it. A checkpoint "
                "folder holds one run of epochs: give a second fit its initial_epoch."
            )
        position.saved = epochs_done
        if not context.is_chief or context._link.terminated:
            return
        with context._saving_to(self._root, publishes=True) as published:
            folder = Path(published, checkpoint.folder_name(epochs_done))
            folder.mkdir()
            np.savez(folder / checkpoint.STATE, **{name: _stored(v) for name, v in self._variables().items()})
            manifest = Manifest(
                epochs_done, self._arguments, _sha256(folder / checkpoint.STATE), position.cursor
            )
            (folder / checkpoint.MANIFEST).write_text(manifest.to_json())
        context._link.recovery.checkpoint_saved(epochs_done)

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


def _is_distributed(model: Any) -> bool:
    return any(hasattr(getattr(v, "value", v), "distribute_strategy") for v in model.trainable_variables[:1])


def _stored(variable: Any) -> Any:
    value = np.asarray(variable.numpy())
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


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
