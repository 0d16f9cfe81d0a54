"""Which pass each worker is in, and which pass has the Spark job.

A worker has a *seat* in a pass from when it opens it. The seat is idle while the worker has only
looked at the head, and could as well start on another pass. A *run* is one Spark job for a pass. Blocked
feeders hold every task slot, so one run goes at a time. A pass that has to give way is closed if all
of its seats are idle. Otherwise it is suspended, and its next run is to the nodes like a retry.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from tfos_feed._core.dealing import Ledger, check_enough
from tfos_feed._core.messages import Form, Order, Round, Tally
from tfos_feed._core.steps import HEAD


@dataclass
class Seat:
    state: Literal["reading", "idle", "left"] = "reading"
    starving: bool = False
    tally: Tally = field(default_factory=Tally)


@dataclass
class Pass:
    id: int
    round: Round
    form: Form
    opened: float
    spool: int | None  # The pass whose files on the nodes hold these rows, or will.
    seats: dict[int, Seat] = field(default_factory=dict)
    ledger: Ledger | None = None
    totals: tuple[int, ...] | None = None
    used: bool = False  # A worker has left it after more than a look.
    exact: bool = True
    ended: float | None = None

    def has(self, *states: str) -> bool:
        return any(seat.state in states for seat in self.seats.values())

    def is_epoch(self, workers: int) -> bool:
        """`next_batch` may hand out a worker's last row before the worker knows that it is the last."""
        totals = self.totals if self.form.as_rows and self.totals else [None] * workers
        return len(self.seats) == workers and all(
            seat.tally.finished or seat.tally.rows == totals[rank] for rank, seat in self.seats.items()
        )

    @property
    def trains(self) -> bool:
        return self.form.purpose == "train" and not any(seat.tally.look for seat in self.seats.values())

    @property
    def starving(self) -> bool:
        return any(seat.starving and seat.state == "reading" for seat in self.seats.values())


