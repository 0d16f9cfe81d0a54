"""The Manager that user code sees: named joinable queues and a dict, served over our transport."""

import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from tfos_feed._core.messages import Address
from tfos_feed._wire.frames import Payload
from tfos_feed._wire.rpc import Peer, Pool, remote


class QueueService:
    def __init__(self, names: Iterable[str], condition: threading.Condition) -> None:
        self.items: dict[str, deque[Payload]] = {name: deque() for name in names}
        self._unfinished = dict.fromkeys(self.items, 0)
        self._values: dict[Any, Payload] = {}
        self._condition = condition

    @remote
    def queue_size(self, peer: Peer, name: str) -> int | None:
        return len(self.items[name]) if name in self.items else None

    @remote
    def queue_put(self, peer: Peer, name: str, item: Payload) -> None:
        with self._condition:
            self.items[name].append(item)
            self._unfinished[name] += 1
            self._condition.notify_all()

    @remote
    def queue_get(self, peer: Peer, name: str, timeout: float) -> Payload:
        deadline = time.monotonic() + timeout
        with self._condition:
            peer.wait(self._condition, lambda: self.items[name] or time.monotonic() >= deadline)
            if not self.items[name]:
                raise queue.Empty
            return self.items[name].popleft()

    @remote
    def queue_task_done(self, peer: Peer, name: str) -> None:
        with self._condition:
            if not self._unfinished[name]:
                raise ValueError("task_done() called too many times")
            self._unfinished[name] -= 1
            self._condition.notify_all()

    @remote
    def queue_join(self, peer: Peer, name: str) -> None:
        with self._condition:
            peer.wait(self._condition, lambda: not self._unfinished[name])

    @remote
    def value_get(self, peer: Peer, key: Any) -> Payload:
        return self._values[key]

    @remote
    def value_set(self, peer: Peer, key: Any, value: Payload) -> None:
        self._values[key] = value


class Queue:
    """A joinable queue in a Manager, with the methods of `queue.Queue`."""

    def __init__(self, pool: Pool, name: str) -> None:
        self._pool, self._name = pool, name

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        self._pool.call("queue_put", self._name, Payload.of(item))

    def put_nowait(self, item: Any) -> None:
        self.put(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        seconds = 0 if not block else math.inf if timeout is None else timeout
        return self._pool.call("queue_get", self._name, seconds).open()

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def task_done(self) -> None:
        self._pool.call("queue_task_done", self._name)

    def join(self) -> None:
        self._pool.call("queue_join", self._name)

    def qsize(self) -> int:
        return int(self._pool.call("queue_size", self._name))

    def empty(self) -> bool:
        return self.qsize() == 0


class Manager:
    def __init__(self, pool: Pool, stop: Callable[[], None] | None = None) -> None:
        self._pool, self._stop = pool, stop

    @property
    def address(self) -> Address:
        return self._pool.address

    def get_queue(self, name: str) -> Queue | None:
        """The queue of that name, or None if there is none."""
        return None if self._pool.call("queue_size", name) is None else Queue(self._pool, name)

    def get(self, key: Any) -> Any:
        return self._pool.call("value_get", key).open()

    def set(self, key: Any, value: Any) -> None:
        self._pool.call("value_set", key, Payload.of(value))

    def shutdown(self) -> None:
        """Closes this handle, and stops the Manager if `TFManager.start` gave it."""
        self._pool.close()
        if self._stop:
            self._stop()

    def __reduce__(self) -> tuple[Any, ...]:
        return Manager, (self._pool,)
