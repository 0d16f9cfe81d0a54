"""A JVM thread of its own for each of our jobs, also with PYSPARK_PIN_THREAD=false.

Spark keeps a job's tags and properties by JVM thread, and Py4J serves each connection with one. Unpinned, all Python
threads draw on one pool of connections: our tags would stay on threads that the user's jobs then run in, and our own
job could start without them.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark import SparkContext


class _Own(threading.local):
    connection: Any = None
    is_in_use = False  # The garbage collector may call the JVM in the midst of another call.


_own = _Own()


@contextlib.contextmanager
def own_jvm_thread(sc: SparkContext) -> Iterator[None]:
    """For this thread's calls. The JVM's thread ends with the block, and its properties with it."""
    from py4j.clientserver import ClientServer

    if isinstance(sc._gateway, ClientServer):
        yield
        return
    assert sc._gateway is not None
    client = sc._gateway._gateway_client
    _keep_own_connections_apart(client)
    with contextlib.closing(client._create_connection()) as _own.connection:
        try:
            yield
        finally:
            _own.connection = None


def _keep_own_connections_apart(client: Any) -> None:
    """Other threads use the pool as before."""
    pool = type(client)

    def get() -> Any:
        if _own.connection is None or _own.is_in_use:
            return pool._get_connection(client)
        _own.is_in_use = True
        return _own.connection

    def give_back(connection: Any) -> None:
        if connection is _own.connection:
            _own.is_in_use = False
        else:
            pool._give_back_connection(client, connection)

    client._get_connection, client._give_back_connection = get, give_back
