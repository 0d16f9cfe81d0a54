"""The protocol under arbitrary schedules, driving the product's own schedule, inboxes, epoch rule and batcher.

Workers all-reduce at every step, task slots are few, queues hold as little as one stripe, and orders reach the
nodes late. Workers look, rewind, count, read validation rows and wait for jobs of the user's. Feeders die between
two stripes or are cut off upstream, and speculative twins run beside them.
"""

import functools
from collections import Counter, deque
from dataclasses import dataclass, field
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfos_feed._core import commands, dealing, steps
from tfos_feed._core.epochs import Extent, extent
from tfos_feed._core.inbox import Inbox, Stripe
from tfos_feed._core.messages import ColumnSpec, Round, Tally
from tfos_feed._core.passes import Pass, Schedule
from tfos_feed._worker.batches import batching
from tfos_feed._worker.batches.batching import Batch
from tfos_feed.errors import DataError

FORM, OTHER_COLUMNS, VALIDATION = ColumnSpec(), ColumnSpec(columns=("other",)), ColumnSpec("validation")
EPOCHS, HELD_OUT = 2, [[-1, -2, -3], [-4, -5]]


@dataclass(frozen=True)
class Case:
    workers: int
    sizes: list
    batch_size: int
    drop: bool
    cache: bool
    slots: int
    chunk: int
    limit: int
    faults: int
    curiosity: float  # How often a worker does something other than take a step.


@dataclass
class Job:
    """Spark's side of it. Without a run, it is a count or a job of the user's."""

    pending: list
    run: int | None = None
    feeds: Pass | None = None
    tasks: list = field(default_factory=list)  # Each is a partition and its feeder.
    finishing: int = 0


class World:
    """Its actors are generators, which yield True after each thing that they do, and False while they wait."""

    def __init__(self, case, random):
        self.case, self.random, self.round = case, random, Round(1, "input", EPOCHS, case.cache)
        self.partitions = [
            list(range(sum(case.sizes[:n]), sum(case.sizes[: n + 1]))) for n in range(len(case.sizes))
        ]
        self.ranks, self.faults = range(case.workers), case.faults
        self.inboxes = [Inbox(rank, case.limit, 10**9, lambda payload: None) for rank in self.ranks]
        self.mail = [deque() for _ in self.ranks]
        self.schedule = Schedule(case.workers, self.tell)
        self.jobs, self.held = [], Counter()
        self.reduced = [0] * case.workers  # How many all-reduces each worker has entered.
        self.begun, self.excused = Counter(), set()  # By pass and partition.
        self.seen = set()

    def tell(self, rank):
        return commands.written_to(
            lambda order: [self.mail[r].append(order) for r in self.ranks if rank in (None, r)]
        )

    def until(self, ready):
        while not ready():
            yield False

    def supervisor(self, rank):
        while True:
            yield from self.until(lambda: self.mail[rank])
            while self.mail[rank]:
                order = self.mail[rank].popleft()
                self.seen.add(order.name)
                order.give_to(self.inboxes[rank])
            yield True

    def coordinator(self):
        schedule = self.schedule
        while True:
            before = sum(map(len, self.mail)), len(self.jobs)
            starved = any(job.pending and not job.tasks for job in self.jobs) and not self.free_slots()
            for job in [job for job in self.jobs if job.run in schedule.running]:
                if not (job.pending or job.tasks):
                    schedule.seal(job.feeds, 0)
                elif starved and self.held[job.run]:
                    schedule.give_way(job.feeds, 0)
                schedule.pause_if_drained(job.feeds, len(job.tasks) - job.finishing)
            self.jobs = [job for job in self.jobs if job.run is None or job.run in schedule.running]
            for each in schedule.start_runs():
                self.seen.add("resumed" if each.unfinished else "started")
                left = schedule.partitions_left(each.run.id, len(self.rows_of(each)))
                self.jobs.append(Job(left, each.run.id, each))
            yield before != (sum(map(len, self.mail)), len(self.jobs))

    def rows_of(self, each):
        return HELD_OUT if each.form == VALIDATION else self.partitions

    def free_slots(self):
        return self.case.slots - sum(len(job.tasks) for job in self.jobs)

    def spark(self):
        """First in, first out. A failed task goes to the back of its job."""
        while True:
            if self.free_slots() and (job := next((job for job in self.jobs if job.pending), None)):
                number = job.pending.pop(0)
                self.begun[job.run and job.feeds.id, number] += bool(job.run)
                job.tasks.append((number, self.feeder(job, number) if job.run else iter([True])))
                yield True
                continue
            moved, tasks = False, [(job, task) for job in self.jobs for task in job.tasks]
            for job, task in self.random.sample(tasks, len(tasks)):
                if moved := self.strike(job, task) or self.advance(job, task):
                    break
            yield moved

    def strike(self, job, task):
        if not (job.run and self.faults and self.random.random() < 0.1):
            return False
        self.faults -= 1
        self.excused.add((job.feeds.id, task[0]))
        if self.random.random() < 0.3:
            job.pending.insert(0, task[0])  # A speculative twin.
        else:
            self.kill(job, task)
            job.pending.append(task[0])
        return True

    def kill(self, job, task):
        job.tasks.remove(task)
        task[1].close()

    def advance(self, job, task):
        moved = next(task[1], None)
        if moved is None or moved == "failed":
            job.tasks.remove(task)
            job.pending = [number for number in job.pending if number != task[0]] + [task[0]] * bool(moved)
            for twin in [other for other in job.tasks if other[0] == task[0] and not moved]:
                self.kill(job, twin)
        return moved is not False

    def feeder(self, job, number):
        schedule, run, rows = self.schedule, job.run, self.rows_of(job.feeds)[number]
        yield True  # Spark computes its first rows.
        if not schedule.begin(run, number):
            return
        if cut_off := self.faults and self.random.random() < 0.1:
            self.faults -= 1
            self.excused.add((job.feeds.id, number))
            rows = rows[: self.random.randint(0, len(rows))]
        finished = False
        try:
            finished = yield from self.deal(run, number, rows, cut_off)
        finally:
            schedule.end(run, number, finished)
        if cut_off:
            yield "failed"
        job.finishing += 1
        try:
            yield from self.until(lambda: run in schedule.running and not job.feeds.keeps_slots)
        finally:
            job.finishing -= 1

    def deal(self, run, number, rows, cut_off):
        size, sent = self.case.chunk * self.case.workers, [0] * self.case.workers
        for start in range(0, len(rows) + 1, size):
            part = rows[start : start + size]
            for inbox in self.inboxes:
                yield from self.until(functools.partial(inbox.knows, run))
                while inbox.holds_back(run):
                    self.held[run] += 1
                    try:
                        yield False
                    finally:
                        self.held[run] -= 1
            if len(part) < size and cut_off and self.notices_a_cut():
                return False
            cursor = self.schedule.tail(run, number, len(rows)) if len(part) < size else 0
            if cursor is None:
                return False
            yield True
            for rank, inbox in enumerate(self.inboxes):
                even, extra = dealing.stripe(len(part), rank, self.case.workers, cursor)
                mine = part[even] + ([] if extra is None else [part[extra]])
                inbox.put(run, Stripe(number, sent[rank], len(mine), 0, len(mine), mine), inbox.tier_for(run))
                self.seen |= {place for place, nbytes in inbox.nbytes.items() if nbytes}
                sent[rank] += len(mine)
                yield True
        return True

    def notices_a_cut(self):
        return True


