"""The inference task: gives one chunk at a time to a free node, and yields its results."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from tfos_feed._core.messages import Route
from tfos_feed._feeder import chunks
from tfos_feed._wire import calls
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import Manager
from tfos_feed._wire.transport import LinkError
from tfos_feed.errors import ClusterError

_CHUNK_BYTES = 1 << 20


def score(route: Route, qname: str, feed_timeout: float, rows: Iterable[Any]) -> Iterator[Any]:
    with ExitStack() as stack:
        driver, *nodes = (
            stack.enter_context(Manager(address, route.key, route.patience))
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
                    results = nodes[rank].proxy(calls.Scoring).score(qname, payload)
                except LinkError:
                    coordinator.raise_cause()
                    raise
                coordinator.end_lease()
                if results is not None:
                    return results

        # Results may be far larger than their rows, so the next chunk is sized by both.
        target = [1024]
        for part, _ in chunks.lists_of(rows, 1, iter(lambda: target[0], None)):
            if part:
                payload = chunks.pack(part)
                results = request(payload)
                room = min(route.chunk_bytes, _CHUNK_BYTES) / max(payload.nbytes, results.nbytes)
                target[0] = max(1, min(int(target[0] * min(room, 16)), _CHUNK_BYTES))
                yield from results.open()
