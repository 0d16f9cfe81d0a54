"""Keras's callbacks that write somewhere, which take for granted that they are the only ones."""

import os
import socket
from typing import Any

import keras

from tfos_feed._worker.keras.team import Team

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


def share_out(callbacks: list[Any], team: Team) -> tuple[list[Any], int | None]:
    """Of the workers that name one target, the first writes. Gives this one's callbacks, and who keeps the backup."""
    everyones = team.gather("writers", (team.rank, list(map(_target, callbacks))))
    taken = [each for rank, targets in everyones if rank < team.rank for each in targets if each]
    backup_rank = next((rank for rank, targets in everyones if _BACKUP in targets), None)
    return [each for each in callbacks if _target(each) not in taken], backup_rank
