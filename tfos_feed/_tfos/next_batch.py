"""`next_batch`: rows as they were sent, from passes, from inference, or from user code's own puts."""

import queue
import threading
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from tfos_feed._core.messages import ColumnSpec, MicroBatch, Round, Totals
from tfos_feed._core.steps import LOOK
from tfos_feed._wire import calls
from tfos_feed._wire.queues import Manager
from tfos_feed._worker.passes.inference import ChunkToScore
from tfos_feed._worker.passes.position import Position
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
    def __init__(self, position: Position) -> None:
        super().__init__(position.link.node)
        self._position, self._link = position, position.link
        self.scoring = ChunkToScore(position.link)
        self._reading = threading.Lock()
        self._stripes: Iterator[Any] | None = None
        self._stripe: list[Any] = []
        self._at = self._calls = 0
        self._origin = ""  # Of the last rows: "pass", "chunk" or "items".
        self._end: MicroBatch | None = None  # It follows the stripe.
        self._flushed: Totals = ()  # A stream's totals when a batch was last cut short for a micro-batch's end.

    def next_batch(self, count: int, qname: str, train_mode: bool) -> list[Any]:
        rows: list[Any] = []
        self._link.check_process()
        with self._reading:
            self._calls += 1
            if not self._link.stop.allows((0, self._calls)):
                self.terminate(qname)
            while len(rows) < count and not (self.done or self._link.terminated):
                if self.scoring.rows_left:
                    if not rows:
                        self._origin, rows = "chunk", self.scoring.take(count)
                    break
                if self._has_stripe(qname):
                    self._take(count, rows)
                elif self._end:
                    if self._flush() and rows:
                        return rows
                elif not self._advance(count, qname, train_mode):
                    if rows and not train_mode:
                        break
                    if self.wait(qname) == "items":
                        self._origin = "items"
                        self._take_item(qname, rows)
            if count > 1 and len(rows) == count and self._origin == "pass":
                self._even_out(rows, qname, train_mode)
        return rows

    def _since_flush(self) -> list[int]:
        assert self._end
        return [now - then for now, then in zip_longest(self._end.totals, self._flushed, fillvalue=0)]

    def _flush(self) -> bool:
        """Whether a batch ends with the micro-batch. Not if a worker has no row for it, as its steps would be fewer."""
        assert self._end
        end, flushes, self._end = self._end, min(self._since_flush()) > 0, None
        self._flushed = end.totals if flushes else self._flushed
        return flushes

    def _even_out(self, rows: list[Any], qname: str, train_mode: bool) -> None:
        """Where this full batch ends a micro-batch and another worker has a row more, its last row is kept back."""
        position = self._position
        if not (position.round and position.round.stream) or self._link.briefing.workers == 1:
            return
        if position.reader is self and not (self._has_stripe(qname) or self._end):
            self._advance(len(rows), qname, train_mode)
        if self._end and not self._has_stripe(qname):
            since = self._since_flush()
            if 0 < since[position.rank] < max(since):
                self._stripe, self._at = [rows.pop()], 0
                position.tally.rows -= 1

    def at_hand(self, qname: str) -> int:
        """How many of Spark's rows `next_batch` can give without a call."""
        return self.scoring.rows_left or (len(self._stripe) - self._at if self._has_stripe(qname) else 0)

    def more_may_come(self, qname: str) -> bool:
        """Whether Spark has rows for this queue that have not been read, or the driver has yet to say."""
        position, driver = self._position, self._link.driver
        if self.done or self._link.terminated:
            return False
        if self.at_hand(qname):
            return True
        if position.round is None:
            is_expected = qname == "input" or driver.is_fed(qname)
            return is_expected and driver.next_work(1, None, wait=False) != "end"
        wanted = position.round.epochs_wanted(as_rows=not position.batched_by)
        return self._reads(qname) and position.finished_passes + position.resumed < wanted

    def look_ahead(self, qname: str) -> None:
        """Unless another thread is reading: moves on to the open pass's next stripe, or to its end."""
        if self._reading.acquire(blocking=False):
            try:
                if self._position.reader is self and not (self._has_stripe(qname) or self._end):
                    self._advance(1, qname, train_mode=True)
            finally:
                self._reading.release()

    def fetch(self, qname: str) -> None:
        """Waits until rows are at hand, user code has put an item, or the feed is over."""
        with self._reading:
            while not (self.at_hand(qname) or self.done or self._link.terminated):
                if not self._advance(1, qname, False) and self.wait(qname) == "items":
                    return

    def wait_for_chunk(self, qname: str) -> bool:
        """Whether rows to score are at hand, rather than the end, an item or a pass."""
        with self._reading:
            while not (self.scoring.rows_left or self.done or self._link.terminated):
                unread = self._reads(qname) and not self._position.batched_by
                if unread or self.wait(qname) == "items":
                    return False
            if self.scoring.rows_left:
                self._origin = "chunk"
            return bool(self.scoring.rows_left) and not (self.done or self._link.terminated)

    def wait(self, qname: str) -> calls.Work:
        """For more to read."""
        self.scoring.finish(wait=True)
        work = self._position.wait(qname)
        if isinstance(work, Round):
            self._position.check_queue(qname)
        elif isinstance(work, calls.RowsToScore):
            if work.qname != qname:
                raise DataError(
                    f"This feed reads the queue {qname!r}, and the driver is feeding {work.qname!r}."
                )
            self.scoring.begin(work.ticket, work.rows)
        self.done |= work == "end"
        return work

    @property
    def is_scoring(self) -> bool:
        return self._origin == "chunk"

    def batch_results(self, results: list[Any], qname: str) -> None:
        if self.is_scoring:
            self.scoring.add(results)
        elif self._origin != "pass":
            super().batch_results(results, qname)

    def should_stop(self) -> bool:
        self.scoring.send_if_complete()
        return self.done or self._link.terminated or self._link.stop.reached

    def terminate(self, qname: str) -> None:
        self.done = True
        self._manager.set("state", "terminating")
        self.scoring.send_if_complete()
        self._position.terminate()

    def _reads(self, qname: str) -> bool:
        return self._position.round is not None and self._position.round.qname == qname

    def _has_stripe(self, qname: str) -> bool:
        return self._position.reader is self and self._at < len(self._stripe) and self._reads(qname)

    def _take(self, count: int, rows: list[Any]) -> None:
        more = self._stripe[self._at : self._at + count - len(rows)]
        tally, share = self._position.tally, self._position.share
        starts_batch, starts_pass = not rows, tally.rows == 0
        if starts_batch or starts_pass:
            tally.steps += 1
        tally.rows += len(more)
        if share:
            tally.waited = share.waited
            tally.settled = tally.finished = bool(
                share.totals and tally.rows == share.totals[self._position.rank]
            )
        rows += more
        self._at, self._origin = self._at + len(more), "pass"
        self._link.progress += 1

    def _advance(self, count: int, qname: str, train_mode: bool) -> bool:
        """Moves on by a stripe or a pass. False if the round has no more for this queue."""
        position = self._position
        if not (position.round and self._reads(qname)) or (position.batched_by and not train_mode):
            return False
        if position.reader is not self or self._stripes is None:
            if position.finished_passes + position.resumed >= position.round.epochs_wanted(as_rows=True):
                return False
            if position.keeps_offsets and position.on_micro_batch_read:
                raise DataError(
                    "A checkpoint cannot tell which rows from next_batch have been trained on, so a restart would "
                    "miss some of the stream's. Read it with feed.batches or feed.dataset."
                )
            self._flushed = ()
            floor = LOOK * count if position.finished_passes == 0 else 0
            self._stripes = position.open(ColumnSpec(as_rows=True), count, floor, self).stripes()
        self._stripe, self._at = [], 0
        try:
            stripe = next(self._stripes)
            self._stripe, self._end = ([], stripe) if isinstance(stripe, MicroBatch) else (stripe, None)
        except StopIteration:
            position.tally.finished = True
            position.leave(for_good=True)
        except Interrupted:
            self._stripes = None
        return True
