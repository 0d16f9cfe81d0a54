"""Our jobs in a Spark Connect session, which shows neither Spark's scheduler nor its executors."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from tfos_feed._spark.connect import plans, shipping
from tfos_feed._spark.connect.pinning import pinned
from tfos_feed._spark.engine import Executors, Jobs, Scope, SlotUse, Tasks
from tfos_feed._spark.settings import Settings

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame, SparkSession

_HOLD_SECONDS = 2.0  # For which feeders may wait in their task slots. Giving way costs a new job.
_UNKNOWN_STAGE = -1

_running: set[str] = set()  # The tags of all our jobs in this process.


class ConnectJobs(Jobs):
    def __init__(self, session: SparkSession) -> None:
        self._session = session
        self._held_since: dict[str, float] = {}

    def is_stopped(self) -> bool:
        return bool(self._session.client.is_closed)

    def callers_scope(self) -> Scope:
        return set(self._session.getTags())

    @contextlib.contextmanager
    def tagged(self, scope: Any, tag: str, description: str) -> Iterator[None]:
        for each in tag, *(scope or ()):
            self._session.addTag(each)  # Tags are the thread's own.
        _running.add(tag)
        try:
            yield
        finally:
            _running.discard(tag)
            self._held_since.pop(tag, None)

    def cancel(self, tag: str) -> None:
        with contextlib.suppress(Exception):  # The session may be going down.
            self._session.interruptTag(tag)

    def slot_use(self, tag: str) -> SlotUse:
        """Someone's query may be waiting, so feeders that are held always give way before long."""
        now, has_own_rivals = time.monotonic(), len(_running) > 1
        is_due = now - self._held_since.setdefault(tag, now) > _HOLD_SECONDS
        return SlotUse({_UNKNOWN_STAGE} if has_own_rivals or is_due else set(), 0, not has_own_rivals)

    def fail_a_task(self, cause: str) -> None:
        from tfos_feed._feeder.training import fail_with

        ConnectTasks(self._session, 1, lambda _: map(fail_with, [cause])).run()


class ConnectTasks(Tasks):
    def __init__(
        self, session: SparkSession, count: int, function: Callable[[Any], Iterable[Any]], keeps: bool = False
    ) -> None:
        """Spark does not release an executor that `keeps` a partition."""
        self._session, self._count, self._function, self._keeps = session, count, function, keeps
        self._kept: DataFrame | None = None

    def run(self) -> list[Any]:
        function = self._function

        def task(batches: Iterable[pa.RecordBatch]) -> Iterable[Any]:
            return function([number for batch in batches for number in batch.column(0).to_pylist()])

        frame = shipping.with_values(self._session.range(self._count, numPartitions=self._count), task)
        if self._keeps:
            frame = self._kept = pinned(frame)
        return shipping.values_of(frame)

    def release(self) -> None:
        self._kept = None


class ConnectExecutors(Executors):
    """All that can be learnt with no job is Spark's default parallelism, which is the executors' cores, or 2."""

    def __init__(self, session: SparkSession, settings: Settings) -> None:
        self._session, self._settings = session, settings
        self._cores_each = settings.local_cluster[1] if settings.local_cluster else settings.executor_cores

    def live(self) -> int | None:
        settings = self._settings
        if settings.has_one_jvm:
            return 1
        is_set = settings.get("spark.default.parallelism") or settings.get(
            "spark.sql.leafNodeDefaultParallelism"
        )
        if is_set or not self._cores_each:
            return None
        return plans.default_parallelism(self._session) // self._cores_each

    def asked_for(self) -> int:
        return self._settings.executors_asked_for

    def task_slots(self) -> int:
        return self._slots_in(plans.default_parallelism(self._session))

    def slots_each(self) -> int:
        return self._slots_in(self._cores_each or 1)

    def gpus(self) -> dict[str, tuple[str, ...]]:
        return {}

    def _slots_in(self, cores: int) -> int:
        return max(int(cores / float(self._settings.get("spark.task.cpus") or 1)), 1)
