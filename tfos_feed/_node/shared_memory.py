"""Lends slots of shared memory to the feeders on this host, which saves a stripe three copies.

A slot is lent to one feeder, then holds its stripe until both the queue and the worker are done with it.
Nobody waits for one: without a slot, a stripe goes through the sockets. The memory has no name, so it ends
with the last process that has it.
"""

import contextlib
import mmap
import os
import weakref

from tfos_feed._host import libc
from tfos_feed._wire import calls
from tfos_feed._wire.calls import Slot
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import Caller, caller
from tfos_feed._wire.shared_memory import Placed
from tfos_feed._wire.transport import Descriptor

_MOST_SLOTS = 32
_WORTH_A_SLOT = 64 << 10


class SharedMemory(calls.Memory):
    def __init__(self, stripe_bytes: int = 0, most_bytes: int = 0) -> None:
        size = stripe_bytes * 3 // 2 + mmap.PAGESIZE  # A chunk may run over by half.
        size -= size % mmap.PAGESIZE
        count = min(most_bytes // stripe_bytes, _MOST_SLOTS) if stripe_bytes >= _WORTH_A_SLOT else 0
        # Last in, first out, so that few pages are ever touched. A closing connection adds to it without a lock.
        self._free: list[Slot] = []
        self._lent: dict[Caller, Slot | None] = {}
        self._had: dict[Caller, set[Slot]] = {}
        self._shared: set[Slot] = set()  # Between the queue and the worker.
        if count and (descriptor := libc.anonymous_file()) is not None:
            self._descriptor = descriptor
            weakref.finalize(self, os.close, descriptor)
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, count * size)
                self._view = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
                self._free = [(start, start + size) for start in range(0, count * size, size)]

    def lend(self, last_stripe_bytes: int) -> Slot | None:
        """The slot for the calling feeder's next stripe, if any. A partition's first stripe is too small for one."""
        feeder = caller()
        if not self._lent.get(feeder) and feeder.is_local and last_stripe_bytes:
            if feeder not in self._lent:
                self._had[feeder] = set()
                feeder.on_close.callback(self._had.pop, feeder)
                feeder.on_close.callback(lambda: self.take_back(self._lent.pop(feeder)))
            self._lent[feeder] = self._choose(self._had[feeder]) if self._free else None
        return self._lent.get(feeder)

    def _choose(self, had: set[Slot]) -> Slot:
        """If it can be, one whose pages the feeder has mapped already."""
        slot = max(reversed(self._free.copy()), key=had.__contains__)
        self._free.remove(slot)
        had.add(slot)
        return slot

    def filled(self, payload: object) -> None:
        if isinstance(payload, Placed):
            self._lent[caller()] = None

    def hand_over(self, payload: object) -> None:
        if isinstance(payload, Placed):
            self._shared.add(payload.slot)

    def whole(self, payload: Payload | Placed) -> Payload:
        return payload.whole(self._view) if isinstance(payload, Placed) else payload

    def take_back(self, slot: Slot | None) -> None:
        if slot in self._shared:
            self._shared.remove(slot)
        elif slot:
            self._free.append(slot)

    def descriptor(self) -> Descriptor:
        return Descriptor(self._descriptor)
