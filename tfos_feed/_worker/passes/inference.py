"""The chunk that a worker is scoring: hands out its rows, and sends back exactly as many results."""

import threading
from typing import Any

from tfos_feed._columns import from_rows
from tfos_feed._core.messages import ColumnSpec
from tfos_feed._wire import calls
from tfos_feed._wire.frames import Payload
from tfos_feed._worker.link import Link
from tfos_feed.errors import DataError


class ChunkToScore:
    """Results are held until the worker asks for more rows, so that a surplus fails the task it belongs to."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._changed = threading.Condition()
        self._ticket: int | None = None
        self._rows: Any = []  # A list, or a DataFrame's table, whose slices are lists.
        self._results: list[Any] = []
        self._handed = 0
        self._scorer = threading.main_thread()

    @property
    def rows_left(self) -> int:
        return len(self._rows) - self._handed

    def begin(self, ticket: int, rows: Payload) -> None:
        with self._changed:
            self._ticket, self._rows, self._results, self._handed = ticket, rows.open(), [], 0

    def take(self, count: int) -> list[Any]:
        with self._changed:
            rows = self._rows[self._handed : self._handed + count]
            self._handed += len(rows)
        self._link.tick()
        return list(rows)

    def stripe(self, form: ColumnSpec) -> Any:
        """The rows that are left, as columns. They count as handed out once they are skipped."""
        if isinstance(self._rows, list):
            return from_rows.convert(self._rows[self._handed :], form)
        return self._rows.columns(form, self._handed)

    @property
    def place(self) -> tuple[int | None, int]:
        return self._ticket, self._handed

    def skip(self, count: int) -> None:
        with self._changed:
            self._handed += count
        self._link.tick()

    def add(self, results: list[Any]) -> None:
        with self._changed:
            self._scorer = threading.current_thread()
            self._results += results
            self._link.tick()
            self._changed.notify_all()
            if len(self._results) > self._handed:
                raise self._mismatch()

    def send_if_complete(self) -> None:
        with self._changed:
            if self._ticket is not None and len(self._results) == len(self._rows):
                self._link.node.proxy(calls.ScoringQueue).results(self._ticket, Payload.of(self._results))
                self._ticket = None

    def finish(self, wait: bool) -> None:
        """With `wait`, another thread that is giving the results gets time to catch up."""
        with self._changed:
            if wait and threading.current_thread() is not self._scorer:
                self._changed.wait_for(lambda: len(self._results) >= len(self._rows))
            self.send_if_complete()
            if self._ticket is not None:
                raise self._mismatch()

    def _mismatch(self) -> DataError:
        gave_up = self.rows_left and len(self._results) <= self._handed
        unread = f", and left {self.rows_left:,} more rows unread" if gave_up else ""
        error = DataError(
            f"The worker gave {len(self._results):,} results for {self._handed:,} rows{unread}. batch_results "
            "needs one result for each row from next_batch, in the same order."
        )
        self._link.fail(error)
        return error
