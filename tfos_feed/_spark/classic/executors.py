"""A SparkContext's executors."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING

from tfos_feed._spark.classic import context
from tfos_feed._spark.engine import Executors

if TYPE_CHECKING:
    from pyspark import SparkContext


class ClassicExecutors(Executors):
    def __init__(self, sc: SparkContext) -> None:
        self._sc = sc

    def live(self) -> int:
        if context.has_one_jvm(self._sc):
            return 1
        return len(self._sc._jsc.sc().statusTracker().getExecutorInfos()) - 1  # The driver is among them.

    def asked_for(self) -> int:
        sc = self._sc
        if local_cluster := re.match(r"local-cluster\[\s*(\d+)", context.master_of(sc)):
            return int(local_cluster[1])
        if context.has_one_jvm(sc):
            return 1
        most, each = context.setting(sc, "spark.cores.max"), context.setting(sc, "spark.executor.cores")
        by_cores = max(int(most) // int(each), 1) if most and each else None
        if context.is_dynamic(sc):
            limit = int(context.setting(sc, "spark.dynamicAllocation.maxExecutors") or sys.maxsize)
            return min(limit, by_cores or limit)
        if context.master_of(sc).startswith("spark://"):
            return by_cores or 1
        return int(context.setting(sc, "spark.executor.instances") or 2)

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
        if not context.gpus_of(self._sc, "executor"):
            return {}
        backend = self._sc._jsc.sc().schedulerBackend()
        ids = backend.getExecutorIds().mkString(",").split(",")
        found = {each: backend.getExecutorAvailableResources(each).get("gpu") for each in ids}
        return {each: tuple(gpus.get().addresses()) for each, gpus in found.items() if gpus.isDefined()}
