"""The Spark jobs that feed passes: starts and ends them as the schedule says, and answers their feeders."""

import dataclasses
import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from tfos_feed._core import stalls
from tfos_feed._core.failures import Failure
from tfos_feed._core.log import log
from tfos_feed._core.messages import BEAT, PartitionDigest, Route, Terms
from tfos_feed._core.passes import Pass, Schedule
from tfos_feed._driver.coordinator.state import State
from tfos_feed._spark.engine import Jobs, SlotUse
from tfos_feed._spark.inputs import FeedTask, MicroBatches, Source
from tfos_feed._spark.job import GRACE_SECONDS, Job
from tfos_feed._wire import calls
from tfos_feed._wire.rpc import Caller, caller

_LOOK_SECONDS = 0.15  # A stage that has no task at two looks in a row is waiting for a slot.


@dataclasses.dataclass
class _MicroBatches(MicroBatches):
    state: State
    schedule: Schedule
    stream: Pass
    saved: str | None

    def begin(self) -> int | None:
        with self.state.changed:
            return self.schedule.next_micro_batch(self.stream) if self.stream.run else None

    def end(self, name: str) -> bool:
        with self.state.changed:
            if self.stream.run:
                self.schedule.end_micro_batch(self.stream, name)
            return self.stream.run is not None

    def wait_until_had(self, gives_up: Callable[[], bool]) -> bool:
        def is_had() -> bool:
            return self.stream.is_had(self.schedule.workers)

        while True:
            with self.state.changed:
                if self.state.wait(lambda: is_had() or self.stream.has("left") or not self.stream.run, BEAT):
                    return is_had()
            if gives_up():
                return False