class Starved(Exception):
    pass


class Worker:
    def __init__(self, world, rank):
        self.world, self.rank, self.case = world, rank, world.case
        self.schedule, self.inbox = world.schedule, world.inboxes[rank]
        self.epochs, self.seat, self.parked = [], None, {}

    def run(self):
        for _ in range(EPOCHS):
            while self.is_curious():
                yield from self.look()
            yield from self.open(FORM)
            self.epochs.append(batches := [])
            while not self.tally.finished:
                batches.append((yield from self.next_batch()))
                if self.tally.finished:
                    self.tally.settled = True
                    self.move(self.seat, "left")
                    self.seat = None
                if self.is_curious():
                    yield from self.errand()
                self.world.reduced[self.rank] += 1
                yield True
                yield from self.world.until(lambda: min(self.world.reduced) >= self.world.reduced[self.rank])

    def is_curious(self):
        return self.world.random.random() < self.case.curiosity

    def look(self):
        yield from self.open(self.world.random.choice([FORM, OTHER_COLUMNS]))
        for _ in range(self.world.random.randint(1, 2)):
            yield from self.next_batch()
            if self.tally.finished:
                break
        self.tally = Tally()
        self.move(self.seat, "idle")
        if self.is_curious():
            yield from self.errand()

    def errand(self):
        world = self.world
        if world.random.random() < 0.5:
            world.jobs.append(job := Job([0, 1]))
            yield True
            yield from world.until(lambda: not (job.pending or job.tasks))
            return
        kept = self.schedule.validation(world.round, VALIDATION, 0)
        yield True
        yield from world.until(lambda: kept.totals and self.inbox.is_sealed(kept.id))
        assert sum(item.rows for item in self.inbox.kept[kept.id]) == kept.totals[self.rank]

    def move(self, seat, state):
        return self.schedule.move(self.rank, seat.id, state, self.tally, 0)

    def open(self, form):
        if self.seat:
            assert extent(self.tally) is Extent.LOOK
            self.parked[self.seat.form] = self.seat, self.items, self.totals
        self.tally, (self.seat, self.items, self.totals) = Tally(), self.parked.pop(form, [None] * 3)
        for seat, _, _ in self.parked.values():
            self.move(seat, "parked")
        if self.seat and self.move(self.seat, "reading"):
            self.world.seen.add("rewound")
        else:
            floor = steps.rows_needed(2, self.case.batch_size, self.case.drop)
            self.seat = self.schedule.open(self.rank, self.world.round, form, floor, 0)
            self.items, self.totals = [], None
            if self.seat.kept_as not in (None, self.seat.id):
                yield from self.world.until(lambda: self.inbox.is_sealed(self.seat.kept_as))
                self.items, self.totals = self.inbox.kept[self.seat.kept_as], self.seat.totals
        yield True

    def next_batch(self):
        size, drop = self.case.batch_size, self.case.drop

        def blocks():
            yield from ([np.array(item.payload[item.skip :])] for item in self.items)
            if not self.totals or sum(item.rows for item in self.items) < self.totals[self.rank]:
                raise Starved

        while True:
            # A generator cannot be resumed after it has starved, so it is run again up to this step.
            bundles = batching.bundles(
                blocks(),
                lambda: [()],
                size,
                drop,
                lambda: steps.plan(self.totals, self.rank, size, drop),
                len,
            )
            replay = ((Batch(b, count, n).block(), plan) for b, count, plan in bundles for n in range(count))
            try:
                for _ in range(self.tally.steps + 1):
                    batch, final = next(replay)
            except Starved:
                yield from self.fetch()
            else:
                self.tally = Tally(steps=self.tally.steps + 1, finished=final is not None)
                return batch[0].tolist()

    def fetch(self):
        self.schedule.note(self.rank, self.seat.id, self.tally, True, 0)
        yield True
        yield from self.world.until(lambda: self.inbox.has_news(self.seat.id))
        self.schedule.note(self.rank, self.seat.id, self.tally, False, 0)
        items, self.totals = self.inbox.get(self.seat.id)
        self.items += items
        self.inbox.task_done(self.seat.id)
        yield True


