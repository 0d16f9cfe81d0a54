"""The protocol under arbitrary schedules, driving the product's own ledger, inboxes, schedule and batcher.

Workers all-reduce at every step, task slots are few, queues hold as little as one stripe, feeders die
between two stripes, and speculative twins run beside them.
"""

from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfos_feed._core import dealing, steps
from tfos_feed._core.inbox import Inbox, Stripe
from tfos_feed._core.messages import Form, Round, Tally
from tfos_feed._core.passes import Schedule
from tfos_feed._worker.batches import batching

ROUND, FORM = Round(1, "input", 2), Form()


@dataclass
class World:
    workers: int
    limit: int
    schedule: Schedule
    inboxes: list = field(default_factory=list)  # By rank, then by pass.
    reduced: list = field(default_factory=list)  # By rank: how many all-reduces it has entered.

    def deliver(self):
        for order in self.schedule.orders:
            for rank in range(self.workers) if order.rank is None else [order.rank]:
                if order.name == "open":
                    self.inboxes[rank][order.args[0]] = Inbox()
                elif order.name == "seal":
                    self.inboxes[rank][order.args[0]].seal(order.args[1], rank)
        self.schedule.orders.clear()

    def holds_back(self, rank, pass_id):
        total = sum(inbox.nbytes for inbox in self.inboxes[rank].values())
        return self.inboxes[rank][pass_id].holds_back(total, self.limit)


def feeder(world, running, partition, rows, chunk, last_sent):
    """Yields True after each thing that it does, and False while it waits."""
    workers, sent = world.workers, [0] * world.workers
    for start in range(0, len(rows) + 1, chunk * workers):
        part = rows[start : start + chunk * workers]
        cursor = running.ledger.tail(partition, len(rows)) if len(part) < chunk * workers else 0
        yield True
        fresh = []
        for rank in range(workers):
            even, extra = dealing.stripe(len(part), rank, workers, cursor)
            mine = part[even] + ([] if extra is None else [part[extra]])
            inbox = world.inboxes[rank][running.id]
            if item := inbox.accept(Stripe(partition, sent[rank], len(mine), 0, len(mine), mine)):
                inbox.put(item)
                fresh.append(rank)
            sent[rank], last_sent[rank] = sent[rank] + len(mine), len(mine)
            yield True
        while fresh := [rank for rank in fresh if world.holds_back(rank, running.id)]:
            yield False


class Starved(Exception):
    pass


def worker(world, rank, batch_size, drop, epochs, out):
    for _ in range(epochs):
        mine = world.schedule.open(rank, ROUND, FORM, 0, 0)
        world.deliver()
        inbox, taken = world.inboxes[rank][mine.id], []
        out.append([])

        def blocks(inbox=inbox, taken=taken):
            yield from taken
            if inbox.items or not inbox.totals:
                raise Starved

        def plan(inbox=inbox):
            return steps.plan(inbox.totals, rank, batch_size, drop)

        final = None
        while final is None:
            try:
                # A generator cannot be resumed after it has starved, so it is run again up to this step.
                replay = batching.batches(blocks(), lambda: [()], batch_size, drop, plan)
                for _ in range(len(out[-1]) + 1):
                    batch, final = next(replay)
            except Starved:
                final, item = None, inbox.items and inbox.take()
                if item:
                    taken.append([np.array(item.payload[item.skip :])])
                yield bool(item)
                continue
            out[-1].append(batch[0].tolist())
            if final:
                world.schedule.leave(rank, mine.id, Tally(steps=len(out[-1]), finished=True), 0)
            world.reduced[rank] += 1
            yield True
            while min(world.reduced) < world.reduced[rank]:
                yield False


