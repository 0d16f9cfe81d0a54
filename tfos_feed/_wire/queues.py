"""The Manager that user code sees: named joinable queues, and a dict. Items stay bytes where they are served."""

import math
import os
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any

from tfos_feed._core import failures
from tfos_feed._core.failures import Failure
from tfos_feed._wire import calls, rpc
from tfos_feed._wire.frames import Payload
from tfos_feed.errors import ClusterError

ERROR = "error"
ONLY_THE_WORKER_READS = (
    "Spark's rows can be read only in the process that runs map_fun, and this is another. Read them there or in a "
    "thread, and hand them on through a queue of your own: name one in TFCluster.run(..., queues=...)."
)


class ServedQueue(queue.Queue[Payload], calls.NamedQueue):
    """On a condition that it shares. Its waits end when their caller has gone, so that they swallow no item."""

    def __init__(self, changed: threading.Condition) -> None:
        super().__init__()
        self.not_empty = self.not_full = self.all_tasks_done = self._changed = changed
        self.mutex = changed  # type: ignore[assignment]
        self.has_sparks_rows: Callable[[], bool] = lambda: False  # Only the worker can read those.

    def put_item(self, item: Payload, meaning: Failure | None) -> None:
        with self._changed:
            self.put(item)
            self._changed.notify_all()

    def get_item(self, seconds: float, is_worker: bool) -> Payload:
        with self._changed:
            rpc.caller().wait(self._changed, lambda: self.size(is_worker), seconds)
            if not self.qsize():
                self._check_reader(is_worker)
            return self.get_nowait()

    def size(self, is_worker: bool) -> int:
        """To others, Spark's rows count as one, so that they try to read it."""
        return self.qsize() + (not is_worker and self.has_sparks_rows())

    def join_items(self, is_worker: bool) -> None:
        with self._changed:
            self._check_reader(is_worker)
            rpc.caller().wait(self._changed, lambda: not self.unfinished_tasks)

    def _check_reader(self, is_worker: bool) -> None:
        if not is_worker and self.has_sparks_rows():
            raise ClusterError(ONLY_THE_WORKER_READS)


class Names(calls.Names):
    def __init__(self, queues: Iterable[str], changed: threading.Condition) -> None:
        self.queues = {name: ServedQueue(changed) for name in queues}
        self._values: dict[Any, Payload] = {}

    def has_queue(self, name: str) -> bool:
        return name in self.queues

    def value(self, key: Any) -> Payload:
        return self._values[key]

    def set_value(self, key: Any, value: Payload) -> None:
        self._values[key] = value


class Queue(rpc.Proxy):
    """A joinable queue in a Manager, with the methods of `queue.Queue`."""

    maxsize = 0  # It takes any number of items.
    _owner: "Manager"

    def __init__(self, manager: "Manager", name: str) -> None:
        super().__init__(manager, calls.NamedQueue.__name__, name)
        self._name, self._served = name, manager.proxy(calls.NamedQueue, name)

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        self._served.put_item(Payload.of(item), failures.complaint(item) if self._name == ERROR else None)

    def put_nowait(self, item: Any) -> None:
        self.put(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return self._served.get_item(seconds_to_wait(block, timeout), self._owner._is_workers).open()

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def task_done(self) -> None:
        self._served.task_done()

    def join(self) -> None:
        self._served.join_items(self._owner._is_workers)

    def qsize(self) -> int:
        return self._served.size(self._owner._is_workers)

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return Queue, (self._owner, self._name)


def seconds_to_wait(block: bool, timeout: float | None) -> float:
    if block and timeout is not None and timeout < 0:
        raise ValueError(f"timeout must not be negative, and is {timeout!r}.")
    return 0 if not block else math.inf if timeout is None else timeout


class Manager(rpc.Manager):
    _worker_pid: int | None = None

    @property
    def _is_workers(self) -> bool:
        """Whether this is a worker's handle on its node, and no copy of that in another process."""
        return self._worker_pid == os.getpid()

    def get_queue(self, name: str) -> Queue | None:
        """The queue of that name, or None if there is none."""
        return Queue(self, name) if self.proxy(calls.Names).has_queue(name) else None

    def get(self, key: Any) -> Any:
        return self.proxy(calls.Names).value(key).open()

    def set(self, key: Any, value: Any) -> None:
        self.proxy(calls.Names).set_value(key, Payload.of(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return Manager, self._way
