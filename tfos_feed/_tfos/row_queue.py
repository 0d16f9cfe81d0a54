"""`ctx.mgr.get_queue("input")`: a joinable queue that gives Spark's rows one by one."""

import contextlib
import copy
import math
import queue
import threading
import time
from collections.abc import Mapping
from concurrent import futures
from typing import Any

from tfos_feed._tfos.next_batch import ClusterRows
from tfos_feed._wire import queues
from tfos_feed._worker.passes.position import Position
from tfos_feed.errors import DataError

_JOIN_SECONDS = 0.02  # Between two looks.


class RowQueue(queues.Queue):
    """Rows come a stripe at a time, through `next_batch`. Items that user code puts stay on the node."""

    def __init__(
        self,
        manager: queues.Manager,
        name: str,
        position: Position,
        rows: ClusterRows,
        others: Mapping[str, "RowQueue"],
    ) -> None:
        super().__init__(manager, name)
        self._position, self._rows, self._driver, self._others = position, rows, position.link.driver, others
        self._lock = threading.Lock()
        self._fetching: futures.Future[None] | None = None  # It outlasts a `get` that has timed out.
        self._is_read = self._has_ended = False
        self._undone = 0  # What `get` has given that the node knows nothing of.

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not self._owner._is_workers:
            return super().get(block, timeout)
        seconds = queues.seconds_to_wait(block, timeout)
        deadline = time.monotonic() + seconds
        while True:
            with self._lock:
                if self._is_read and self._rows.at_hand(self._name) and (rows := self._next_row()):
                    return rows[0]
                with contextlib.suppress(queue.Empty):
                    return super().get(block=False)
                # A program that reads batches may poll for items of its own, and wants no rows then.
                if not self._is_read and (seconds or not self._position.batched_by):
                    self._is_read = self._driver.is_fed(self._name)
                if (
                    self._is_read
                    and self._rows.should_stop()
                    and (not self._has_ended or seconds == math.inf)
                ):
                    self._has_ended, self._undone = True, self._undone + 1
                    return None
                fetching = self._fetch() if self._is_read and not self._has_ended else None
            left = max(deadline - time.monotonic(), 0)
            if fetching and futures.wait([fetching], min(left, threading.TIMEOUT_MAX)).done:
                fetching.result()
            elif not left or (self._has_ended and seconds < math.inf):
                return super().get(timeout=left)
            elif not fetching:
                self._driver.wait_for_item_or_rows(self._name, left)

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        if (
            self._name == "output"
            and self._rows.is_scoring
            and any(q._is_read for q in self._others.values())
        ):
            self._rows.batch_results([copy.deepcopy(item)], self._name)
        else:
            super().put(item)

    def task_done(self) -> None:
        with self._lock:
            if self._undone:
                self._undone -= 1
            else:
                super().task_done()

    def join(self) -> None:
        """Waits until all rows of the `train` call have been read, and each one from `get` has had its `task_done`."""
        while self._owner._is_workers:
            self._rows.look_ahead(self._name)  # A reader that has had the last row may never ask for the end.
            with self._lock:
                if not (self._undone or self._rows.more_may_come(self._name)):
                    break
            time.sleep(_JOIN_SECONDS)
        super().join()

    def qsize(self) -> int:
        """Rows that are still to come count as one, as does the None after them."""
        if not self._owner._is_workers:
            return super().qsize()
        is_fed = not self._has_ended and self._driver.is_fed(self._name)
        return super().qsize() + (max(self._rows.at_hand(self._name), 1) if is_fed else 0)

    def _next_row(self) -> list[Any]:
        rows = self._rows.next_batch(1, self._name, train_mode=False)
        if rows and rows[0] is None:
            raise DataError(
                "A row is None, which on a queue means the end. Filter it out, or use next_batch."
            )
        self._undone += len(rows)
        return rows

    def _fetch(self) -> "futures.Future[None]":
        def fetch(future: "futures.Future[None]") -> None:
            try:
                future.set_result(self._rows.fetch(self._name))  # type: ignore[func-returns-value]
            except Exception as error:
                future.set_exception(error)

        if self._fetching is None or self._fetching.done():
            if self._fetching:
                self._fetching.result()
            self._rows.scoring.finish(wait=True)  # Here, as it has to know whose thread owes the results.
            self._fetching = futures.Future()
            threading.Thread(
                target=fetch, args=(self._fetching,), name="tfos_feed fetch", daemon=True
            ).start()
        return self._fetching
