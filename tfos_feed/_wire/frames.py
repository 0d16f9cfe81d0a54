"""A message as bytes, on a socket or in a file. Large buffers are neither pickled nor joined."""

import pickle
import struct
from collections.abc import Callable
from typing import Any

_HEADER = struct.Struct("!QQ")  # The bytes that follow, and the number of parts in them.
_ALIGN = 16
LARGE = 16 << 10  # A smaller buffer is copied into the pickle.

Buffer = bytes | bytearray | memoryview


def _pickle(value: Any, dumps: Callable[..., bytes] = pickle.dumps) -> list[Buffer]:
    large: list[Buffer] = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= LARGE:
            # In older Pythons, collecting a cycle crashes if something in it has a memoryview's buffer.
            large.append(raw.obj.cast("B") if isinstance(raw.obj, memoryview) else raw)
        return raw.nbytes < LARGE

    return [dumps(value, 5, buffer_callback=stays_in_band), *large]


def write(send: Callable[[Buffer], object], message: Any) -> None:
    parts = _pickle(message)
    table = struct.pack(f"!{len(parts)}Q", *map(len, parts))
    total = sum(len(part) + -len(part) % _ALIGN for part in [table, *parts])
    pending = bytearray(_HEADER.pack(total, len(parts)))
    for part in [table, *parts]:
        if len(part) < 4 * LARGE:
            pending += part
        else:
            if pending:
                send(pending)
            send(part)
            pending = bytearray()
        pending += bytes(-len(part) % _ALIGN)
    if pending:
        send(pending)


def read(read_into: Callable[[memoryview], int | None]) -> Any:
    total, count = _HEADER.unpack(read_exactly(read_into, _HEADER.size))
    return _parsed(read_exactly(read_into, total), count)


def _parsed(body: memoryview, count: int) -> Any:
    parts, start = [], 0
    for size in (8 * count, *struct.unpack_from(f"!{count}Q", body)):
        parts.append(body[start : start + size])
        start += size + -size % _ALIGN
    return pickle.loads(parts[1], buffers=parts[2:])


def read_exactly(read_into: Callable[[memoryview], int | None], size: int) -> memoryview:
    view, done = memoryview(bytearray(size)), 0
    while done < size:
        got = read_into(view[done:])
        if not got:
            raise EOFError("the other side has closed")
        done += got
    return view


class Payload:
    """Rows on their way through a supervisor, which neither unpickles nor copies them."""

    def __init__(self, *parts: Buffer) -> None:
        self.parts = parts
        self.nbytes = sum(map(len, parts))

    @classmethod
    def of(cls, value: Any) -> "Payload":
        try:
            return cls(*_pickle(value))
        except (pickle.PicklingError, AttributeError):
            # Classes from the user's script or notebook have to travel by value.
            from pyspark import cloudpickle

            return cls(*_pickle(value, cloudpickle.dumps))

    def checksum(self, running: int) -> int:
        """Goes on from that CRC-32C."""
        import google_crc32c
        import numpy as np

        for part in self.parts:
            running = google_crc32c.extend(running, np.frombuffer(part, np.uint8))
        return running

    def open(self) -> Any:
        return pickle.loads(self.parts[0], buffers=self.parts[1:])

    def __reduce__(self) -> tuple[Any, ...]:
        return Payload, tuple(map(pickle.PickleBuffer, self.parts))
