"""Messages in a file on the node's disk. A spool lives no longer than its node."""

import os
import socket
from collections.abc import Iterator
from typing import Any

from tfos_feed._wire import frames
from tfos_feed.errors import DataError


def append(spool: str, message: Any) -> None:
    try:
        with open(spool, "ab") as file:
            frames.write(file.write, message)
    except OSError as error:
        raise DataError(
            "Cannot write cached or validation rows, or those of a shuffle or of a pass that gives way to another "
            f"job, to the disk of {socket.gethostname()}, in {os.path.dirname(spool)}: {error.strerror}. Free some "
            "space, or point spark.local.dir at a larger disk."
        ) from None


def read(spool: str) -> Iterator[Any]:
    with open(spool, "rb") as file:
        while file.peek(1):
            yield frames.read(file.readinto)
