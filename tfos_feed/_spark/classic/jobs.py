"""Our jobs on a SparkContext: their tags and their task slots."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tfos_feed._spark.classic.pinning import own_jvm_thread
from tfos_feed._spark.engine import Jobs, Scope, SlotUse

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject
    from pyspark import SparkContext


class ClassicJobs(Jobs):
    def __init__(self, sc: SparkContext) -> None:
        self._sc = sc

    def is_stopped(self) -> bool:
        return self._sc._jsc is None

    def callers_scope(self) -> Scope:
        return self._sc._jsc.sc().getLocalProperties().clone()

    @contextlib.contextmanager
    def tagged(self, scope: Any, tag: str, description: str) -> Iterator[None]:
        with own_jvm_thread(self._sc):
            self._sc._jsc.sc().setLocalProperties(scope.clone())
            self._sc.addJobTag(tag)
            self._sc.setJobDescription(description)
            yield

    def cancel(self, tag: str) -> None:
        with contextlib.suppress(Exception):  # The JVM may be going down.
            self._sc.cancelJobsWithTag(tag)

    def slot_use(self, tag: str) -> SlotUse:
        try:
            queue = self._sc._jsc.sc().taskScheduler().rootPool().getSortedTaskSetQueue()
            count = queue.size()
            if count < 2:
                return SlotUse(set(), queue.apply(0).runningTasks() if count else 0)
            stages = [(stage, stage.runningTasks()) for stage in map(queue.apply, range(count))]
            starved = {stage.stageId() for stage, tasks in stages if not (tasks or stage.isZombie())}
            return SlotUse(starved, sum(tasks for stage, tasks in stages if tag in _tags_of(stage)))
        except Exception:
            return SlotUse({-1}, 0)  # To give way is never wrong, only slower.

    def fail_a_task(self, cause: str) -> None:
        from tfos_feed._feeder.training import fail_with

        self._sc.parallelize([cause], 1).foreach(fail_with)


def _tags_of(stage: JavaObject) -> str:
    return str(stage.taskSet().properties().getProperty("spark.job.tags", ""))
