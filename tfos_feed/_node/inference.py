"""Inference on a node: one chunk at a time goes to the worker, and its results go back to that feeder."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from tfos_feed._wire import calls
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import caller


@dataclass
class _Request:
    ticket: int
    qname: str
    rows: Payload | None  # Until the worker has taken them.
    results: Payload | None = None


class ScoringQueue(calls.ScoringQueue):
    def __init__(self, changed: threading.Condition, check: Callable[[], None]) -> None:
        self._changed, self._check = changed, check
        self._request: _Request | None = None
        self._tickets = 0
        self.closed = False
        self.qname: str | None = None  # Of the last chunk.

    def take(self) -> calls.RowsToScore | None:
        request = self._request
        if request is None or request.rows is None:
            return None
        rows, request.rows = request.rows, None
        return calls.RowsToScore(request.ticket, request.qname, rows)

    def score(self, qname: str, rows: Payload) -> Payload | None:

        def answered() -> bool:
            self._check()
            return request.results is not None or (self.closed and request.rows is not None)

        with self._changed:
            caller().wait(self._changed, lambda: self._request is None)
            self._tickets, self.qname = self._tickets + 1, qname
            self._request = request = _Request(self._tickets, qname, rows)
            self._changed.notify_all()
            try:
                caller().wait(self._changed, answered)
                return request.results
            finally:
                self._request = None
                self._changed.notify_all()

    def results(self, ticket: int, results: Payload) -> None:
        with self._changed:
            if self._request and self._request.ticket == ticket:
                self._request.results = results
                self._changed.notify_all()
