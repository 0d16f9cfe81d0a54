"""Lends slots of shared memory to the feeders on this host, which saves a stripe three copies.

A slot is lent to one feeder, then holds its stripe until the worker gives it back or the stripe is dropped.
Nobody waits for one: without a slot, a stripe goes through the sockets. The memory has no name, so it ends
with the last process that has it.
"""

import contextlib
import mmap
import os
import weakref

from tfos_feed._host import libc
from tfos_feed._wire.rpc import Peer, remote
from tfos_feed._wire.shared_memory import Placed, Slot

_MOST_SLOTS = 32
_WORTH_A_SLOT = 64 << 10


class Lender:
    def __init__(self, stripe_bytes: int = 0, most_bytes: int = 0) -> None:
        size = stripe_bytes * 3 // 2 + mmap.PAGESIZE  # A chunk may run over by half.
        size -= size % mmap.PAGESIZE
        count = min(most_bytes // size, _MOST_SLOTS) if stripe_bytes >= _WORTH_A_SLOT else 0
        # Last in, first out, so that few pages are ever touched. Finalizers add to it, so it has no lock.
        self._free: list[Slot] = []
        self._lent: dict[Peer, Slot | None] = {}
        self._being_read: dict[Slot, Placed] = {}
        if count and (descriptor := libc.anonymous_file()) is not None:
            self._descriptor = descriptor
            weakref.finalize(self, os.close, descriptor)
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, count * size)
                self._free = [(start, start + size) for start in range(0, count * size, size)]

    def lend(self, feeder: Peer, last_stripe_bytes: int) -> Slot | None:
        """The slot for a feeder's next stripe, if any."""
        if not self._lent.get(feeder) and feeder.is_local and last_stripe_bytes >= _WORTH_A_SLOT:
            if feeder not in self._lent:
                feeder.on_close.callback(self._take_back, feeder)
            self._lent[feeder] = self._free.pop() if self._free else None
        return self._lent.get(feeder)

    def filled(self, feeder: Peer, payload: object) -> None:
        if isinstance(payload, Placed):
            self._lent[feeder] = None
            weakref.finalize(payload, self._free.append, payload.slot)

    def handed_over(self, payload: object) -> None:
        if isinstance(payload, Placed):
            self._being_read[payload.slot] = payload

    def _take_back(self, feeder: Peer) -> None:
        if slot := self._lent.pop(feeder):
            self._free.append(slot)

    @remote
    def give_back(self, peer: Peer, slot: Slot) -> None:
        del self._being_read[slot]

    @remote
    def shared_memory(self, peer: Peer) -> None:
        peer.send_descriptor(self._descriptor)
