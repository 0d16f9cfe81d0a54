"""A worker's connections, and the thread that tells the coordinator how it is getting on."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tfos_feed._core.log import log
from tfos_feed._core.messages import BEAT, Briefing, Tally, WorkerSetup, WorkerStatus
from tfos_feed._wire import shared_memory
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import Pool
from tfos_feed._wire.transport import LinkError
from tfos_feed._worker import exceptions
from tfos_feed._worker.passes.stopping import Gate
from tfos_feed._worker.stacks import MainThread


class Link:
    def __init__(self, setup: WorkerSetup) -> None:
        self.setup, self.name = setup, setup.name
        self.coordinator = Pool(setup.coordinator, setup.key)
        self.node = Pool(setup.node, setup.key)
        self.briefing: Briefing = self.coordinator.call("hello", setup.name, os.getpid())
        self.rank = self.briefing.role.rank
        self.gate = Gate(lambda position: max(self.gather("stop", position)))
        self.progress = 0
        self.seat: tuple[int, Tally] | None = None
        self.terminated = self.in_lockstep = False
        self.stepping: str | None = None  # Names a compiled function that needs the other workers.
        self._saving = 0
        self.reported: BaseException | None = None
        self._starving: set[int] = set()
        self._gathers: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._main = MainThread(Link.gather.__code__)
        self._closed = threading.Event()
        threading.Thread(target=self._tell_status, name="tfos_feed status", daemon=True).start()

    @cached_property
    def shared_memory(self) -> memoryview:
        with self.node.connect() as client:
            return shared_memory.attach(client, writable=False)

    def tick(self) -> None:
        self.progress += 1

    @contextlib.contextmanager
    def starving(self) -> Iterator[None]:
        """Around a wait for rows."""
        self._starving.add(threading.get_ident())
        try:
            yield
        finally:
            self._starving.discard(threading.get_ident())

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Around work that `feed_timeout` makes allowance for."""
        self._saving += 1
        try:
            yield
        finally:
            self._saving -= 1

    def gather(self, topic: str, value: Any) -> list[Any]:
        """Every running worker's value, in rank order. All have to call it equally often for a topic."""
        self._gathers[topic] += 1
        values = self.coordinator.call("gather", (topic, self._gathers[topic]), self.rank, Payload.of(value))
        return [values[rank].open() for rank in sorted(values)]

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("Warning: %s", text)

    def fail(self, error: BaseException) -> None:
        """Only the first counts, so an error can be reported before TensorFlow wraps or swallows it."""
        if self.reported is None:
            self.reported = error
            self.coordinator.call("failed", exceptions.for_exception(self.name, error))

    def close(self) -> None:
        self._closed.set()
        self.coordinator.close()
        self.node.close()

    def _tell_status(self) -> None:
        seen, since, halting = 0, time.monotonic(), False
        with contextlib.suppress(LinkError), self.coordinator.connect() as client:
            while not self._closed.wait(BEAT):
                now, (pass_id, tally) = time.monotonic(), self.seat or (None, Tally())
                if self.progress != seen:
                    seen, since = self.progress, now
                status = WorkerStatus(
                    seen, pass_id, tally, bool(self._starving), self._saving > 0, self.terminated
                )
                if now - since > 1:
                    status = self._main.add_to(status, self.stepping, self.in_lockstep, now)
                else:
                    self._main.has_moved()
                if client.call("status", self.name, status) and not halting and self.rank is not None:
                    halting = True
                    threading.Thread(target=self.gate.halt, daemon=True).start()
