"""Stripes in the memory that a node shares with its worker, and with the feeders on its host.

Only a stripe's large buffers lie in the slot. The rest of it goes through the sockets.
"""

import contextlib
import errno
import math
import mmap
import os
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tfos_feed._wire import calls
from tfos_feed._wire.calls import Slot
from tfos_feed._wire.frames import LARGE, Payload
from tfos_feed._wire.rpc import Manager

if TYPE_CHECKING:
    import numpy as np

_ALIGN = 64
_MADV_POPULATE_READ = 22


class _Mapping(mmap.mmap):
    @cached_property
    def _populated(self) -> dict[Slot, int]:
        return {}

    def populate(self, slot: Slot, end: int) -> None:
        """Maps the pages of a slot, once. Asking to read them is quicker, and they can then be written too."""
        start = self._populated.get(slot, slot[0])
        if start < end:
            self._populated[slot], start = end, start - start % mmap.PAGESIZE
            with contextlib.suppress(OSError):  # Before Linux 5.14, each page takes a fault.
                self.madvise(_MADV_POPULATE_READ, start, end - start)


def attach(node: Manager, writable: bool) -> memoryview:
    """The node's memory. It is unmapped when the last view of it is dropped."""
    descriptor = node.proxy(calls.Memory).descriptor()
    try:
        return memoryview(_Mapping(descriptor, 0, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ))
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError("There is no address space left for the node's shared memory.") from None
        raise
    finally:
        os.close(descriptor)


@dataclass(frozen=True, eq=False)
class Placed:
    """A payload, some of whose parts lie in a slot."""

    slot: Slot
    places: dict[int, slice]  # By the number of the part.
    rest: Payload

    def whole(self, memory: memoryview) -> Payload:
        return Payload(
            *(memory[self.places[n]] if n in self.places else p for n, p in enumerate(self.rest.parts))
        )

    def open(self, memory: memoryview) -> Any:
        """From memory that is not writable, by which a column knows that it has to copy its values."""
        return self.whole(memory).open()


class Borrowed:
    """The slots that a worker reads in. It has each for as long as any view of it lives."""

    def __init__(self, node: Manager) -> None:
        self._node = node
        self._unused: deque[Slot] = deque()

    @cached_property
    def _memory(self) -> memoryview:
        return attach(self._node, writable=False)

    def open(self, placed: Placed) -> Any:
        import numpy as np

        owner = np.frombuffer(self._memory, np.uint8)
        weakref.finalize(owner, self._unused.append, placed.slot).atexit = False
        return placed.open(owner.data)

    def give_back(self) -> list[Slot]:
        slots = []
        with contextlib.suppress(IndexError):
            while True:
                slots.append(self._unused.popleft())
        return slots


class Room:
    """Where a feeder builds one stripe: in a slot as far as it has one, and else in its own memory."""

    def __init__(self, memory: memoryview | None = None, slot: Slot = (0, 0)) -> None:
        self._memory, self._slot, self._next = memory, slot, slot[0]
        self._places: dict[int, slice] = {}  # By address.

    def takes(self, nbytes: int) -> bool:
        return LARGE <= nbytes <= self._slot[1] - self._next

    def empty(self, shape: tuple[int, ...], dtype: "np.dtype") -> "np.ndarray":
        import numpy as np

        nbytes = math.prod(shape) * dtype.itemsize
        if self._memory is None or dtype.kind not in "biufc" or not self.takes(nbytes):
            return np.empty(shape, dtype)
        place = slice(self._next, self._next + nbytes)
        if isinstance(mapping := self._memory.obj, _Mapping):
            mapping.populate(self._slot, place.stop)
        out = np.frombuffer(self._memory[place], dtype).reshape(shape)
        self._places[_address(out)] = place
        self._next += nbytes + -nbytes % _ALIGN
        return out

    def join(self, parts: Sequence["np.ndarray"], dtype: Any = None) -> "np.ndarray":
        import numpy as np

        shape = sum(map(len, parts)), *parts[0].shape[1:]
        out = self.empty(shape, np.dtype(parts[0].dtype if dtype is None else dtype))
        return np.concatenate(parts, out=out, casting="unsafe")

    def refer(self, payload: Payload) -> Payload | Placed:
        """What to send for a payload whose columns were joined here."""
        found = (self._places.get(_address(part)) for part in payload.parts) if self._places else ()
        places = {number: place for number, place in enumerate(found) if place}
        if not places:
            return payload
        rest = (b"" if number in places else part for number, part in enumerate(payload.parts))
        return Placed(self._slot, places, Payload(*rest))


def _address(buffer: Any) -> int:
    import numpy as np

    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])
