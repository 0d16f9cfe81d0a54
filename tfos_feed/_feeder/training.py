"""The feed task: deals one partition to all nodes."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from tfos_feed._core import dealing
from tfos_feed._core.failures import Failure
from tfos_feed._core.inbox import Stripe
from tfos_feed._core.messages import RUN_PROPERTY, Address, Form, Name, Route
from tfos_feed._feeder import chunks
from tfos_feed._feeder.chunks import Chunk
from tfos_feed._wire import shared_memory, transport
from tfos_feed._wire.rpc import Client
from tfos_feed._wire.shared_memory import Room, Slot
from tfos_feed.errors import DataError

_YOUNG_OBJECTS = 2000  # The default from Python 3.13 on.


def feed_rows(route: Route, form: Form, rows: Iterable[Any]) -> None:
    """For `foreachPartition`."""
    thresholds = gc.get_threshold()
    # The rows that we hold would set the cycle collector off once for each piece. Zero means that it is off.
    gc.set_threshold(thresholds[0] and max(thresholds[0], _YOUNG_OBJECTS))
    try:
        deal(route, *_task(), chunks.of_rows(rows, form, len(route.nodes), route.chunk_bytes))
    finally:
        gc.set_threshold(*thresholds)


def feed_arrow(route: Route, form: Form, names: Sequence[Name], batches: Iterable[Any]) -> Iterator[Any]:
    """For `mapInArrow`."""
    deal(route, *_task(), chunks.of_arrow(batches, names, form, len(route.nodes), route.chunk_bytes))
    yield from ()


def _task() -> tuple[int, int]:
    from pyspark import TaskContext

    task = TaskContext.get()
    assert task is not None
    return int(task.getLocalProperty(RUN_PROPERTY) or 0), task.partitionId()


def deal(route: Route, run: int, partition: int, source: Iterable[Chunk]) -> None:
    """Returns when the nodes have accepted every row, or want no more."""
    with ExitStack() as stack:
        coordinator = stack.enter_context(Client(route.coordinator, route.key, route.patience))
        nodes = [
            stack.enter_context(_connect(route, local, address))
            for local, address in zip(route.local, route.nodes, strict=True)
        ]
        try:
            _Dealer(coordinator, nodes, run, partition).deal(source)
        except DataError as error:
            coordinator.call(
                "feeder_failed", run, Failure("data", f"{error} (Seen in partition {partition}.)")
            )
            raise


def _connect(route: Route, local: Address, address: Address) -> Client:
    if local != address:
        with suppress(transport.LinkError):  # The node is on another host.
            client = Client(local, route.key, route.patience)
            client.channel.name = transport.show(address)
            return client
    return Client(address, route.key, route.patience)


class _Dealer:
    def __init__(self, coordinator: Client, nodes: list[Client], run: int, partition: int) -> None:
        self._coordinator, self._nodes, self._run, self._partition = coordinator, nodes, run, partition
        self._sent = [(0, 0)] * len(nodes)  # By rank: the rows so far, and their checksum.
        self._slots: list[Slot | None] = [None] * len(nodes)
        self._memory: dict[int, memoryview | None] = {}
        self._exact = True

    def deal(self, source: Iterable[Chunk]) -> None:
        self._ask_all("begin")
        if not self._all_open():
            return
        rows, unanswered = 0, False
        for chunk in source:
            rows += chunk.rows
            if unanswered and not self._all_open():
                return
            # Only now, with room everywhere: a tail that is dealt must be delivered without a wait.
            cursor = self._coordinator.call("tail", self._run, self._partition, rows) if chunk.last else 0
            if cursor is None:
                return
            for node, stripe in zip(self._nodes, self._stripes(chunk, cursor), strict=True):
                node.ask("put", self._run, stripe)
            unanswered = True
        if self._all_open():
            self._ask_all("end")
            self._all_open()

    def _stripes(self, chunk: Chunk, cursor: int) -> list[Stripe]:
        stripes = []
        for rank, (start, checksum) in enumerate(self._sent):
            room = self._room(rank)
            rows, payload = chunk.stripe(*dealing.stripe(chunk.rows, rank, len(self._nodes), cursor), room)
            checksum = payload.checksum(checksum) if payload else checksum
            nbytes, sent = (payload.nbytes, room.refer(payload)) if payload else (0, None)
            stripes.append(Stripe(self._partition, start, rows, checksum, nbytes, sent))
            self._sent[rank] = start + rows, checksum
        return stripes

    def _room(self, rank: int) -> Room:
        slot = self._slots[rank]
        if slot and rank not in self._memory:
            self._memory[rank] = None
            with suppress(MemoryError):
                self._memory[rank] = shared_memory.attach(self._nodes[rank], writable=True)
        return Room(self._memory[rank], slot) if slot and self._memory[rank] else Room()

    def _ask_all(self, name: str) -> None:
        for node in self._nodes:
            node.ask(name, self._run)

    def _all_open(self) -> bool:
        """Waits for every node's answer, which comes when it has room."""
        answers = [node.answer() for node in self._nodes]
        self._slots = [answer.slot for answer in answers]
        if self._exact and not all(answer.exact for answer in answers):
            self._exact = False
            self._coordinator.call("inexact", self._run)
        return all(answer.is_open for answer in answers)
