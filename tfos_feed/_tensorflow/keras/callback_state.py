"""The state of a fit's callbacks. Keras's own have no method for it, so its attributes are listed here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from tfos_feed._tensorflow.aliases import Logs
from tfos_feed._worker.checkpoints import items
from tfos_feed._worker.checkpoints.items import Items

_ATTRIBUTES = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_weights", "best_epoch"),
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    "OrbaxCheckpoint": ("best", "_batches_seen_since_last_saving", "_last_batch_seen", "_total_batches_seen"),
    "ReduceLROnPlateau": ("best", "wait", "cooldown_counter"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
    "TensorBoard": ("_global_train_batch", "_global_test_batch"),
}


def check(callbacks: Iterable[keras.callbacks.Callback]) -> None:
    """Before the first step. A state that only a later one brings about is found out at its checkpoint."""
    for callback in callbacks:
        if hasattr(callback, "get_state") != hasattr(callback, "set_state"):
            raise TypeError(
                f"{type(callback).__name__} needs both get_state and set_state, to be in a checkpoint."
            )
    of_the_users(callbacks)


def of_keras(callbacks: Iterable[keras.callbacks.Callback]) -> Items:
    """Also of their subclasses. Keras replaces these values and never changes them, so they are not copied."""
    return {
        name: {each: getattr(callback, each) for each in _attributes_of(callback) if hasattr(callback, each)}
        for name, callback in _named(callbacks)
        if _attributes_of(callback)
    }


def of_the_users(callbacks: Iterable[keras.callbacks.Callback]) -> Items:
    states = {}
    for name, callback in _named(callbacks):
        if hasattr(callback, "get_state"):
            state = callback.get_state()
            try:
                states[name] = items.copy_of(state)
            except TypeError as error:
                raise TypeError(f"{type(callback).__name__}.get_state cannot be saved: {error}.") from None
    return states


def put_back(callbacks: Iterable[keras.callbacks.Callback], kerass: Items, users: Items) -> None:
    """A callback that the checkpoint does not know starts afresh."""
    for name, callback in _named(callbacks):
        vars(callback).update(kerass.get(name, {}))
        if name in users and hasattr(callback, "set_state"):
            callback.set_state(users[name])


def plain_logs(logs: Logs) -> Logs:
    """A callback may put anything into the logs. What no checkpoint can hold is kept as its text."""

    def plain(value: Any) -> Any:
        try:
            return items.copy_of(value)
        except TypeError:
            return repr(value)

    return {name: plain(value) for name, value in logs.items()}


def replay(callbacks: Iterable[keras.callbacks.Callback], history: list[Any]) -> None:
    """Tells those that keep a record of the epochs from before the checkpoint."""
    for callback in callbacks:
        has_emptied_its_file = isinstance(callback, keras.callbacks.CSVLogger) and not callback.append
        if has_emptied_its_file or isinstance(callback, keras.callbacks.History):
            for epoch, logs in history:
                callback.on_epoch_end(epoch, dict(logs))


def _attributes_of(callback: keras.callbacks.Callback) -> list[str]:
    kinds = (kind for kind in type(callback).__mro__ if kind.__module__.startswith("keras."))
    return [name for kind in kinds for name in _ATTRIBUTES.get(kind.__name__, ())]


def _named(callbacks: Iterable[keras.callbacks.Callback]) -> Iterator[tuple[str, keras.callbacks.Callback]]:
    """By their class, and their number among those of that class."""
    seen: Counter[str] = Counter()
    for callback in callbacks:
        kind = type(callback).__name__
        seen[kind] += 1
        yield f"{kind} {seen[kind]}", callback
