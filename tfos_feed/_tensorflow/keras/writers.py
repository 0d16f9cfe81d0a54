"""Keras's callbacks that write somewhere, which take for granted that they are the only ones."""

from __future__ import annotations

import os
import re
import socket

import keras
import tensorflow as tf

from tfos_feed._tensorflow.keras.team import Team
from tfos_feed._worker.exceptions import USE_OUTPUT_DIR

_PATHS = {
    "BackupAndRestore": "backup_dir",
    "CSVLogger": "filename",
    "ModelCheckpoint": "filepath",
    "TensorBoard": "log_dir",
}
_TARGETS = {
    **{kind: (attribute,) for kind, attribute in _PATHS.items()},
    "OrbaxCheckpoint": ("directory",),
    "RemoteMonitor": ("root", "path"),
}
_BACKUP = "a backup"  # One for the cluster, wherever each worker would keep it.


def check_file_systems(callbacks: list[keras.callbacks.Callback]) -> None:
    """Most write for the first time after an epoch, and would only then find out that they cannot."""
    schemes = tf.io.gfile.get_registered_schemes()
    for callback in callbacks:
        kinds = {kind.__name__ for kind in type(callback).__mro__}
        for path in (str(getattr(callback, _PATHS[kind], "")) for kind in kinds & _PATHS.keys()):
            if (scheme := re.match(r"([a-zA-Z][\w+.-]+):/", path)) and scheme[1] not in schemes:
                raise ValueError(
                    f"{type(callback).__name__} points at {path!r}, which TensorFlow cannot open. {USE_OUTPUT_DIR}"
                )


def _target(callback: keras.callbacks.Callback) -> object:
    """What two workers must not both write to. A class of the user's own may do more than write."""
    if not type(callback).__module__.startswith("keras."):
        return None
    if isinstance(callback, keras.callbacks.BackupAndRestore):
        return _BACKUP
    place = "".join(str(getattr(callback, name)) for name in _TARGETS.get(type(callback).__name__, ()))
    return place and (place if "://" in place else (socket.gethostname(), os.path.abspath(place)))


def share_out(
    callbacks: list[keras.callbacks.Callback], team: Team
) -> tuple[list[keras.callbacks.Callback], int | None]:
    """Of the workers that name one target, the first writes. Gives this one's callbacks, and who keeps the backup."""
    everyones = team.gather("writers", (team.rank, list(map(_target, callbacks))))
    taken = [each for rank, targets in everyones if rank < team.rank for each in targets if each]
    backup_rank = next((rank for rank, targets in everyones if _BACKUP in targets), None)
    return [each for each in callbacks if _target(each) not in taken], backup_rank