def spark(world, partitions, slots, chunk, random, faults):
    """Runs the jobs that the schedule asks for. A failed task goes to the back of the queue."""
    while True:
        running = world.schedule.decide(held=False, errand=False, now=0)
        world.deliver()
        if running is None:
            yield False
            continue
        pending, tasks, done = list(range(len(partitions))), [], set()

        def lose(task, running=running, tasks=tasks):
            tasks.remove(task)
            for rank, rows in enumerate(task[2]):
                world.inboxes[rank][running.id].feeder_lost(rows)

        while len(done) < len(partitions):
            while len(tasks) < slots and pending:
                number, last_sent = pending.pop(0), [0] * world.workers
                tasks.append(
                    (number, feeder(world, running, number, partitions[number], chunk, last_sent), last_sent)
                )
            if faults and random.random() < 0.15:
                faults -= 1
                task = random.choice(tasks)
                if random.random() < 0.3:
                    pending.insert(0, task[0])  # A speculative twin.
                else:
                    lose(task)
                    pending.append(task[0])
                yield True
                continue
            moved = False
            for task in random.sample(tasks, len(tasks)):
                moved = next(task[1], None)
                if moved is None:
                    tasks.remove(task)
                    done.add(task[0])
                    pending = [number for number in pending if number != task[0]]
                    for twin in [other for other in tasks if other[0] == task[0]]:
                        lose(twin)
                if moved is not False:
                    break
            yield moved is not False
        world.schedule.seal(0)
        world.deliver()
        yield True


def simulate(workers, sizes, batch_size, drop, slots, chunk, limit, faults, random):
    partitions = [list(range(sum(sizes[:n]), sum(sizes[: n + 1]))) for n in range(len(sizes))]
    world = World(workers, limit, Schedule(workers), [{} for _ in range(workers)], [0] * workers)
    outs = [[] for _ in range(workers)]
    running = [worker(world, rank, batch_size, drop, 2, outs[rank]) for rank in range(workers)]
    jobs, idle_rounds = spark(world, partitions, slots, chunk, random, faults), 0
    while running:
        moved = False
        for actor in random.sample([*running, jobs], len(running) + 1):
            moved = next(actor, None)
            if moved is None:
                running.remove(actor)
            if moved is not False:
                break
        idle_rounds = idle_rounds + 1 if moved is False else 0
        assert idle_rounds < 2, "deadlock"
    return outs


@st.composite
def cases(draw):
    workers = draw(st.integers(1, 4))
    batch_size, drop = draw(st.integers(1, 5)), draw(st.booleans())
    sizes = draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 16, 40]), min_size=1, max_size=8))
    sizes.append(max(workers * (batch_size if drop else 1) - sum(sizes), 0))
    slots, chunk, limit, faults = (draw(st.integers(*span)) for span in [(1, 3), (1, 8), (0, 4), (0, 5)])
    return (
        workers,
        sizes,
        batch_size,
        drop,
        slots,
        chunk,
        limit,
        faults,
        draw(st.randoms(use_true_random=True)),
    )


@settings(max_examples=1000)
@given(cases())
def test_every_row_once_and_equal_steps_without_deadlock(case):
    workers, sizes, batch_size, drop = case[:4]
    rows, outs = sum(sizes), simulate(*case)
    for epoch in zip(*outs, strict=True):
        assert {len(batches) for batches in epoch} == {steps.steps_per_epoch(rows, workers, batch_size, drop)}
        assert all(0 < len(batch) <= batch_size for batches in epoch for batch in batches)
        seen = [row for batches in epoch for batch in batches for row in batch]
        if drop:
            assert len(seen) == len(set(seen)) == rows // workers // batch_size * batch_size * workers
        else:
            assert set(seen) == set(range(rows))
            assert len(seen) - rows == (-rows % workers if batch_size == 1 else 0)
    if not drop and batch_size > 1:
        totals = [sum(len(batch) for epoch in out for batch in epoch) for out in outs]
        assert max(totals) - min(totals) <= 1


def test_the_simulation_finds_the_deadlock_that_a_lost_feeders_slack_prevents(monkeypatch):
    monkeypatch.setattr(Inbox, "feeder_lost", lambda self, rows: None)

    @settings(max_examples=1000, phases=["generate"])
    @given(cases())
    def search(case):
        simulate(*case)

    with pytest.raises(AssertionError, match="deadlock"):
        search()