class Schedule:
    def __init__(self, workers: int, cursor: int = 0) -> None:
        self.workers = workers
        self.live: dict[int, Pass] = {}
        self.history: list[Pass] = []  # Ended training passes that were more than looked at.
        self.epochs: Counter[int] = Counter()  # How many of those were epochs, by round.
        self.sealed_rows: dict[int, int] = {}  # The training rows of each round that has had a pass sealed.
        self.orders: list[Order] = []  # For the nodes; the caller empties it.
        self.running: Pass | None = None
        self.run = 0
        self._passes = 0
        self._cursor = cursor
        self._spools: dict[tuple[int, Form], Pass] = {}
        self._latest = [0] * workers
        self._done_with = [0.0] * workers  # The last round that each worker wants no more of.

    @property
    def retired(self) -> float:
        """The last round that no worker wants any more of."""
        return min(self._done_with)

    def open(self, rank: int, round_: Round, form: Form, floor: int, now: float) -> Pass:
        """Seats a worker in the oldest pass of this form that it has not been in, or else in a new one."""
        joinable = (p for p in self.live.values() if (p.round, p.form) == (round_, form))
        chosen = next((p for p in joinable if rank not in p.seats), None)
        chosen = chosen or self._create(round_, form, floor, now)
        chosen.seats[rank] = Seat(starving=chosen.totals is None)
        self._latest[rank] = max(self._latest[rank], chosen.id)
        self._tidy(now)
        return chosen

    def validation(self, round_: Round, form: Form, now: float) -> Pass:
        """The pass that spools the validation rows. It has no seats, since workers read the files."""
        known = [*self._spools.values(), *self.live.values()]
        found = next((p for p in known if (p.round, p.form) == (round_, form)), None)
        return found or self._create(round_, form, 0, now)

    def note(self, rank: int, pass_id: int, tally: Tally, starving: bool) -> None:
        seat = self._seat(rank, pass_id)
        if seat:
            seat.tally, seat.starving = tally, starving

    def set_reading(self, rank: int, pass_id: int, reading: bool) -> bool:
        """Marks a seat as in use or idle. False if the pass was closed while it was idle."""
        seat = self._seat(rank, pass_id)
        if seat:
            seat.state = "reading" if reading else "idle"
        return seat is not None

    def leave(self, rank: int, pass_id: int, tally: Tally, now: float, for_good: bool = False) -> None:
        seat = self._seat(rank, pass_id)
        if seat:
            seat.state, seat.tally = "left", tally
            self.live[pass_id].used |= tally.finished or tally.steps > (0 if for_good else HEAD)
            self.orders.append(Order("leave", (pass_id,), rank))
            self._tidy(now)

    def quit(self, rank: int, through_round: float, now: float) -> None:
        """The worker wants nothing more from the rounds up to this one."""
        self._done_with[rank] = max(self._done_with[rank], through_round)
        for each in list(self.live.values()):
            if each.round.number <= through_round and each.form.purpose != "validation":
                self.leave(rank, each.id, each.seats.setdefault(rank, Seat()).tally, now, for_good=True)
        # A worker that has terminated may still read the validation rows of its last round.
        for key in [key for key in self._spools if key[0] <= self.retired < math.inf]:
            self.orders.append(Order("drop_spool", (self._spools.pop(key).id,)))

    def decide(self, held: bool, errand: bool, now: float) -> Pass | None:
        """Returns the pass to start a run for, if any. `running` is None once a run should be stopped.

        `held` says that the feeders are waiting for room: a job that is not will end, or be held, soon.
        `errand` says that a job outside any pass, such as a count, needs the task slots.
        """
        waiting = [p for p in self.live.values() if p.totals is None and not self._is_ahead(p)]
        urgent = [p for p in waiting if p.form.purpose == "validation"]
        starving = [p for p in waiting if p.starving]
        if self.running:
            rival = bool(starving) and not self.running.starving
            if not (held and (errand or urgent or rival)) or self.running.round.stream:
                return None
            self._give_way(self.running, now)
            return self.decide(False, errand, now)
        if errand:
            return None
        chosen = next(iter(urgent + starving + [p for p in waiting if p.has("reading")]), None)
        if chosen:
            self.running = chosen
            chosen.ledger = chosen.ledger or Ledger(self.workers, self._cursor_for(chosen))
            self.next_run(fresh=False)
        return chosen

    def next_run(self, fresh: bool) -> int:
        """Gives the running pass a new run id: to resume it, or, if `fresh`, for a new micro-batch."""
        assert self.running and self.running.ledger
        if fresh:
            self.running.ledger.forget_partitions()
        self.run += 1
        self.orders.append(Order("start_run", (self.run, self.running.id, fresh)))
        return self.run

    def seal(self, now: float) -> Pass:
        """The run has succeeded."""
        sealed = self.running
        assert sealed and sealed.ledger
        self._stop_run()
        validation = sealed.form.purpose == "validation"
        check_enough(sum(sealed.ledger.totals), self.workers, "validation" if validation else "training")
        sealed.totals, sealed.ledger = tuple(sealed.ledger.totals), None
        self.orders.append(Order("seal", (sealed.id, sealed.totals)))
        if sealed.spool is not None:
            self._spools.setdefault((sealed.round.number, sealed.form), sealed)
        if validation:
            self._close(sealed, now)
        else:
            self.sealed_rows.setdefault(sealed.round.number, sum(sealed.totals))
        return sealed

    def _create(self, round_: Round, form: Form, floor: int, now: float) -> Pass:
        self._passes += 1
        spooled = form.purpose == "validation" or (round_.cache and form.purpose == "train")
        created = Pass(self._passes, round_, form, now, self._passes if spooled else None)
        cached = self._spools.get((round_.number, form))
        if cached:
            created.spool, created.totals, created.exact = cached.id, cached.totals, cached.exact
        self.live[created.id] = created
        self.orders.append(Order("open", (created.id, floor, created.spool == created.id)))
        for rank, done_with in enumerate(self._done_with):
            if round_.number <= done_with and form.purpose != "validation":
                created.seats[rank] = Seat("left")
                self.orders.append(Order("leave", (created.id,), rank))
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
            awaited = any(r not in each.seats and self._latest[r] < each.id for r in range(self.workers))
            if not (each.used and awaited):
                self._close(each, now)

    def _give_way(self, running: Pass, now: float) -> None:
        if running.used or running.has("reading"):
            self._stop_run()
        else:
            self._close(running, now)

    def _stop_run(self) -> None:
        self.running = None
        self.orders.append(Order("stop_run"))

    def _close(self, closed: Pass, now: float) -> None:
        if closed is self.running:
            self._stop_run()
        del self.live[closed.id]
        closed.ended, closed.ledger = now, None
        self.orders.append(Order("close", (closed.id,)))
        if closed.spool == closed.id and self._spools.get((closed.round.number, closed.form)) is not closed:
            self.orders.append(Order("drop_spool", (closed.id,)))
        if closed.used and closed.trains:
            self.history.append(closed)
            self.epochs[closed.round.number] += closed.is_epoch(self.workers)
            self._cursor += sum(closed.totals or ())
