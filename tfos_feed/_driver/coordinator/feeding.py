"""The `train` calls: serves the workers' requests for passes over their rows, and for facts about them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tfos_feed._core import report
from tfos_feed._core.checkpoint import Manifest
from tfos_feed._core.failures import Failure
from tfos_feed._core.log import log
from tfos_feed._core.messages import ColumnSpec, Round, Route, SeatState, Tally, Totals, WorkerStatus
from tfos_feed._core.passes import Pass, Schedule
from tfos_feed._core.report import EpochReport
from tfos_feed._driver.coordinator.runs import Runs
from tfos_feed._driver.coordinator.state import Stage, State
from tfos_feed._spark.engine import Jobs, Scope
from tfos_feed._spark.inputs import Source
from tfos_feed._spark.job import Job
from tfos_feed._wire import calls
from tfos_feed._wire.rpc import caller
from tfos_feed.errors import DataError


@dataclass
class TrainCall:
    """The arguments of one `train` call, and what has been learnt of its data. It outlives a restart."""

    source: Source
    held_out: dict[str | None, Source]  # The further inputs by name, and as None the validation rows.
    qname: str
    num_epochs: int
    feed_timeout: float
    cache: bool = False
    stream: bool = False
    scope: Scope = None
    keeps_offsets: bool = False
    facts: dict[str, Any] = field(default_factory=dict)  # "count" and "columns", once asked for.


class Feeding(calls.Passes):
    def __init__(self, state: State, jobs: Jobs, checkpoint: Manifest | None) -> None:
        self._state, self._spark = state, jobs
        cursor, rest = (checkpoint.cursor, checkpoint.rest) if checkpoint else (0, None)
        self.schedule = Schedule(state.options.workers, state.tell_workers, cursor, rest)
        self.runs = Runs(state, jobs, self.schedule, checkpoint.micro_batch if checkpoint else None)
        self.route: Route | None = None
        self.round: Round | None = None
        self.began = 0.0
        self.resumed = 0  # Epochs of the first round that a checkpoint stands for.
        self.repeats_rows = False  # It was made inside a pass, which starts over.
        self.jobs: list[Job] = []
        self._calls: dict[int, tuple[Round, TrainCall]] = {}
        self._asked: dict[tuple[int, calls.Fact], Job | None] = {}  # By round.
        self._rounds_of = [1] * state.options.workers  # The round that each worker is in, or will enter.
        self._waits_after: dict[int, int] = {}
        self._quitters: set[int] = set()
        self._as_rows = False
        self._streamed = False

    @property
    def call(self) -> TrainCall | None:
        return self._calls[self.round.number][1] if self.round and self._calls else None

    def begin(self, call: TrainCall) -> None:
        with self._state.changed:
            number = self.round.number + 1 if self.round else 1
            extra = tuple(name for name in call.held_out if name is not None)
            self.round = Round(
                number, call.qname, call.num_epochs, call.cache, call.stream, extra, call.keeps_offsets
            )
            self._calls[number] = self.round, call
            self.began, self._streamed = self._state.now(), False
            self._state.tell_workers().round(self.round)

    # What the driver wants to know. Call with the lock held.

    def live_passes(self, round_: Round | None = None) -> list[Pass]:
        return [p for p in self.schedule.live.values() if p.round == (round_ or self.round) and p.trains]

    def summaries(self, round_: Round | None = None) -> list[EpochReport]:
        ended = [p for p in self.schedule.history if p.round == (round_ or self.round)]
        now, passes = self._state.now(), sorted(ended + self.live_passes(round_), key=lambda p: p.id)
        ends = [0.0, *(min(each.ended or now, now) if each.used else 0.0 for each in passes)]
        return [
            report.summarize(p, self.schedule.workers, now, end) for p, end in zip(passes, ends, strict=False)
        ]

    def epochs_done(self) -> int:
        done = self.schedule.epochs[self.round.number] if self.round else 0
        done += sum(each.is_epoch(self.schedule.workers) for each in self.live_passes())
        return done + (self.resumed if self.round and self.round.number == 1 else 0)

    def waiting_for_driver(self) -> set[int]:
        current = self.round.number if self.round and self._state.stage < Stage.CLOSING else None
        return {rank for rank, after in self._waits_after.items() if after == current}

    def on_offer(self) -> bool:
        if not self.round or self.waiting_for_driver() or len(self._quitters) == self.schedule.workers:
            return False
        reading = any(each.has("reading") for each in self.schedule.live.values())
        return reading or self.epochs_done() < self.round.epochs_wanted(self._as_rows)

    def waiting_for_spark(self) -> bool:
        workers = [node for node in self._state.workers if not node.returned]
        if not any(node.worker.starving for node in workers):
            return False
        return any(self._asked.values()) or self.runs.any_flowing()

    def done(self, rank: int) -> None:
        """The worker has returned or terminated its feed."""
        self._quitters.add(rank)
        self.schedule.quit(rank, math.inf, self._state.now())
        self.advance()

    def note(self, rank: int, status: WorkerStatus) -> None:
        if status.pass_id is not None:
            self.schedule.note(rank, status.pass_id, status.tally, status.wants_rows, self._state.now())

    # Calls from workers.

    def open(self, rank: int, number: int, form: ColumnSpec, floor: int) -> calls.OpenReply:
        round_, call = self._calls[number]
        call.source.check(form)  # Without the lock, as it takes long for a wide table.
        with self._state.changed:
            opened = self.schedule.open(rank, round_, form, floor, self._state.now())
            if round_.stream and self._streamed and not opened.run and not opened.totals:
                raise DataError("A stream is one pass, in one form, and that pass has been opened already.")
            if self.repeats_rows and not self.schedule.history:
                opened.exact = False
            self._as_rows = form.as_rows
            self.advance()
            replay = opened.kept_as not in (None, opened.id)
            return calls.OpenReply(
                opened.id, opened.totals if replay else None, opened.kept_as if replay else None
            )

    def move(self, rank: int, pass_id: int, state: SeatState, tally: Tally) -> bool:
        with self._state.changed:
            before = len(self.schedule.history)
            is_open = self.schedule.move(rank, pass_id, state, tally, self._state.now())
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
            return is_open

    def sealed(self, rank: int, pass_id: int) -> calls.SealedReply | None:
        with self._state.changed:
            if (each := self.schedule.live.get(pass_id)) is None:
                return None
            caller().wait(self._state.changed, lambda: each.totals or each.seats[rank].state == "left")
            if each.totals is None:
                return None
            numbered = each.numbered
            return calls.SealedReply(each.totals, numbered.skip if numbered and numbered.by_place else None)

    def seen_of(self, pass_id: int) -> calls.SeenReply:
        with self._state.changed:
            passes = [*self.schedule.live.values(), *self.schedule.history]
            found = next((each for each in passes if each.id == pass_id), None)
            if not (found and found.numbered):
                return calls.SeenReply(None, {}, False)
            seen = found.numbered.input
            return calls.SeenReply(seen.partitions, dict(seen.marks), found.exact)

    def has_had(self, rank: int, micro_batch: str) -> None:
        with self._state.changed:
            self.schedule.has_had([rank], micro_batch)
            self._state.changed.notify_all()

    def waits_for_more(self, rank: int, after: int | None) -> None:
        with self._state.changed:
            self._waits_after[rank] = -1 if after is None else after
            # Its last batches are in no heartbeat yet.
            self._state.workers[rank].last_progress = self._state.now()
            self._state.changed.notify_all()

    def quit_round(self, rank: int, number: int | None) -> None:
        with self._state.changed:
            if number is None:
                return self.done(rank)
            self._rounds_of[rank] = number + 1
            self.schedule.quit(rank, number, self._state.now())
            self.advance()

    def validation(self, number: int, form: ColumnSpec) -> tuple[int, Totals]:
        round_, call = self._calls[number]
        if form.extra is None and None not in call.held_out:
            raise DataError("There are no validation rows: give them as train(..., validation=...).")
        if form.extra not in call.held_out:
            raise DataError(
                f"There are no {form.extra!r} rows: give them as train(..., extra={{{form.extra!r}: ...}})."
            )
        call.held_out[form.extra].check(form)
        with self._state.changed:
            kept = self.schedule.validation(round_, form, self._state.now())
            self.advance()
            return kept.id, caller().wait(self._state.changed, lambda: kept.totals or ())

    def fact(self, number: int, name: calls.Fact) -> Any:
        with self._state.changed:
            round_, call = self._calls[number]
            if round_.stream or (name == "columns" and call.source.has_schema):
                return _find(call.source, name)
            if name not in call.facts:
                self._asked.setdefault((number, name))
                self.advance()
            caller().wait(self._state.changed, lambda: name in call.facts)
            return call.facts[name]

    def counted(self, number: int) -> int | None:
        return self._calls[number][1].facts.get("count")

    # The jobs.

    def advance(self) -> None:
        """Takes in the jobs that have ended, and starts those that are wanted. Call with the lock held."""
        state = self._state
        if state.ending or state.failures:
            return
        self.jobs = [job for job in self.jobs if not job.done.is_set()]
        try:
            self.runs.settle(state.now())
        except DataError as error:
            state.fail(Failure("data", str(error)))
        if not state.failures:
            for each in self.schedule.start_runs():
                self._start_run(each)
            self._find_facts()
            self._let_go()

    def let_go_of_all(self) -> None:
        self._calls, self._asked = {}, {}

    def _let_go(self) -> None:
        """While we hold an input, Spark cannot clean up its shuffle files."""
        needed = {number for number, _ in self._asked} | {
            each.round.number for each in self.schedule.live.values()
        }
        for rank, node in enumerate(self._state.workers):
            # A worker that has terminated may still read the validation rows of its round, but of no later one.
            last = self._rounds_of[rank] if rank in self._quitters else self.round.number if self.round else 0
            needed |= set() if node.returned else set(range(self._rounds_of[rank], last + 1))
        self._calls = {n: call for n, call in self._calls.items() if n in needed or call[0] == self.round}

    def _start_run(self, chosen: Pass) -> None:
        call = self._calls[chosen.round.number][1]
        source = call.held_out[chosen.form.extra] if chosen.form.purpose == "validation" else call.source
        assert self.route
        self._streamed = chosen.round.stream
        what = {
            "train": f"epoch {self.epochs_done() + 1}",
            "adapt": "feed.adapt",
            "validation": f"{chosen.form.extra or 'validation'} rows",
        }
        if chosen.numbered and chosen.numbered.only_counts:
            what["train"] = "a count, for the shuffle"
        self.runs.start(
            chosen, source, self.route, partial(self._start, call, f"feeding {what[chosen.form.purpose]}")
        )

    def _find_facts(self) -> None:
        for (number, name), job in list(self._asked.items()):
            call = self._calls[number][1]
            if job and job.done.is_set() and self._state.record_outcome(job):
                call.facts[name] = job.value
            elif not job and name == "count" and number in self.schedule.sealed_rows:
                call.facts[name] = self.schedule.sealed_rows[number]
            elif not job and not self.runs.any_flowing():  # A pass that ends is a count as well.
                self._asked[number, name] = self._start(
                    call, f"the rows' {name}", partial(_find, call.source, name)
                )
            if name in call.facts:
                del self._asked[number, name]
                self._state.changed.notify_all()

    def _start(self, call: TrainCall, description: str, work: Callable[[Job], Any]) -> Job:
        self.jobs.append(Job(self._spark, call.scope, description, work, self._state.changed))
        return self.jobs[-1]


def _find(source: Source, name: calls.Fact, job: Job | None = None) -> Any:
    return source.count() if name == "count" else source.columns()