class Runs(calls.Dealing):
    """Call the methods that are not for feeders with the lock held."""

    def __init__(self, state: State, jobs: Jobs, schedule: Schedule, saved_micro_batch: str | None) -> None:
        self._saved_micro_batch = saved_micro_batch
        self._state, self._spark, self._schedule = state, jobs, schedule
        self._jobs: dict[int, Job] = {}  # By pass.
        self._kept: dict[int, dict[str, Any]] = {}  # For their sources.
        # Passes whose feeders wait for room while another job waits for their task slots.
        self._in_the_way: set[int] = set()
        self._dealing: dict[Caller, tuple[int, int]] = {}
        self._finishing: Counter[Job] = Counter()  # Feeders that only keep their task slots.

    def held(self, each: Pass) -> set[str]:
        """The places that were full on some node when its feeders came."""
        run = each.run
        return {place for n in self._state.workers if (place := n.status.holding.get(run.id if run else 0))}

    def any_flowing(self) -> bool:
        """Such a run will soon end, or be held."""
        workers, running = self._schedule.workers, self._schedule.running.values()
        return not all(self.held(each) or (each.awaited and not each.is_had(workers)) for each in running)

    def stuck_in_the_way(self) -> set[int]:
        """The passes that cannot give way, as a node has spilled all that it may."""
        running = self._schedule.running.values()
        return {each.id for each in running if each.id in self._in_the_way and "spilled" in self.held(each)}

    def settle(self, now: float) -> None:
        """Seals the passes whose jobs have succeeded, makes others give way, and cancels what is not wanted."""
        for each in list(self._schedule.running.values()):
            job = self._jobs[each.id]
            if job.done.is_set():
                if self._state.record_outcome(job):
                    del self._kept[each.id]
                    self._schedule.seal(each, now)
            elif each.id in self._in_the_way:
                self._schedule.give_way(each, now)
        for pass_id in set(self._jobs) - {each.id for each in self._schedule.running.values()}:
            self._in_the_way.discard(pass_id)
            # The feeders of a pass that only pauses wait in `finish`, so there is no point in a grace.
            self._jobs.pop(pass_id).cancel(0 if pass_id in self._schedule.live else GRACE_SECONDS)
        self._kept = {pass_id: kept for pass_id, kept in self._kept.items() if pass_id in self._schedule.live}

    def start(
        self, each: Pass, source: Source, route: Route, launch: Callable[[Callable[[Job], Any]], Job]
    ) -> None:
        assert each.run
        state, schedule, run = self._state, self._schedule, each.run.id

        def partitions_left(run: int, count: int) -> list[int]:
            with state.changed:
                return schedule.partitions_left(run, count)

        form = dataclasses.replace(each.form, deal=None)  # One planned job serves every way of dealing.
        stream = _MicroBatches(state, schedule, each, self._saved_micro_batch)
        kept = self._kept.setdefault(each.id, {})
        job = launch(
            lambda job: source.feed(
                FeedTask(route, form, each.id, run, job.cancelled, partitions_left, stream, kept)
            )
        )
        self._jobs[each.id] = job
        threading.Thread(target=self._watch, args=(each, job), name="tfos_feed run", daemon=True).start()

    def _watch(self, each: Pass, job: Job) -> None:
        starved: set[int] = set()
        while not job.done.wait(_LOOK_SECONDS):
            run, before = each.run, starved
            matters = self.held(each) or (run and run.giving_way)
            starved, tasks, is_a_guess = self._spark.slot_use(job.tag) if matters else SlotUse(set(), 0)
            with self._state.changed:
                running = [node.worker for node in self._state.workers if not node.returned]
                if is_a_guess and stalls.wait_for_one_another(running):
                    starved = set()  # To spill would only put off the error that says so.
                if self._jobs.get(each.id) is job:
                    if before & starved:
                        self._in_the_way.add(each.id)
                    else:
                        self._in_the_way.discard(each.id)
                    if matters:
                        self._schedule.pause_if_drained(each, tasks - self._finishing[job])

    # For feeders.

    def run_for(self, pass_id: int, partition: int) -> int | None:
        with self._state.changed:
            return None if self._state.ending else self._schedule.run_for(pass_id, partition)

    def begin(self, run: int, partition: int) -> Terms | None:
        with self._state.changed:
            self._dealing[caller()] = run, partition
            caller().on_close.callback(functools.partial(self._end, finished=False))
            if not self._schedule.begin(run, partition):
                return None
            numbered = self._schedule.running[run].numbered
            return numbered.terms(partition) if numbered else Terms()

    def see(self, run: int, partition: int, mark: PartitionDigest, changed: bool) -> bool:
        with self._state.changed:
            return self._schedule.see(run, partition, mark, changed)

    def tail(self, run: int, partition: int, rows: int, shares: list[int] | None) -> int | None:
        with self._state.changed:
            return self._schedule.tail(run, partition, rows, shares)

    def finish(self, run: int) -> None:
        state = self._state
        with state.changed:
            each = self._schedule.running.get(run)
            self._end(finished=True)
            if each and (job := self._jobs.get(each.id)):
                self._finishing[job] += 1
                try:
                    caller().wait(
                        state.changed,
                        lambda: (
                            job.done.is_set()
                            or state.ending
                            or (run in self._schedule.running and not each.keeps_slots)
                        ),
                    )
                finally:
                    self._finishing -= Counter([job])

    def _end(self, finished: bool) -> None:
        with self._state.changed:
            if dealt := self._dealing.pop(caller(), None):
                self._schedule.end(*dealt, finished)

    def inexact(self, run: int) -> None:
        with self._state.changed:
            if (each := self._schedule.running.get(run)) and each.exact:
                each.exact = False
                log.warning(
                    "A partition that Spark ran again came back with other rows, or in another order. Steps stay "
                    "aligned, but this pass is not exact. Persist, checkpoint or sort the input to prevent it."
                )

    def feeder_failed(self, run: int, failure: Failure) -> None:
        with self._state.changed:
            if run in self._schedule.running:
                self._state.fail(failure)
