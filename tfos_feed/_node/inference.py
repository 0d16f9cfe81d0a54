"""Inference on a node: one chunk at a time goes to the worker, and its results go back to that feeder."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import Peer, remote


@dataclass
class _Request:
    ticket: int
    qname: str
    rows: Payload | None  # Until the worker has taken them.
    results: Payload | None = None


class ScoringDesk:
    def __init__(self, changed: threading.Condition, check: Callable[[], None]) -> None:
        self._changed, self._check = changed, check
        self._request: _Request | None = None
        self._tickets = 0
        self.closed = False

    @property
    def waiting(self) -> bool:
        return self._request is not None and self._request.rows is not None

    def take(self) -> tuple[int, str, Payload]:
        request = self._request
        assert request and request.rows
        rows, request.rows = request.rows, None
        return request.ticket, request.qname, rows

    @remote
    def score(self, peer: Peer, qname: str, rows: Payload) -> Payload | None:
        """The results, or None if this worker takes no more chunks and another has to."""

        def answered() -> bool:
            self._check()
            return request.results is not None or (self.closed and request.rows is not None)

        with self._changed:
            peer.wait(self._changed, lambda: self._request is None)
            self._tickets += 1
            self._request = request = _Request(self._tickets, qname, rows)
            self._changed.notify_all()
            try:
                peer.wait(self._changed, answered)
                return request.results
            finally:
                self._request = None
                self._changed.notify_all()

    @remote
    def results(self, peer: Peer, ticket: int, results: Payload) -> None:
        """Results for a feeder that has gone are discarded."""
        with self._changed:
            if self._request and self._request.ticket == ticket:
                self._request.results = results
                self._changed.notify_all()