def simulate(case, random):
    world = World(case, random)
    workers = [Worker(world, rank) for rank in world.ranks]
    running = [worker.run() for worker in workers]
    others, idle_rounds = [world.spark(), world.coordinator(), *map(world.supervisor, world.ranks)], 0
    for _ in range(200_000):
        for actor in random.sample([*running, *others], len(running) + len(others)):
            if (moved := next(actor, None)) is None:
                running.remove(actor)
            if moved is not False:
                break
        idle_rounds = idle_rounds + 1 if moved is False else 0
        assert idle_rounds < 3, "deadlock"
        if not running:
            return world, [worker.epochs for worker in workers]
    raise AssertionError("no end")


def check(case, random):
    world, outs = simulate(case, random)
    rows, workers, batch_size, drop = sum(case.sizes), case.workers, case.batch_size, case.drop
    for epoch in zip(*outs, strict=True):
        assert {len(batches) for batches in epoch} == {steps.steps_per_epoch(rows, workers, batch_size, drop)}
        assert all(0 < len(batch) <= batch_size for batches in epoch for batch in batches)
        seen = [row for batches in epoch for batch in batches for row in batch]
        if drop:
            assert len(seen) == len(set(seen)) == rows // workers // batch_size * batch_size * workers
        else:
            assert set(seen) == set(range(rows))
            assert len(seen) - rows == (-rows % workers if batch_size == 1 else 0)
    if not (drop or case.cache) and batch_size > 1:
        totals = [sum(len(batch) for epoch in out for batch in epoch) for out in outs]
        assert max(totals) - min(totals) <= 1
    assert world.schedule.epochs[1] == EPOCHS
    assert all(times <= 1 for key, times in world.begun.items() if key not in world.excused), "ran twice"
    return world.seen


@st.composite
def cases(draw):
    workers = draw(st.integers(1, 4))
    batch_size, drop = draw(st.integers(1, 5)), draw(st.booleans())
    sizes = draw(st.lists(st.sampled_from([0, 1, 2, 3, 7, 16, 40]), min_size=1, max_size=8))
    sizes.append(max(workers * (batch_size if drop else 1) - sum(sizes), 0))
    cache, curiosity = draw(st.sampled_from([False] * 4 + [True])), draw(st.sampled_from([0, 0.1, 0.5]))
    numbers = (draw(st.integers(*span)) for span in [(1, 3), (1, 8), (1, 4), (0, 5)])
    return Case(workers, sizes, batch_size, drop, cache, *numbers, curiosity)


def search(**options):
    seen = set()

    @settings(max_examples=1000, **options)
    @given(cases(), st.integers(0, 2**32).map(Random))
    def one(case, random):
        seen.update(check(case, random))

    one()
    return seen


def test_every_row_once_and_equal_steps_without_deadlock():
    assert search() >= {"give_way", "spilled", "resumed", "kept", "rewound", "feeder_lost"}


@pytest.mark.parametrize(
    ("owner", "name", "broken", "error", "message"),
    [
        (Inbox, "feeder_lost", lambda *_: None, AssertionError, "deadlock"),
        (Inbox, "give_way", lambda *_: None, AssertionError, "deadlock"),
        (
            Schedule,
            "give_way",
            lambda self, each, now: self.stop_run(each),
            AssertionError,
            "ran twice|deadlock",
        ),
        (World, "notices_a_cut", lambda self: False, DataError, "when Spark ran it again"),
    ],
    ids=[
        "no slack for a lost feeder",
        "no spill",
        "a run is cancelled to give way",
        "a cut counts as the end",
    ],
)
def test_the_simulation_finds_what_each_rule_prevents(monkeypatch, owner, name, broken, error, message):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(error, match=message):
        search(phases=["generate"], report_multiple_bugs=False)
