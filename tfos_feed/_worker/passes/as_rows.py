"""`next_batch`: rows as they were sent, from passes, from inference, or from user code's own puts."""

import queue
import threading
from collections.abc import Iterator
from typing import Any

from tfos_feed._core.messages import Form
from tfos_feed._core.steps import LOOK
from tfos_feed._wire.queues import Manager
from tfos_feed._worker.passes.inference import Scoring
from tfos_feed._worker.passes.position import Intake
from tfos_feed._worker.passes.share import Interrupted
from tfos_feed.errors import DataError


class QueueRows:
    """Reads a Manager's queue, where each item is a row and None is the end."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager
        self.done = False

    def next_batch(self, count: int, qname: str, train_mode: bool) -> list[Any]:
        rows: list[Any] = []
        while len(rows) < count and not self.done:
            self._take_item(qname, rows)
        return rows

    def batch_results(self, results: list[Any], qname: str) -> None:
        output = self._queue(qname)
        for result in results:
            output.put(result)

    def should_stop(self) -> bool:
        return self.done

    def terminate(self, qname: str) -> None:
        self.done = True
        self._manager.set("state", "terminating")
        while not self._queue(qname).empty():
            self._take_item(qname, [])

    def _take_item(self, qname: str, rows: list[Any]) -> None:
        source = self._queue(qname)
        try:
            item = source.get(timeout=0.25)  # Not for long, so that `terminate` is noticed.
        except queue.Empty:
            return
        source.task_done()
        if item is None:
            self.done = True
        else:
            rows.append(item)

    def _queue(self, name: str) -> Any:
        found = self._manager.get_queue(name)
        if found is None:
            raise ValueError(f"The Manager has no queue {name!r}.")
        return found


class ClusterRows(QueueRows):
    def __init__(self, manager: Manager, intake: Intake) -> None:
        super().__init__(manager)
        self._intake, self._link = intake, intake.link
        self.scoring = Scoring(intake.link)
        self._reading = threading.Lock()
        self._stripes: Iterator[list[Any]] | None = None
        self._stripe: list[Any] = []
        self._at = self._calls = 0
        self._origin = ""  # Of the last rows: "pass", "chunk" or "items".

    def next_batch(self, count: int, qname: str, train_mode: bool) -> list[Any]:
        rows: list[Any] = []
        with self._reading:
            self._calls += 1
            if not self._link.gate.allows((0, self._calls)):
                self.terminate(qname)
            while len(rows) < count and not (self.done or self._link.terminated):
                if self.scoring.has_rows:
                    if not rows:
                        self._origin, rows = "chunk", self.scoring.take(count)
                    break
                if self._intake.reader is self and self._at < len(self._stripe) and self._reads(qname):
                    self._take(count, rows)
                elif (self._intake.batched_by and not train_mode) or not self._advance(count, qname):
                    if rows and not train_mode:
                        break
                    self.wait(qname, rows)
        return rows

    def wait(self, qname: str, rows: list[Any]) -> None:
        """Waits for more to read; an item that user code has put goes straight into `rows`."""
        self.scoring.finish(wait=True)
        kind, work = self._intake.wait(qname)
        if kind == "end":
            self.done = True
        elif kind == "items":
            self._origin = "items"
            self._take_item(qname, rows)
        elif kind == "round":
            self._intake.check_queue(qname)
        elif work[1] == qname:
            self.scoring.begin(work[0], work[2])
        else:
            raise DataError(f"This feed reads the queue {qname!r}, and the driver is feeding {work[1]!r}.")

    def batch_results(self, results: list[Any], qname: str) -> None:
        if self._origin == "chunk":
            self.scoring.add(results)
        elif self._origin != "pass":
            super().batch_results(results, qname)

    def should_stop(self) -> bool:
        self.scoring.send_if_complete()
        return self.done or self._link.terminated or self._link.gate.reached

    def terminate(self, qname: str) -> None:
        self.done = True
        self._manager.set("state", "terminating")
        self.scoring.send_if_complete()
        self._intake.terminate()

    def _reads(self, qname: str) -> bool:
        return self._intake.round is not None and self._intake.round.qname == qname

    def _take(self, count: int, rows: list[Any]) -> None:
        more = self._stripe[self._at : self._at + count - len(rows)]
        tally, share = self._intake.tally, self._intake.share
        tally.steps += not rows or not tally.rows
        tally.rows += len(more)
        if share:
            tally.waited = share.waited
            tally.finished = share.totals is not None and tally.rows == share.totals[self._link.rank or 0]
        rows += more
        self._at, self._origin = self._at + len(more), "pass"
        self._link.progress += 1

    def _advance(self, count: int, qname: str) -> bool:
        """Moves on by a stripe or a pass. False if the round has no more for this queue."""
        intake = self._intake
        if not (intake.round and self._reads(qname)):
            return False
        if intake.reader is not self or self._stripes is None:
            if intake.finished_passes + intake.resumed >= intake.round.epochs_wanted(as_rows=True):
                return False
            floor = LOOK * count if intake.finished_passes == 0 else 0
            self._stripes = intake.open(Form(as_rows=True), count, floor, self).stripes()
        self._stripe, self._at = [], 0
        try:
            self._stripe = next(self._stripes)
        except StopIteration:
            intake.tally.finished = True
            intake.leave()
        except Interrupted:
            self._stripes = None
        return True
