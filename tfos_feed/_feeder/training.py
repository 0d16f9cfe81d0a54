"""The feed task: deals one partition to all nodes."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tfos_feed._columns import together
from tfos_feed._core import dealing, failures, permutation
from tfos_feed._core.inbox import Stripe
from tfos_feed._core.messages import ColumnSpec, Name, PartitionDigest, Route
from tfos_feed._feeder import chunks, task
from tfos_feed._feeder.chunks import Chunk
from tfos_feed._feeder.numbering import Numbering
from tfos_feed._host import libc
from tfos_feed._wire import calls, shared_memory, transport
from tfos_feed._wire.rpc import Manager
from tfos_feed._wire.shared_memory import Room
from tfos_feed.errors import ClusterError, DataError

if TYPE_CHECKING:
    import pyarrow as pa

    from tfos_feed._columns.tables import Heading

_FRESH_SECONDS = 0.1  # For so long, the answer of a `put` that there is room stands for a `join`.
_YOUNG_OBJECTS = 2000  # The default from Python 3.13 on.


def feed_rows(route: Route, form: ColumnSpec, rows: Iterable[Any]) -> None:
    """For `foreachPartition`."""
    thresholds = gc.get_threshold()
    # The rows that we hold would set the cycle collector off once for each piece. Zero means that it is off.
    gc.set_threshold(thresholds[0] and max(thresholds[0], _YOUNG_OBJECTS))
    try:
        deal_rows(route, task.current(), form, rows)
    finally:
        gc.set_threshold(*thresholds)


def feed_arrow(
    route: Route,
    form: ColumnSpec,
    names: Sequence[Name],
    groups: together.Groups | None,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """For `mapInArrow`."""
    deal_arrow(route, task.current(), form, names, groups, batches)
    yield from ()


def feed_if_needed(
    route: Route, pass_id: int, deal: Callable[..., bool], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """For a `mapInArrow` that serves all runs of a pass, in which Spark skips the tasks that have succeeded."""
    own = task.current()
    with (
        ExitStack() as unless_dealt,
        Manager(route.coordinator, route.key, route.heartbeat_timeout) as manager,
    ):
        # If the client has died, nobody cancels this job.
        unless_dealt.callback(task.leave_the_rest_unread)
        coordinator = manager.proxy(calls.Dealing)
        run = coordinator.run_for(pass_id, own.partition)
        if run is not None:
            is_done = deal(route, replace(own, run=run), batches=batches)
            if not is_done and coordinator.run_for(pass_id, own.partition) is not None:
                raise ClusterError(
                    "The pass has given way to other jobs. A later one will feed this partition."
                )
            unless_dealt.pop_all()
    yield from ()


def deal_arrow(
    route: Route,
    own: task.Task,
    form: ColumnSpec,
    names: Sequence[Name],
    groups: together.Groups | None,
    batches: Iterable[pa.RecordBatch],
) -> bool:
    from tfos_feed._columns.from_arrow import mended

    batches = map(mended, batches)
    if groups:
        batches = map(partial(together.apart, groups), batches)

    def source(numbering: Numbering | None) -> Iterable[Chunk]:
        dealt = numbering.batches(batches) if numbering else batches
        return chunks.of_arrow(dealt, names, form, len(route.nodes), route.chunk_bytes)

    return _deal(route, own, source)


def deal_arrow_as_rows(
    route: Route, own: task.Task, form: ColumnSpec, heading: Heading, batches: Iterable[pa.RecordBatch]
) -> bool:
    from tfos_feed._columns.tables import rows_of

    return deal_rows(route, own, form, rows_of(heading, batches))


def fail_with(cause: str) -> None:
    raise ClusterError(cause)


def deal_rows(route: Route, own: task.Task, form: ColumnSpec, rows: Iterable[Any]) -> bool:
    def source(numbering: Numbering | None) -> Iterable[Chunk]:
        dealt = numbering.rows(rows, form) if numbering else rows
        return chunks.of_rows(dealt, form, len(route.nodes), route.chunk_bytes)

    return _deal(route, own, source)


class _Unwanted(Exception):
    """The run is over, or the task has been cut off."""


def _deal(route: Route, own: task.Task, source: Callable[[Numbering | None], Iterable[Chunk]]) -> bool:
    """True when the nodes have accepted every row, and False as soon as they want no more."""
    libc.reuse_freed_memory()
    with ExitStack() as stack:
        coordinator = stack.enter_context(
            Manager(route.coordinator, route.key, route.heartbeat_timeout)
        ).proxy(calls.Dealing)
        if (terms := coordinator.begin(own.run, own.partition)) is None:
            return False

        def report(mark: PartitionDigest, changed: bool) -> None:
            if own.is_cut_off() or not coordinator.see(own.run, own.partition, mark, changed):
                raise _Unwanted

        numbering = Numbering(terms, own.partition, report) if terms.numbered else None
        nodes = [stack.enter_context(_connect(route, rank)) for rank in range(len(route.nodes))]
        try:
            return _Dealer(coordinator, nodes, own).deal(source(numbering), numbering)
        except _Unwanted:
            return False
        except DataError as error:
            if not own.is_cut_off():
                coordinator.feeder_failed(
                    own.run, failures.of_data(error, f"(Seen in partition {own.partition}.)")
                )
            raise


def _connect(route: Route, rank: int) -> Manager:
    node = Manager(route.nodes[rank], route.key, route.heartbeat_timeout)
    if route.local[rank] != node.address:
        with suppress(transport.LinkError):  # The node is on another host.
            channel = transport.Channel.connect(route.local[rank], route.key, route.heartbeat_timeout)
            channel.name = transport.show(route.nodes[rank])
            node.connect(channel)
    return node


class _Dealer:
    def __init__(self, coordinator: calls.Dealing, nodes: list[Manager], own: task.Task) -> None:
        self._coordinator, self._nodes, self._task = coordinator, nodes, own
        self._queues = [node.proxy(calls.FeedQueue) for node in nodes]
        self._last = [Stripe(own.partition, 0, 0, 0, 0, None)] * len(nodes)  # By rank.
        self._memory: dict[int, memoryview | None] = {}
        self._room_at: list[calls.JoinReply | None] = [None] * len(nodes)
        self._rows, self._fresh_until, self._is_exact = 0, 0.0, True

    def deal(self, source: Iterable[Chunk], numbering: Numbering | None) -> bool:
        for chunk in source:
            if not self._deal_chunk(chunk, numbering):
                return False
            del chunk  # Before the next one is made.
        self._coordinator.finish(self._task.run)
        return True

    def _deal_chunk(self, chunk: Chunk, numbering: Numbering | None) -> bool:
        """Whether the run wants more."""
        run, ranks = self._task.run, None
        self._rows += chunk.rows
        if numbering:
            ids = numbering.ids(chunk.rows)
            chunk = chunk.with_ids(ids)
            if numbering.terms.shuffle or numbering.terms.only_counts:
                ranks, self._rows = (
                    permutation.ranks(ids, numbering.terms.skip, len(self._nodes)),
                    numbering.mark.rows,
                )
            if chunk.last:
                numbering.end()
        joined = self._join()
        if not all(reply.wants_more for reply in joined) or self._task.is_cut_off():
            return False
        # Only now, with room everywhere: a tail that is dealt must be delivered without a wait.
        cursor = (
            self._coordinator.tail(run, self._task.partition, self._rows, self._shares(ranks))
            if chunk.last
            else 0
        )
        if cursor is None:
            return False
        self._fresh_until = time.monotonic() + _FRESH_SECONDS
        for rank, queue in enumerate(self._queues):
            reply = queue.put(run, self._stripe(chunk, cursor, ranks, rank, joined[rank].slot))
            self._room_at[rank] = reply.room
            if self._is_exact and not reply.matches_earlier_attempt:
                self._is_exact = False
                self._coordinator.inexact(run)
        return True

    def _join(self) -> list[calls.JoinReply]:
        """Waits for room on every node, but not where the last `put` has just found some."""
        is_fresh = time.monotonic() < self._fresh_until
        return [
            room if room and is_fresh else queue.join(self._task.run, last.nbytes)
            for room, queue, last in zip(self._room_at, self._queues, self._last, strict=True)
        ]

    def _shares(self, ranks: np.ndarray | None) -> list[int] | None:
        """Of the whole partition, given the ranks of its last chunk's rows."""
        if ranks is None:
            return None
        return [last.start + last.rows + int((ranks == rank).sum()) for rank, last in enumerate(self._last)]

    def _stripe(
        self, chunk: Chunk, cursor: int, ranks: np.ndarray | None, rank: int, slot: calls.Slot | None
    ) -> Stripe:
        last, room = self._last[rank], self._room(rank, slot)
        if ranks is None:
            rows, payload = chunk.stripe(*dealing.stripe(chunk.rows, rank, len(self._nodes), cursor), room)
        else:
            rows, payload = chunk.chosen(ranks == rank, room)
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
