"""The inference task: gives one chunk at a time to a free node, and yields its results."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tfos_feed._core.messages import Route
from tfos_feed._feeder import chunks
from tfos_feed._wire import calls
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import Manager
from tfos_feed._wire.transport import LinkError
from tfos_feed.errors import ClusterError

if TYPE_CHECKING:
    import pyarrow as pa

_CHUNK_BYTES = 1 << 20
_FIRST_BYTES = 1024
# Enough rows to show which of a DataFrame's arrays vary in length.
_FIRST_ARROW_BYTES, _FIRST_ARROW_ROWS = 64 << 10, 64


def score_rows(route: Route, qname: str, feed_timeout: float, rows: Iterable[Any]) -> Iterator[Any]:
    """For `mapPartitions`."""
    with _scorer(route, qname, feed_timeout, _FIRST_BYTES) as scorer:
        for part, _ in chunks.lists_of(rows, 1, iter(lambda: scorer.target, None)):
            if part:
                yield from scorer.score(chunks.pack(part)).open()


def score_arrow(
    route: Route, qname: str, feed_timeout: float, heading: Any, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """For `mapInArrow`. Each chunk's results are one row, for `open_results`."""
    import numpy as np
    import pyarrow as pa

    from tfos_feed._columns import from_arrow, packing
    from tfos_feed._columns.tables import Table

    with _scorer(route, qname, feed_timeout, _FIRST_ARROW_BYTES) as scorer:
        most = _FIRST_ARROW_ROWS
        for batch in map(from_arrow.mended, batches):
            sizes = from_arrow.whole_row_bytes(batch)
            chunks.check_size(int(sizes.max(initial=0)))
            start, ends = 0, np.cumsum(sizes)
            while start < len(batch):
                fitting = int(np.searchsorted(ends, ends[start] - sizes[start] + scorer.target, "right"))
                count = min(max(fitting - start, 1), most)
                scorer.target = int(sizes[start : start + count].sum()) if count == most else scorer.target
                stream = Table.stream(batch.slice(start, count))
                results = scorer.score(Payload.of(packing.Deferred(Table.from_stream, (heading, stream))))
                yield pa.record_batch([pa.array([pickle.dumps(results, 5)], pa.binary())], ["results"])
                start, most = start + count, sys.maxsize


def open_results(row: Any) -> list[Any]:
    return list(pickle.loads(row[0]).open())


@dataclass
class _Sized:
    """Results may be far larger than their rows, so the next chunk is sized by both."""

    request: Callable[[Payload], Payload]
    most: int
    target: int

    def score(self, payload: Payload) -> Payload:
        results = self.request(payload)
        room = self.most / max(payload.nbytes, results.nbytes)
        self.target = max(1, min(int(self.target * min(room, 16)), _CHUNK_BYTES))
        return results


@contextmanager
def _scorer(route: Route, qname: str, feed_timeout: float, first_bytes: int) -> Iterator[_Sized]:
    with ExitStack() as stack:
        driver, *nodes = (
            stack.enter_context(Manager(address, route.key, route.heartbeat_timeout))
            for address in (route.coordinator, *route.nodes)
        )
        try:
            driver.connect()
        except LinkError as error:
            raise ClusterError(
                "This RDD comes from cluster.inference(), and that cluster has been shut down. Run the "
                "action before shutdown(), or save the results before then and read them back. "
                f"(If the cluster is still open, the driver is out of reach: {error}.)"
            ) from None
        coordinator = driver.proxy(calls.Leases)

        def request(payload: Payload) -> Payload:
            while True:
                rank = coordinator.lease(feed_timeout)
                try:
                    results = nodes[rank].proxy(calls.ScoringQueue).score(qname, payload)
                except LinkError:
                    coordinator.raise_cause()
                    raise
                coordinator.end_lease()
                if results is not None:
                    return results

        yield _Sized(request, min(route.chunk_bytes, _CHUNK_BYTES), first_bytes)
