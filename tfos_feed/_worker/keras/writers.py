"""Keras's callbacks that write somewhere, which take for granted that they are the only ones."""

import functools
import os
import socket
from typing import Any

import keras
import tensorflow as tf

from tfos_feed._worker import stacks
from tfos_feed._worker.keras import internals

_TARGETS = {
    "CSVLogger": ("filename",),
    "ModelCheckpoint": ("filepath",),
    "OrbaxCheckpoint": ("directory",),
    "RemoteMonitor": ("root", "path"),
    "TensorBoard": ("log_dir",),
}
_BACKUP = "a backup"  # One for the cluster, wherever each worker would keep it.


def _target(callback: Any) -> object:
    """What two workers must not both write to. A class of the user's own may do more than write."""
    if not type(callback).__module__.startswith("keras."):
        return None
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        return _BACKUP
    place = "".join(str(getattr(callback, name)) for name in _TARGETS.get(type(callback).__name__, ()))
    return place and (place if "://" in place else (socket.gethostname(), os.path.abspath(place)))


def _take_state_from(model: Any, is_source: bool) -> None:
    strategy = model.distribute_strategy
    metrics = set(map(id, model.metrics_variables))
    variables = [v for v in (*model.variables, *model.optimizer.variables) if id(v) not in metrics]
    for variable in variables:
        value = tf.convert_to_tensor(variable.value)
        wide = tf.cast(value if is_source else tf.zeros_like(value), tf.float64)
        variable.assign(tf.cast(strategy.reduce("SUM", wide, None), value.dtype))


@functools.cache
def install() -> None:
    """Of the workers that name one target, the first writes. What one of them restores, all go on from."""
    kind = keras.callbacks.CallbackList
    stock_set_model, stock_begin = kind.set_model, kind.on_train_begin

    @functools.wraps(stock_set_model)
    def set_model(callbacks: Any, model: Any) -> None:
        link = getattr(getattr(model, "distribute_strategy", None), "_link", None)
        if link and link.in_lockstep and stacks.model_starting_to_fit() is model:
            everyones = link.gather("writers", (link.rank, list(map(_target, callbacks.callbacks))))
            taken = [each for rank, targets in everyones if rank < link.rank for each in targets if each]
            callbacks.callbacks = [each for each in callbacks.callbacks if _target(each) not in taken]
            callbacks._backup_rank = next((rank for rank, targets in everyones if _BACKUP in targets), None)
        stock_set_model(callbacks, model)

    @functools.wraps(stock_begin)
    def on_train_begin(callbacks: Any, logs: Any = None) -> None:
        stock_begin(callbacks, logs)
        if (source := getattr(callbacks, "_backup_rank", None)) is not None:
            model, link = callbacks.model, callbacks.model.distribute_strategy._link
            epoch = dict(link.gather("backup", (link.rank, internals.first_epoch(model))))[source]
            if epoch is not None:
                internals.set_first_epoch(model, epoch)
                _take_state_from(model, link.rank == source)

    kind.set_model, kind.on_train_begin = set_model, on_train_begin
