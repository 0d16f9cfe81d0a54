"""Serves the workers' requests for passes: runs the Spark jobs that the schedule decides on."""

import math
import re
import time
from dataclasses import dataclass, field
from typing import Any

from tfos_feed._core import report
from tfos_feed._core.failures import Failure
from tfos_feed._core.log import log
from tfos_feed._core.messages import Form, Order, Round, Route, Tally, WorkerStatus
from tfos_feed._core.passes import Pass, Schedule
from tfos_feed._core.report import EpochReport
from tfos_feed._driver.coordinator.state import Hub
from tfos_feed._driver.spark.jobs import Job
from tfos_feed._driver.spark.sources import FeedTask, FrameSource, Source
from tfos_feed._wire.rpc import Peer, remote
from tfos_feed.errors import DataError


@dataclass
class TrainCall:
    """The arguments of one `train` call, and what has been learnt of its data. It outlives a restart."""

    source: Source
    validation: Source | None
    qname: str
    num_epochs: int
    feed_timeout: float
    cache: bool = False
    stream: bool = False
    properties: Any = None
    facts: dict[str, Any] = field(default_factory=dict)  # "count" and "columns", once asked for.


class Feeding:
    def __init__(self, hub: Hub, sc: Any, cursor: int) -> None:
        self._hub, self._sc = hub, sc
        self.schedule = Schedule(hub.options.workers, cursor)
        self.route: Route | None = None
        self.round: Round | None = None
        self.began = 0.0
        self.resumed = 0  # Epochs of the first round that a checkpoint stands for.
        self.jobs: list[Job] = []
        self._calls: dict[int, tuple[Round, TrainCall]] = {}
        self._run_job: Job | None = None
        self._errands: list[tuple[int, str]] = []
        self._errand_job: Job | None = None
        self._waits_after: dict[int, int] = {}
        self._quitters: set[int] = set()
        self._as_rows = False
        self._streamed = False

    @property
    def call(self) -> TrainCall | None:
        return self._calls[self.round.number][1] if self.round else None

    def begin(self, call: TrainCall) -> None:
        with self._hub.changed:
            number = len(self._calls) + 1
            self.round = Round(number, call.qname, call.num_epochs, call.cache, call.stream)
            self._calls[number] = self.round, call
            self.began, self._streamed = time.monotonic(), False
            self._hub.send([Order("round", (self.round,))])

    # What the driver wants to know. Call with the lock held.

    def live_passes(self, round_: Round | None = None) -> list[Pass]:
        return [p for p in self.schedule.live.values() if p.round == (round_ or self.round) and p.trains]

    def summaries(self, round_: Round | None = None) -> list[EpochReport]:
        ended = [p for p in self.schedule.history if p.round == (round_ or self.round)]
        now, passes = time.monotonic(), sorted(ended + self.live_passes(round_), key=lambda p: p.id)
        ends = [0.0, *(min(each.ended or now, now) if each.used else 0.0 for each in passes)]
        return [
            report.summarize(p, self.schedule.workers, now, end) for p, end in zip(passes, ends, strict=False)
        ]

    def epochs_done(self) -> int:
        done = self.schedule.epochs[self.round.number] if self.round else 0
        done += sum(each.is_epoch(self.schedule.workers) for each in self.live_passes())
        return done + (self.resumed if len(self._calls) == 1 else 0)

    def waiting_for_driver(self) -> set[int]:
        current = self.round.number if self.round and not self._hub.closing else None
        return {rank for rank, after in self._waits_after.items() if after == current}

    def on_offer(self) -> bool:
        if not self.round or self.waiting_for_driver() or len(self._quitters) == self.schedule.workers:
            return False
        reading = any(each.has("reading") for each in self.schedule.live.values())
        return reading or self.epochs_done() < self.round.epochs_wanted(self._as_rows)

    def waiting_for_spark(self) -> bool:
        workers = [node for node in self._hub.workers if not node.returned]
        if not any(node.worker.starving for node in workers):
            return False
        return self._errand_job is not None or (self._run_job is not None and not self._held())

    def _held(self) -> bool:
        return any(node.status.holding == self.schedule.run for node in self._hub.workers)

    def done(self, rank: int) -> None:
        """The worker has returned or terminated its feed."""
        self._quitters.add(rank)
        self.schedule.quit(rank, math.inf, time.monotonic())
        self.advance()

    def note(self, rank: int, status: WorkerStatus) -> None:
        if status.pass_id is not None:
            self.schedule.note(rank, status.pass_id, status.tally, status.starving)

    # Calls from workers.

    @remote
    def open(self, peer: Peer, rank: int, number: int, form: Form, floor: int) -> tuple[int, Any, int | None]:
        """The pass's id; and if it is a replay, its totals and its spool."""
        with self._hub.changed:
            round_, call = self._calls[number]
            call.source.check(form)
            opened = self.schedule.open(rank, round_, form, floor, time.monotonic())
            if round_.stream and self._streamed and opened is not self.schedule.running and not opened.totals:
                raise DataError("A stream is one pass, in one form, and that pass has been opened already.")
            self._as_rows = form.as_rows
            self.advance()
            replay = opened.spool not in (None, opened.id)
            return opened.id, opened.totals if replay else None, opened.spool if replay else None

    @remote
    def set_reading(self, peer: Peer, rank: int, pass_id: int, reading: bool, tally: Tally) -> bool:
        with self._hub.changed:
            self.schedule.note(rank, pass_id, tally, starving=False)
            return self.schedule.set_reading(rank, pass_id, reading)

    @remote
    def leave(self, peer: Peer, rank: int, pass_id: int, tally: Tally, for_good: bool) -> None:
        with self._hub.changed:
            before = len(self.schedule.history)
            self.schedule.leave(rank, pass_id, tally, time.monotonic(), for_good)
            self.advance()
            asked = self.round.num_epochs if self.round else 0
            if (
                asked
                and len(self.schedule.history) > before
                and tally.finished
                and self.epochs_done() == asked + 1
            ):
                log.warning(
                    "The workers have read epoch %d, although train() was given num_epochs=%d.",
                    asked + 1,
                    asked,
                )

    @remote
    def waits_for_more(self, peer: Peer, rank: int, after: int | None) -> None:
        with self._hub.changed:
            self._waits_after[rank] = -1 if after is None else after
            # Its last batches are in no heartbeat yet.
            self._hub.workers[rank].last_progress = time.monotonic()
            self._hub.changed.notify_all()

    @remote
    def quit_round(self, peer: Peer, rank: int, number: int | None) -> None:
        """None is every round."""
        with self._hub.changed:
            if number is None:
                return self.done(rank)
            self.schedule.quit(rank, number, time.monotonic())
            self.advance()

    @remote
    def validation(self, peer: Peer, number: int, form: Form) -> tuple[int, tuple[int, ...] | None]:
        with self._hub.changed:
            round_, call = self._calls[number]
            if call.validation is None:
                raise DataError("There are no validation rows: give them as train(..., validation=...).")
            call.validation.check(form)
            spooled = self.schedule.validation(round_, form, time.monotonic())
            self.advance()
            peer.wait(self._hub.changed, lambda: spooled.totals)
            return spooled.id, spooled.totals

    @remote
    def fact(self, peer: Peer, number: int, name: str) -> Any:
        """The "count" or the "columns" of a round's rows, found out once."""
        with self._hub.changed:
            round_, call = self._calls[number]
            if round_.stream or (name == "columns" and isinstance(call.source, FrameSource)):
                return getattr(call.source, name)()
            if name not in call.facts and (number, name) not in self._errands:
                self._errands.append((number, name))
                self.advance()
            peer.wait(self._hub.changed, lambda: name in call.facts)
            return call.facts[name]

    @remote
    def counted(self, peer: Peer, number: int) -> int | None:
        """The count, if any worker has asked for it. All workers get the same answer."""
        return self._calls[number][1].facts.get("count")

    # Calls from feeders.

    @remote
    def tail(self, peer: Peer, run: int, partition: int, rows: int) -> int | None:
        with self._hub.changed:
            running = self._pass_of(run)
            return running.ledger.tail(partition, rows) if running and running.ledger else None

    @remote
    def inexact(self, peer: Peer, run: int) -> None:
        with self._hub.changed:
            running = self._pass_of(run)
            if running and running.exact:
                running.exact = False
                log.warning(
                    "A partition that Spark ran again came back with other rows, or in another order. Steps stay "
                    "aligned, but this pass is not exact. Persist, checkpoint or sort the input to prevent it."
                )

    @remote
    def feeder_failed(self, peer: Peer, run: int, failure: Failure) -> None:
        with self._hub.changed:
            if self._pass_of(run):
                self._hub.fail(failure)

    def _pass_of(self, run: int) -> Pass | None:
        return self.schedule.running if run == self.schedule.run else None

    # The jobs.

    def advance(self) -> None:
        """Takes in the jobs that have ended, and starts the next. Call with the lock held."""
        if self._hub.ending or self._hub.failures:
            return
        now = time.monotonic()
        self.jobs = [job for job in self.jobs if not job.done.is_set()]
        try:
            self._collect(now)
        except DataError as error:
            return self._hub.fail(Failure("data", str(error)))
        if self._hub.failures:
            return
        was_running = self.schedule.running
        chosen = self.schedule.decide(self._held(), bool(self._errands), now)
        if self._run_job and (chosen or not was_running or not self.schedule.running):
            self._run_job.cancel()
            self._run_job = None
        if chosen:
            self._run_job = self._start_run(chosen)
        elif self._errands and not self._errand_job and not self.schedule.running:
            number, name = self._errands[0]
            call = self._calls[number][1]
            self._errand_job = self._start(call, f"the rows' {name}", lambda _: getattr(call.source, name)())
        orders, self.schedule.orders = self.schedule.orders, []
        self._hub.send(orders)

    def _collect(self, now: float) -> None:
        if self._run_job and self._run_job.done.is_set() and self.schedule.running:
            job, self._run_job = self._run_job, None
            if self._succeeded(job):
                self.schedule.seal(now)
        if self._errand_job and self._errand_job.done.is_set():
            job, self._errand_job = self._errand_job, None
            if self._succeeded(job):
                self._answer(self._errands[0], job.value)
        for number, name in list(self._errands) if not self._errand_job else []:
            if name == "count" and number in self.schedule.sealed_rows:
                self._answer((number, name), self.schedule.sealed_rows[number])

    def _answer(self, errand: tuple[int, str], value: Any) -> None:
        self._errands.remove(errand)
        self._calls[errand[0]][1].facts[errand[1]] = value
        self._hub.changed.notify_all()

    def _succeeded(self, job: Job) -> bool:
        if isinstance(job.error, DataError):
            raise job.error
        if job.error:
            broken = re.search(r"transport\.LinkError: (.*)", job.error_text)
            text = (
                f"A feed task could not reach the cluster: {broken[1]}." if broken else "A Spark job failed."
            )
            self._hub.fail(Failure("link" if broken else "spark", text, original=job.error))
        return job.error is None

    def _start_run(self, chosen: Pass) -> Job:
        call, route, run = self._calls[chosen.round.number][1], self.route, self.schedule.run
        source = call.validation if chosen.form.purpose == "validation" else call.source
        assert route and source
        self._streamed = chosen.round.stream

        def next_run() -> int | None:
            with self._hub.changed:
                fresh = self.schedule.next_run(fresh=True) if self.schedule.running is chosen else None
                self.advance()
                return fresh

        what = {
            "train": f"epoch {self.epochs_done() + 1}",
            "adapt": "feed.adapt",
            "validation": "validation rows",
        }
        return self._start(
            call,
            f"feeding {what[chosen.form.purpose]}",
            lambda job: source.feed(FeedTask(route, chosen.form, run, job, next_run)),
        )

    def _start(self, call: TrainCall, description: str, work: Any) -> Job:
        self.jobs.append(Job(self._sc, call.properties, description, work, self._hub.changed))
        return self.jobs[-1]
