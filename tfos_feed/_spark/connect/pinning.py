"""Keeps a planned query on the server, for as long as the client has its DataFrame."""

from __future__ import annotations

import _thread
import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pyspark import StorageLevel
from pyspark.sql.connect.plan import RemoveRemoteCachedRelation

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def pinned(frame: DataFrame) -> DataFrame:
    """Planned once, with its shuffles run now. A partition is kept on its executor's disk once it has been computed.

    Unlike `persist`, this is the session's own, and it changes nobody's other queries.
    """
    with _active(frame.sparkSession):
        kept = frame.localCheckpoint(eager=False, storageLevel=StorageLevel.DISK_ONLY)
    relation: Any = kept._plan
    # pyspark's own `__del__` calls the server in whatever thread drops it, and at times that call never returns.
    relation._spark_session = None
    weakref.finalize(relation, _let_go, frame.sparkSession.client, copy.copy(relation)).atexit = False
    return kept


@contextlib.contextmanager
def _active(session: Any) -> Iterator[None]:
    """pyspark gives a checkpoint to the thread's active session, whichever has made it."""
    of_thread = type(session)._active_session
    before, of_thread.session = getattr(of_thread, "session", None), session
    try:
        yield
    finally:
        of_thread.session = before


def _let_go(client: Any, relation: Any) -> None:
    def call() -> None:
        with contextlib.suppress(Exception):  # The session may have ended, and the relation with it.
            client.execute_command(RemoveRemoteCachedRelation(relation).command(client))

    # This may be the garbage collector's call, amid any other, and `threading` takes locks.
    with contextlib.suppress(RuntimeError):  # The program is exiting.
        _thread.start_new_thread(call, ())
