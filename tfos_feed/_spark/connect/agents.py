"""A session has an agent only while it needs one, and for a moment longer."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tfos_feed._spark.connect.link import Link

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_LOOK_SECONDS = 0.1
_BETWEEN_CALLS_SECONDS = 2.0  # One call for a file is mostly followed by others.


@dataclass
class _Use:
    link: Link
    users: int = 0
    idle_until: float = 0.0
    warm_until: float = 0.0

    @property
    def is_over(self) -> bool:
        is_wanted = time.monotonic() < max(self.idle_until, self.warm_until) and not _exiting.is_set()
        return not (self.users or is_wanted)


_lock = threading.RLock()
_exiting = threading.Event()
_uses: dict[SparkSession, _Use] = {}


@contextlib.contextmanager
def using(session: SparkSession, idle: float = _BETWEEN_CALLS_SECONDS, warm: float = 0.0) -> Iterator[Link]:
    """The agent then stays for the `idle` seconds of its last user, and for the `warm` seconds of any."""
    with _lock:
        if session.client.is_closed:
            raise OSError("The Spark session has been stopped.")
        if session not in _uses or _uses[session].link.problem:
            _uses[session] = _Use(Link(session))
            arguments = session, _uses[session]
            threading.Thread(target=_watch, args=arguments, name="tfos_feed agent", daemon=True).start()
        use = _uses[session]
        use.users += 1
    try:
        yield use.link
    finally:
        with _lock:
            use.users, now = use.users - 1, time.monotonic()
            use.idle_until, use.warm_until = now + idle, max(use.warm_until, now + warm)
        _end_if_due(session, use)


def _watch(session: SparkSession, use: _Use) -> None:
    while not _end_if_due(session, use):
        time.sleep(_LOOK_SECONDS)


def _end_if_due(session: SparkSession, use: _Use) -> bool:
    with _lock:
        is_due = use.is_over or bool(use.link.problem) or (session.client.is_closed and not use.users)
        if is_due and _uses.get(session) is use:
            del _uses[session]
    if is_due:
        use.link.end()
    return is_due


@atexit.register
def _end_idle_ones() -> None:
    """Those in use end with their clusters, which are shut down after this."""
    _exiting.set()
    for session, use in list(_uses.items()):
        _end_if_due(session, use)
