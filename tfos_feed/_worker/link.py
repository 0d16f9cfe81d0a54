"""A worker's connections, and the thread that tells the coordinator how it is getting on."""

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tfos_feed._core.failures import Failure
from tfos_feed._core.log import log
from tfos_feed._core.messages import BEAT, Tally, WorkerSetup, WorkerStatus
from tfos_feed._wire import calls, queues, rpc, shared_memory
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.transport import LinkError
from tfos_feed._worker import exceptions
from tfos_feed._worker.passes.stopping import CommonStop
from tfos_feed._worker.stacks import MainThread
from tfos_feed.errors import ClusterError


@dataclass
class Pipelines:
    """What the program's tf.data pipelines do with the feed's batches, which checkpoints have to allow for."""

    regroup: bool = False  # Their batches are not the feed's, one for one.
    repeat: bool = False  # They go on from one pass to the next.
    may_read_ahead: bool = False


class Link:
    def __init__(self, setup: WorkerSetup) -> None:
        self.setup, self.name = setup, setup.name
        self.coordinator = rpc.Manager(setup.coordinator, setup.key)
        self.node = queues.Manager(setup.node, setup.key)
        self.node._worker_pid = os.getpid()
        self.members, self.passes = (
            self.coordinator.proxy(calls.Members),
            self.coordinator.proxy(calls.Passes),
        )
        self.reports, self.recovery = (
            self.coordinator.proxy(calls.Reports),
            self.coordinator.proxy(calls.Progress),
        )
        self.feed, self.driver = self.node.proxy(calls.FeedQueue), self.node.proxy(calls.Driver)
        self.slots = shared_memory.Borrowed(self.node)
        self.briefing = self.members.hello(setup.name, os.getpid())
        self.rank = self.briefing.role.rank
        self.stop = CommonStop(lambda step: max(self.gather("stop", step)))
        self.progress = 0
        self.seat: tuple[int, Tally] | None = None
        # It is one of several workers that could train together.
        self.has_peers = (
            self.briefing.workers > 1 and bool(self.briefing.cluster_spec) and self.rank is not None
        )
        self.terminated = self.in_lockstep = self.has_strategy = False
        self.stepping: str | None = None  # Names a compiled function that needs the other workers.
        self.pipelines = Pipelines()
        self.running_loss: float | None = None
        self.before_return: list[Callable[[], object]] = []
        self._saving = 0
        self.reported: BaseException | None = None
        self._starving: dict[int, int | None] = {}  # By thread.
        self._gathers: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._main = MainThread(Link.gather.__code__)
        self.closed = threading.Event()
        threading.Thread(target=self._tell_status, name="tfos_feed status", daemon=True).start()

    @contextlib.contextmanager
    def files(self) -> Iterator[calls.Files]:
        """For one transfer."""
        with rpc.Manager(self.setup.coordinator, self.setup.key) as own:
            yield own.proxy(calls.Files)

    def check_process(self) -> None:
        """A forked child has a copy of the worker's place in the data, and would repeat rows or wait for ever."""
        if not self.node._is_workers:
            raise ClusterError(queues.ONLY_THE_WORKER_READS)

    def tick(self) -> None:
        self.progress += 1

    @contextlib.contextmanager
    def starving(self, pass_id: int | None = None) -> Iterator[None]:
        """Around a wait for Spark: for the rows of that pass, or for something else."""
        self.check_process()
        self._starving[threading.get_ident()] = pass_id
        try:
            yield
        finally:
            self._starving.pop(threading.get_ident(), None)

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
        values = self.coordinator.proxy(calls.Gathers).gather(
            (topic, self._gathers[topic]), self.rank or 0, Payload.of(value)
        )
        return [values[rank].open() for rank in sorted(values)]

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("Warning: %s", text)

    def fail(self, error: BaseException) -> None:
        """Only the first counts, so an error can be reported before TensorFlow wraps or swallows it."""
        if self.reported is None:
            self.reported = error
            self.put_error(exceptions.for_exception(self.name, error, self.has_strategy))

    def put_error(self, failure: Failure) -> None:
        queues.Queue(self.node, queues.ERROR).put(failure)

    def close(self) -> None:
        self.closed.set()
        self.coordinator.shutdown()
        self.node.shutdown()

    def _tell_status(self) -> None:
        seen, since, halting = 0, time.monotonic(), False
        with contextlib.suppress(LinkError), rpc.Manager(self.setup.coordinator, self.setup.key) as own:
            coordinator = own.proxy(calls.Progress)
            while not self.closed.wait(BEAT):
                now, (pass_id, tally) = time.monotonic(), self.seat or (None, Tally())
                if self.progress != seen:
                    seen, since = self.progress, now
                waits = list(self._starving.values())
                wants_rows = pass_id is not None and pass_id in waits
                status = WorkerStatus(
                    seen,
                    pass_id,
                    tally,
                    bool(waits),
                    wants_rows,
                    self._saving > 0,
                    self.terminated,
                    loss=self.running_loss,
                )
                if now - since > 1:
                    status = self._main.add_to(status, self.stepping, self.in_lockstep, now)
                else:
                    self._main.has_moved()
                if coordinator.status(self.name, status) and not halting and self.rank is not None:
                    halting = True
                    threading.Thread(target=self.stop.halt, daemon=True).start()
