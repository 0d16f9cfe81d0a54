"""Messages in a file on the node's disk. A spool lives no longer than its node."""

import os
import socket
from collections.abc import Iterator
from typing import Any

from tfos_feed._wire import frames
from tfos_feed.errors import DataError


def path(folder: str, pass_id: int) -> str:
    return os.path.join(folder, f"spool-{pass_id}")


def append(spool: str, message: Any) -> int:
    """Returns the message's offset in the file."""
    try:
        with open(spool, "ab") as file:
            offset = file.tell()
            frames.write(file.write, message)
    except OSError as error:
        raise DataError(
            f"Cannot write cached or validation rows to the disk of {socket.gethostname()}, in "
            f"{os.path.dirname(spool)}: {error.strerror}. Free some space, point spark.local.dir at a larger "
            "disk, or train without cache=True."
        ) from None
    return offset


def read(spool: str) -> Iterator[Any]:
    with open(spool, "rb") as file:
        while file.peek(1):
            yield frames.read(file.readinto)
