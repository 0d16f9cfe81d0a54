"""Stripes that pass through a node's shared memory: the same values, and every slot comes back."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from leaks import wait_until

from tfos_feed._columns import arrays, cutting
from tfos_feed._core import commands, dealing
from tfos_feed._core.inbox import Stripe
from tfos_feed._core.messages import ColumnSpec, Role
from tfos_feed._feeder import chunks
from tfos_feed._node.manager import Node
from tfos_feed._node.shared_memory import SharedMemory
from tfos_feed._wire import calls, shared_memory, spool, transport
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import Manager
from tfos_feed._wire.shared_memory import Placed, Room

MIB = 1 << 20


def equal(a, b):
    return a == b if isinstance(b, bytes | str) else np.array_equal(a, b)


def chunks_and_rows(seed, count, workers, arrow):
    rng = np.random.default_rng(seed)
    table = {
        "floats": list(rng.random((count, 40), np.float32)),
        "pixels": list(rng.integers(256, size=(count, 200))),
        "flags": list(rng.random((count, 200)) < 0.5),
        "even": [rng.bytes(299) + b"\0" for _ in range(count)],
        "uneven": [rng.bytes(rng.integers(600)) for _ in range(count)],
        "ragged": [rng.random(2500 * (n % 97 == 0)) for n in range(count)],
        "strings": ["é" * rng.integers(200) for _ in range(count)],
        "id": list(range(count)),
    }
    if arrow:
        batches = pa.table(table).to_batches(max_chunksize=301)
        return chunks.of_arrow(batches, list(table), ColumnSpec(), workers, 2 * MIB), table
    rows = (dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True))
    return chunks.of_rows(rows, ColumnSpec(), workers, 2 * MIB), table


@pytest.mark.parametrize("arrow", [False, True])
@pytest.mark.parametrize(
    ("workers", "count", "slot_bytes"), [(1, 700, MIB), (2, 1501, MIB), (3, 1502, 70_000)]
)
def test_values_arrive_as_they_were_sent_through_a_slot(either_build, arrow, workers, count, slot_bytes):
    source, table = chunks_and_rows(count, count, workers, arrow)
    memory, opened, placed = memoryview(bytearray(64 + slot_bytes)), [], 0
    for chunk in source:
        for rank in range(workers):
            room, share = Room(memory, (64, len(memory))), dealing.stripe(chunk.rows, rank, workers, 1)
            rows, payload = chunk.stripe(*share, room)
            if rows:
                # A retry may get no slot, or run on another host.
                assert payload.checksum(0) == chunk.stripe(*share, Room())[1].checksum(0)
                sent = room.refer(payload)
                placed += isinstance(sent, Placed)
                sent = Payload(*map(bytearray, Payload.of(sent).parts)).open()
                stripe = sent.open(memory.toreadonly()) if isinstance(sent, Placed) else sent.open()
                opened.append({name: next(cutting.batches(c, 1, None, ())) for name, c in stripe.items()})
                memory[:] = bytes(len(memory))
    ids = np.concatenate([stripe["id"] for stripe in opened])
    assert placed >= workers and sorted(ids) == table["id"]
    assert all(
        column.flags.writeable for stripe in opened for column in [*stripe.values(), *stripe["ragged"]]
    )
    for name, sent in table.items():
        got = [row for stripe in opened for row in stripe[name]]
        assert all(equal(row, sent[n]) for n, row in zip(ids, got, strict=True))


@given(st.integers(1, 4), st.integers(0, 3), st.integers(1, 6000))
def test_every_row_once_from_a_chunk_of_several_pieces(workers, cursor, count):
    shares = [[] for _ in range(workers)]
    for chunk in chunks.of_rows(([n] * 8 for n in range(count)), ColumnSpec(), workers, MIB):
        for rank, share in enumerate(shares):
            rows, payload = chunk.stripe(*dealing.stripe(chunk.rows, rank, workers, cursor), Room())
            share += payload.open()[:, 0].tolist() if rows else []
    for rank, share in enumerate(shares):
        even, extra = dealing.stripe(count, rank, workers, cursor)
        assert share == [*range(count)[even], *([] if extra is None else [extra])]


@given(st.integers(1, 4), st.integers(0, 3), st.lists(st.integers(10, 25), min_size=1, max_size=12))
def test_every_row_once_from_arrow_batches_that_are_dealt_without_being_joined(workers, cursor, sizes):
    count, shares = sum(sizes), [[] for _ in range(workers)]
    wide = pa.record_batch({"x": pa.array([bytes([n % 256, n // 256]) * 5000 for n in range(count)])})
    batches = [wide.slice(sum(sizes[:n]), size) for n, size in enumerate(sizes)]
    made = list(chunks.of_arrow(batches, ["x"], ColumnSpec(), workers, MIB))
    for chunk in made:
        for rank, share in enumerate(shares):
            rows, payload = chunk.stripe(*dealing.stripe(chunk.rows, rank, workers, cursor), Room())
            share += [row[0] + 256 * row[1] for row in arrays.plain(payload.open()["x"])] if rows else []
    for rank, share in enumerate(shares):
        even, extra = dealing.stripe(count, rank, workers, cursor)
        assert share == [*range(count)[even], *([] if extra is None else [extra])]
    assert count < 150 or any(len(chunk.sizes) > 1 for chunk in made)


class RunningNode:
    """A node with a pass that is running."""

    def __init__(self, stack, folder, kept=False, slots=1):
        self._stack, self._local = stack, f"\0test-{secrets.token_hex(8)}"
        listeners = socket.socket(socket.AF_UNIX), transport.bind("127.0.0.1", range(1), "")
        listeners[0].bind(self._local)
        listeners[0].listen()
        self.tcp = listeners[1].getsockname()
        node = Node(Role(0, "worker", 0, 0), [], 99 * MIB, folder, SharedMemory(MIB, slots * MIB), print)
        self.connect().serve(listeners, *node.services)
        self.orders = commands.written_to(node.obey)
        self.orders.open(1, 0, kept)
        self.orders.start_run(1, 1, False)

    def connect(self, address=None):
        return self._stack.enter_context(Manager(address or self._local, b"key", 10))


def slot_for(feeder):
    return feeder.proxy(calls.FeedQueue).join(1, 100_000)[1]


def put(feeder, partition, slot):
    room = Room(shared_memory.attach(feeder, writable=True), slot)
    payload = room.refer(Payload.of(room.join([np.full(100_000, partition, np.uint8)])))
    feeder.proxy(calls.FeedQueue).put(1, Stripe(partition, 0, 100_000, 0, 100_000, payload))


def test_a_slot_has_one_user_at_a_time_and_always_comes_back(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in Conda's Pythons.
    with contextlib.ExitStack() as stack:
        node = RunningNode(stack, str(tmp_path))
        first, second, worker = node.connect(), node.connect(), node.connect()
        assert slot_for(node.connect(node.tcp)) is None
        slot = slot_for(first)
        assert slot and slot_for(second) is None

        put(first, 1, slot)
        queue, borrowed = worker.proxy(calls.FeedQueue), shared_memory.Borrowed(worker)
        [item], _ = queue.get(1, [])
        assert slot_for(first) is None
        view = pa.py_buffer(borrowed.open(item.payload)[5:7])
        queue.task_done(1)
        assert slot_for(second) is None and borrowed.give_back() == [] and view.to_pybytes() == b"\1\1"
        del view
        first.proxy(calls.FeedQueue).put(1, Stripe(9, 0, 1, 0, 1, Payload.of([0])))
        queue.get(1, borrowed.give_back())
        assert slot_for(second) == slot and borrowed.give_back() == []

        put(second, 1, slot)  # A retry, which is dropped.
        assert slot_for(second) == slot
        put(second, 2, slot)
        node.orders.leave(1)
        assert slot_for(second) == slot
        second.shutdown()
        assert wait_until(lambda: slot_for(first), 10) == slot


@pytest.mark.parametrize("order", [1, -1])
def test_each_feeder_gets_the_slot_back_that_it_has_mapped(tmp_path, order):
    with contextlib.ExitStack() as stack:
        node = RunningNode(stack, str(tmp_path), slots=2)
        feeders, queue = [node.connect(), node.connect()], node.connect().proxy(calls.FeedQueue)
        slots = list(map(slot_for, feeders))
        for partition in 0, 1:
            put(feeders[partition], partition, slots[partition])
        queue.get(1, [])
        queue.task_done(1)
        node.connect().proxy(calls.FeedQueue).put(1, Stripe(9, 0, 1, 0, 1, Payload.of([0])))
        queue.get(1, slots[::order])
        assert all(slots) and list(map(slot_for, feeders)) == slots


def test_a_stripe_for_the_disk_leaves_its_slot_with_the_feeder(tmp_path):
    with contextlib.ExitStack() as stack:
        node = RunningNode(stack, str(tmp_path), kept=True)
        feeder, other = node.connect(), node.connect()
        slot = slot_for(feeder)
        for partition in 1, 2:
            put(feeder, partition, slot)
            assert slot_for(other) is None and slot_for(feeder) == slot
        items, _ = other.proxy(calls.FeedQueue).get(1, [])
        assert [set(next(spool.read(item.payload)).open()) for item in items] == [{1}, {2}]


def test_a_send_that_fails_leaves_nothing_that_crashes_the_cycle_collector():
    program = """
import gc
from tfos_feed._wire import frames

def refuse(data):
    raise OSError

def attempt():
    try:
        frames.write(refuse, frames.Payload(memoryview(bytearray(1 << 20))))
    except OSError as error:
        cycle = error

attempt()
assert gc.collect()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
