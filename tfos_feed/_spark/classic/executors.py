"""A SparkContext's executors."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfos_feed._spark.classic import context
from tfos_feed._spark.engine import Executors

if TYPE_CHECKING:
    from pyspark import SparkContext


class ClassicExecutors(Executors):
    def __init__(self, sc: SparkContext) -> None:
        self._sc, self._settings = sc, context.settings_of(sc)

    def live(self) -> int:
        if self._settings.has_one_jvm:
            return 1
        return len(self._sc._jsc.sc().statusTracker().getExecutorInfos()) - 1  # The driver is among them.

    def asked_for(self) -> int:
        return self._settings.executors_asked_for

    def task_slots(self) -> int:
        scala = self._sc._jsc.sc()
        return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))

    def slots_each(self) -> int:
        scala = self._sc._jsc.sc()
        planned = int(
            scala.resourceProfileManager().defaultResourceProfile().maxTasksPerExecutor(scala.conf())
        )
        return max(planned, -(-self.task_slots() // max(self.live(), 1)))

    def gpus(self) -> dict[str, tuple[str, ...]]:
        if not self._settings.gpus_of("executor"):
            return {}
        backend = self._sc._jsc.sc().schedulerBackend()
        ids = backend.getExecutorIds().mkString(",").split(",")
        found = {each: backend.getExecutorAvailableResources(each).get("gpu") for each in ids}
        return {each: tuple(gpus.get().addresses()) for each, gpus in found.items() if gpus.isDefined()}
