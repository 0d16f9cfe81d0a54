"""The feed task: deals one partition to all nodes."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from tfos_feed._core import dealing
from tfos_feed._core.failures import Failure
from tfos_feed._core.inbox import Stripe
from tfos_feed._core.messages import Form, Name, Route
from tfos_feed._feeder import chunks, task
from tfos_feed._feeder.chunks import Chunk
from tfos_feed._wire import calls, shared_memory, transport
from tfos_feed._wire.rpc import Manager
from tfos_feed._wire.shared_memory import Room
from tfos_feed.errors import DataError

_YOUNG_OBJECTS = 2000  # The default from Python 3.13 on.


def feed_rows(route: Route, form: Form, rows: Iterable[Any]) -> None:
    """For `foreachPartition`."""
    thresholds = gc.get_threshold()
    # The rows that we hold would set the cycle collector off once for each piece. Zero means that it is off.
    gc.set_threshold(thresholds[0] and max(thresholds[0], _YOUNG_OBJECTS))
    try:
        deal(route, task.current(), chunks.of_rows(rows, form, len(route.nodes), route.chunk_bytes))
    finally:
        gc.set_threshold(*thresholds)


def feed_arrow(route: Route, form: Form, names: Sequence[Name], batches: Iterable[Any]) -> Iterator[Any]:
    """For `mapInArrow`."""
    deal(route, task.current(), chunks.of_arrow(batches, names, form, len(route.nodes), route.chunk_bytes))
    yield from ()


def deal(route: Route, own: task.Task, source: Iterable[Chunk]) -> None:
    """Returns when the nodes have accepted every row, or want no more."""
    with ExitStack() as stack:
        coordinator = stack.enter_context(Manager(route.coordinator, route.key, route.patience)).proxy(
            calls.Dealing
        )
        if not coordinator.begin(own.run, own.partition):
            return
        nodes = [stack.enter_context(_connect(route, rank)) for rank in range(len(route.nodes))]
        try:
            _Dealer(coordinator, nodes, own).deal(source)
        except DataError as error:
            if not own.is_cut_off():
                coordinator.feeder_failed(
                    own.run, Failure("data", f"{error} (Seen in partition {own.partition}.)")
                )
            raise


def _connect(route: Route, rank: int) -> Manager:
    node = Manager(route.nodes[rank], route.key, route.patience)
    if route.local[rank] != node.address:
        with suppress(transport.LinkError):  # The node is on another host.
            channel = transport.Channel.connect(route.local[rank], route.key, route.patience)
            channel.name = transport.show(route.nodes[rank])
            node.connect(channel)
    return node


class _Dealer:
    def __init__(self, coordinator: calls.Dealing, nodes: list[Manager], own: task.Task) -> None:
        self._coordinator, self._nodes, self._task = coordinator, nodes, own
        self._queues = [node.proxy(calls.FeedQueue) for node in nodes]
        self._last = [Stripe(own.partition, 0, 0, 0, 0, None)] * len(nodes)  # By rank.
        self._memory: dict[int, memoryview | None] = {}

    def deal(self, source: Iterable[Chunk]) -> None:
        run, partition, rows, exact = self._task.run, self._task.partition, 0, True
        for chunk in source:
            rows += chunk.rows
            wanted, slots = zip(
                *(q.join(run, s.nbytes) for q, s in zip(self._queues, self._last, strict=True)), strict=True
            )
            if not all(wanted) or self._task.is_cut_off():
                return
            # Only now, with room everywhere: a tail that is dealt must be delivered without a wait.
            cursor = self._coordinator.tail(run, partition, rows) if chunk.last else 0
            if cursor is None:
                return
            stripes = [self._stripe(chunk, cursor, rank, slot) for rank, slot in enumerate(slots)]
            for queue, stripe in zip(self._queues, stripes, strict=True):
                if not queue.put(run, stripe) and exact:
                    exact = False
                    self._coordinator.inexact(run)
        self._coordinator.finish(run)

    def _stripe(self, chunk: Chunk, cursor: int, rank: int, slot: calls.Slot | None) -> Stripe:
        last, room = self._last[rank], self._room(rank, slot)
        rows, payload = chunk.stripe(*dealing.stripe(chunk.rows, rank, len(self._nodes), cursor), room)
        checksum, nbytes = (
            (payload.checksum(last.checksum), payload.nbytes) if payload else (last.checksum, 0)
        )
        self._last[rank] = Stripe(last.partition, last.start + last.rows, rows, checksum, nbytes, None)
        return replace(self._last[rank], payload=payload and room.refer(payload))

    def _room(self, rank: int, slot: calls.Slot | None) -> Room:
        if slot and rank not in self._memory:
            self._memory[rank] = None
            with suppress(MemoryError):
                self._memory[rank] = shared_memory.attach(self._nodes[rank], writable=True)
        return Room(self._memory[rank], slot) if slot and self._memory[rank] else Room()
