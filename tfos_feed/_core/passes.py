"""Which pass each worker is in, and which passes have a Spark job.

A worker has a *seat* in a pass from when it opens it. One that has only looked at the head keeps its seat, idle
or parked, so that it can come back to the same pass as the others. A *run* is one Spark job, for the partitions
that a pass lacks.

Feeders that wait for room hold task slots. When another job needs one, whoever's it is, the run *gives way*: its
feeders finish their partitions into the nodes' disks, and no new one starts. The next run starts when a worker
is out of rows. A pass that has only been looked at is closed instead.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from tfos_feed._core.checkpoint import Rest
from tfos_feed._core.commands import PassCommands
from tfos_feed._core.dealing import Ledger, check_enough
from tfos_feed._core.epochs import Extent, extent
from tfos_feed._core.inputs import Input, Numbered
from tfos_feed._core.log import log
from tfos_feed._core.messages import ColumnSpec, MicroBatch, PartitionDigest, Round, SeatState, Tally, Totals
from tfos_feed.errors import DataError


@dataclass
class Seat:
    state: SeatState = "reading"
    wants_rows: bool = False
    tally: Tally = field(default_factory=Tally)


@dataclass
class Run:
    id: int
    giving_way: bool = False
    feeders: Counter[int] = field(default_factory=Counter)  # Those that are dealing, by partition.


@dataclass
class Pass:
    id: int
    round: Round
    form: ColumnSpec
    opened: float
    kept_as: int | None  # The pass whose files on the nodes hold these rows, or will.
    seats: dict[int, Seat] = field(default_factory=dict)
    run: Run | None = None
    ledger: Ledger | None = None
    unfinished: set[int] | None = None  # Partitions, once Spark has said how many there are.
    finished: set[int] = field(default_factory=set)
    is_counted: bool = True  # Otherwise a partition is heard of only when its feeder comes.
    totals: Totals | None = None
    exact: bool = True
    ended: float | None = None
    numbered: Numbered | None = None
    awaited: MicroBatch | None = (
        None  # Of a stream: all its rows are with the nodes, and Spark waits to commit it.
    )
    have_had: set[int] = field(default_factory=set)  # The ranks that are through with that one.

    def is_had(self, workers: int) -> bool:
        """Whether the awaited micro-batch may be committed. `next_batch` may not come back to say so."""
        totals = self.awaited.totals if self.awaited and self.form.as_rows else None
        counted = {rank for rank, seat in self.seats.items() if totals and seat.tally.rows >= totals[rank]}
        return len(self.have_had | counted) == workers

    def has(self, *states: SeatState) -> bool:
        return any(seat.state in states for seat in self.seats.values())

    def is_epoch(self, workers: int) -> bool:
        totals = self.totals if self.form.as_rows and self.totals else [None] * workers
        return len(self.seats) == workers and all(
            extent(seat.tally, totals[rank]) is Extent.WHOLE for rank, seat in self.seats.items()
        )

    @property
    def used(self) -> bool:
        """A worker has left it after more than a look."""
        return any(s.state == "left" and extent(s.tally) is not Extent.LOOK for s in self.seats.values())

    @property
    def trains(self) -> bool:
        return self.form.purpose == "train" and all(
            extent(s.tally) is not Extent.PEEK for s in self.seats.values()
        )

    @property
    def resumes(self) -> bool:
        return bool(self.form.deal and self.form.deal.resumes)

    @property
    def serves_again(self) -> bool:
        """Whether later passes of its form read its files."""
        cached = self.round.cache and self.form.purpose == "train" and not self.resumes
        return cached or self.form.purpose == "validation"

    @property
    def is_wanted(self) -> bool:
        waits = any(seat.wants_rows and seat.state == "reading" for seat in self.seats.values())
        return self.totals is None and (waits or self.form.purpose == "validation")

    @property
    def keeps_slots(self) -> bool:
        """Whether Spark would start a partition that has to wait, in a slot that a feeder gave back."""
        if not (self.run and self.run.giving_way) or self.round.stream:
            return False
        return not self.is_counted or bool((self.unfinished or set()) - set(+self.run.feeders))


def _check_fed(each: Pass) -> None:
    if each.unfinished:
        raise DataError(
            f"Spark calls the job done, but partition {min(each.unfinished)} was not fed to its end."
        )


class Schedule:
    def __init__(
        self,
        workers: int,
        tell: Callable[[int | None], PassCommands],
        cursor: int = 0,
        rest: Rest | None = None,
    ) -> None:
        """`tell` gives the commands of one rank's node, or with None those of all."""
        self.workers, self._tell, self._nodes = workers, tell, tell(None)
        self.live: dict[int, Pass] = {}
        self.running: dict[int, Pass] = {}  # By run.
        self.history: list[Pass] = []  # Ended training passes that were more than looked at.
        self.epochs: Counter[int] = Counter()  # How many of those were epochs, by round.
        self.sealed_rows: dict[int, int] = {}  # The training rows of each round that has had a pass sealed.
        self._passes = self._runs = 0
        self._cursor, self._rest = cursor, rest
        self._inputs: dict[tuple[int, ColumnSpec], Input] = {}
        self._warned: set[str] = set()
        self._kept: dict[tuple[int, ColumnSpec], Pass] = {}
        self._last_opened, self._last_used = [0] * workers, [0] * workers  # Passes.
        self._done_with = [0.0] * workers  # The last round that each worker wants no more of.

    @property
    def retired(self) -> float:
        """The last round that no worker wants any more of."""
        return min(self._done_with)

    # Seats.

    def open(self, rank: int, round_: Round, form: ColumnSpec, floor: int, now: float) -> Pass:
        """Seats a worker in the oldest pass of this form that it has not been in, or else in a new one."""
        joinable = (p for p in self.live.values() if (p.round, p.form) == (round_, form))
        chosen = next((p for p in joinable if rank not in p.seats), None)
        chosen = chosen or self._create(round_, form, floor, now)
        chosen.seats[rank] = Seat(wants_rows=chosen.run is None and chosen.unfinished is None)
        self._last_opened[rank] = max(self._last_opened[rank], chosen.id)
        self._tidy(now)
        return chosen

    def validation(self, round_: Round, form: ColumnSpec, now: float) -> Pass:
        """The pass that keeps the validation rows. It has no seats, since workers read the files."""
        known = [*self._kept.values(), *self.live.values()]
        found = next((p for p in known if (p.round, p.form) == (round_, form)), None)
        return found or self._create(round_, form, 0, now)

    def note(self, rank: int, pass_id: int, tally: Tally, wants_rows: bool, now: float) -> None:
        if seat := self._seat(rank, pass_id):
            seat.tally, seat.wants_rows = tally, wants_rows
            if extent(tally) is not Extent.LOOK:
                self._last_used[rank] = max(self._last_used[rank], pass_id)
            self._tidy(now)

    def move(self, rank: int, pass_id: int, state: SeatState, tally: Tally, now: float) -> bool:
        """False if the pass was closed while the worker was not reading it."""
        if seat := self._seat(rank, pass_id):
            self.note(rank, pass_id, tally, False, now)
            seat.state = state
            if state == "left":
                self._tell(rank).leave(pass_id)
            self._tidy(now)
        return pass_id in self.live and seat is not None

    def quit(self, rank: int, through_round: float, now: float) -> None:
        """The worker wants nothing more from the rounds up to this one."""
        self._done_with[rank] = max(self._done_with[rank], through_round)
        for each in list(self.live.values()):
            if each.round.number <= through_round and each.form.purpose != "validation":
                self.move(rank, each.id, "left", each.seats.setdefault(rank, Seat()).tally, now)
        # A worker that has terminated may still read the validation rows of its last round.
        for key in [key for key in self._kept if key[0] <= self.retired < math.inf]:
            self._nodes.drop_kept(self._kept.pop(key).id)
        self._inputs = {key: known for key, known in self._inputs.items() if key[0] > self.retired}

    # Runs.

    def start_runs(self) -> list[Pass]:
        """Those that get a new run."""
        chosen = [p for p in self.live.values() if p.run is None and p.is_wanted and not self._is_ahead(p)]
        for each in chosen:
            if each.numbered and each.ledger is None:
                each.numbered.start_run()
            each.ledger = each.ledger or Ledger(self.workers, self._cursor_for(each))
            self._start_run(each, fresh=False)
        return chosen

    def next_micro_batch(self, stream: Pass) -> int:
        assert stream.ledger
        self.stop_run(stream)
        stream.ledger.forget_partitions()
        stream.unfinished = stream.awaited = None
        stream.finished = set()
        return self._start_run(stream, fresh=True)

    def end_micro_batch(self, stream: Pass, name: str) -> None:
        """Its job has succeeded."""
        assert stream.ledger
        _check_fed(stream)
        stream.awaited, stream.have_had = MicroBatch(name, tuple(stream.ledger.totals)), set()
        self._nodes.end_micro_batch(stream.id, stream.awaited)

    def has_had(self, ranks: Iterable[int], micro_batch: str) -> None:
        for each in self.live.values():
            if each.awaited and each.awaited.name == micro_batch:
                each.have_had.update(ranks)

    def partitions_left(self, run: int, count: int) -> list[int]:
        """Of an input with so many, those that the run is for."""
        if (each := self.running.get(run)) is None:
            return []
        self._has_partitions(each, count)
        each.unfinished = set(range(count)) if each.unfinished is None else each.unfinished
        return sorted(each.unfinished)

    def run_for(self, pass_id: int, partition: int) -> int | None:
        """In place of `partitions_left`, where Spark does not say how many there are."""
        each = self.live.get(pass_id)
        if each is None or each.totals is not None or partition in each.finished:
            return None
        each.is_counted, each.unfinished = False, each.unfinished or set()
        each.unfinished.add(partition)
        return each.run.id if each.run else 0

    def _has_partitions(self, each: Pass, count: int) -> None:
        if each.numbered:
            known = each.numbered.input
            has_lost_some = known.partitions is None and max(known.marks, default=-1) >= count
            if has_lost_some or known.partitions not in (None, count):
                self._has_changed(each)
            known.partitions = count

    def begin(self, run: int, partition: int) -> bool:
        if (each := self.running.get(run)) and each.run:
            each.run.feeders[partition] += 1
        return each is not None

    def see(self, run: int, partition: int, mark: PartitionDigest, changed: bool) -> bool:
        if (each := self.running.get(run)) and each.numbered:
            each.numbered.input.see(partition, mark, changed)
            each.numbered.fed[partition] = mark.rows
            if changed:
                self._has_changed(each)
        return each is not None

    def _has_changed(self, each: Pass) -> None:
        if each.numbered and (warning := each.numbered.warning):
            self._not_exact(each, warning)

    def _not_exact(self, each: Pass, warning: str) -> None:
        each.exact = False
        if warning not in self._warned:
            self._warned.add(warning)
            log.warning("%s", warning)

    def tail(self, run: int, partition: int, rows: int, shares: Sequence[int] | None = None) -> int | None:
        if not ((each := self.running.get(run)) and each.ledger):
            return None
        return (
            each.ledger.tail(partition, rows) if shares is None else each.ledger.book(partition, rows, shares)
        )

    def end(self, run: int, partition: int, finished: bool) -> None:
        """A feeder has delivered all of its partition, or is lost."""
        if (each := self.running.get(run)) and each.run and each.unfinished is not None:
            each.run.feeders[partition] -= 1
            if finished:
                each.unfinished.discard(partition)
                each.finished.add(partition)
            else:
                log.debug("Pass %d has lost a feeder of partition %d.", each.id, partition)
                self._nodes.feeder_lost(each.id, partition)

    def give_way(self, each: Pass, now: float) -> None:
        """Its feeders wait for room, and another job waits for a task slot."""
        assert each.run
        if not (each.used or each.has("reading") or each.round.stream):
            log.debug("Pass %d has only been looked at, and gives way by closing.", each.id)
            self._close(each, now)
        elif not each.run.giving_way:
            log.debug("Pass %d gives way: partitions %s finish to disk.", each.id, sorted(+each.run.feeders))
            each.run.giving_way = True
            self._nodes.give_way(each.id)

    def pause_if_drained(self, each: Pass, busy_tasks: int) -> None:
        """A task is busy from when Spark starts it, which may be long before its feeder begins, until it finishes."""
        if each.run and each.keeps_slots and not (busy_tasks > 0 or +each.run.feeders):
            log.debug("Pass %d pauses, after %d partitions.", each.id, len(each.finished))
            self.stop_run(each)

    def seal(self, sealed: Pass, now: float) -> None:
        """Its run has succeeded."""
        assert sealed.ledger
        self.stop_run(sealed)
        _check_fed(sealed)
        if not sealed.is_counted:
            self._has_partitions(sealed, len(sealed.finished))
        if (numbered := sealed.numbered) and not numbered.has_dealt(sealed.ledger.lengths):
            log.debug("Pass %d has counted %d rows, and starts over.", sealed.id, sum(sealed.ledger.lengths))
            sealed.ledger, sealed.unfinished, sealed.finished = None, None, set()
            return self._nodes.start_over(sealed.id)
        if numbered and numbered.deal.shuffle and not numbered.by_place:
            self._has_changed(sealed)
        validation = sealed.form.purpose == "validation"
        what = (sealed.form.extra or "validation") if validation else "training"
        if not (sealed.resumes or sealed.round.stream):
            check_enough(sum(sealed.ledger.totals), self.workers, what)
        sealed.totals, sealed.ledger = tuple(sealed.ledger.totals), None
        log.debug("Pass %d is sealed, with %s rows.", sealed.id, sealed.totals)
        self._nodes.seal(sealed.id, sealed.totals)
        if sealed.serves_again:
            self._kept.setdefault((sealed.round.number, sealed.form), sealed)
        if validation:
            self._close(sealed, now)
        elif not sealed.resumes:
            self.sealed_rows.setdefault(sealed.round.number, sum(sealed.totals))

    def stop_run(self, each: Pass) -> None:
        if each.run:
            del self.running[each.run.id]
            self._nodes.stop_run(each.run.id)
            each.run = None

    def _start_run(self, each: Pass, fresh: bool) -> int:
        self._runs += 1
        each.run, self.running[self._runs] = Run(self._runs), each
        log.debug("Run %d starts, for pass %d.", self._runs, each.id)
        self._nodes.start_run(self._runs, each.id, fresh)
        return self._runs

    # Passes.

    def _create(self, round_: Round, form: ColumnSpec, floor: int, now: float) -> Pass:
        self._passes += 1
        created = Pass(self._passes, round_, form, now, None)
        if created.serves_again or (form.deal and form.deal.whole):
            created.kept_as = created.id
        if form.deal:
            rest = self._rest if form.deal.resumes else None
            first = Input(rest.partitions, dict(rest.marks)) if rest else Input()
            known = self._inputs.setdefault((round_.number, replace(form, deal=None)), first)
            created.numbered, created.exact = (
                Numbered(form.deal, known, rest, self.workers),
                not rest or rest.exact,
            )
        if cached := self._kept.get((round_.number, form)):
            created.kept_as, created.totals, created.exact = cached.id, cached.totals, cached.exact
            created.numbered = cached.numbered
        self.live[created.id] = created
        log.debug(
            "Pass %d opens, in round %d, for %s of %s.",
            created.id,
            round_.number,
            form.purpose,
            form.columns or "all columns",
        )
        self._nodes.open(created.id, floor, created.kept_as == created.id)
        for rank, done_with in enumerate(self._done_with):
            if round_.number <= done_with and form.purpose != "validation":
                created.seats[rank] = Seat("left")
                self._tell(rank).leave(created.id)
        return created

    def _seat(self, rank: int, pass_id: int) -> Seat | None:
        seat = self.live[pass_id].seats.get(rank) if pass_id in self.live else None
        return seat if seat and seat.state != "left" else None

    def _is_ahead(self, later: Pass) -> bool:
        return any(
            p.id < later.id and p.totals is None and (p.round, p.form) == (later.round, later.form)
            for p in self.live.values()
        )

    def _cursor_for(self, chosen: Pass) -> int:
        """Tails carry on from the passes that were trained on; looks and other purposes leave no trace."""
        if chosen.form.purpose != "train":
            return 0
        earlier = [p for p in self.live.values() if p.trains and p.used]
        return self._cursor + sum(sum(p.totals or ()) for p in earlier)

    def _tidy(self, now: float) -> None:
        for each in list(self.live.values()):
            if each.form.purpose == "validation" or each.has("reading", "idle"):
                continue
            # A worker that is behind may look at a later pass first. Waiting for it is free once Spark is done.
            latest = self._last_used if each.totals else self._last_opened
            awaited = any(r not in each.seats and latest[r] < each.id for r in range(self.workers))
            may_be_an_epoch = any(extent(seat.tally) is Extent.WHOLE for seat in each.seats.values())
            if not (each.used and (awaited or (may_be_an_epoch and each.has("parked")))):
                self._close(each, now)

    def _close(self, closed: Pass, now: float) -> None:
        self.stop_run(closed)
        del self.live[closed.id]
        if closed.numbered:
            closed.numbered.fed = {}
        closed.ended, closed.ledger, closed.unfinished, closed.finished = now, None, None, set()
        self._nodes.close(closed.id)
        if closed.kept_as == closed.id and self._kept.get((closed.round.number, closed.form)) is not closed:
            self._nodes.drop_kept(closed.id)
        is_epoch = closed.used and closed.trains and closed.is_epoch(self.workers)
        log.debug("Pass %d closes, %s.", closed.id, "as an epoch" if is_epoch else "and is no epoch")
        if closed.used and closed.trains:
            self.history.append(closed)
            self.epochs[closed.round.number] += is_epoch
            self._cursor += sum(closed.totals or ())
