"""Waits for the executors that a cluster's nodes are to spread over."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tfos_feed._core.log import log
from tfos_feed._driver.coordinator.monitor import Coordinator
from tfos_feed._driver.spark import context as spark
from tfos_feed._driver.spark.jobs import Job, callers_properties

Wait = Callable[[Callable[[], object], str, str], bool]


def wait_for(coordinator: Coordinator, wait: Wait) -> None:
    sc, members = coordinator.site.sc, coordinator.members
    wanted, began = min(spark.asked_executors(sc), len(members.wanted)), time.monotonic()
    patience = min(spark.EXECUTOR_SECONDS, coordinator.site.options.reservation_timeout / 2)
    backlog = _Backlog(coordinator, wanted)

    def enough() -> bool:
        if (live := spark.live_executors(sc)) >= wanted:
            return True
        if live and time.monotonic() - began > patience:
            log.warning("Only %d of %d executors have come; nodes will share them.", live, wanted)
            return True
        if spark.is_dynamic(sc):
            backlog.top_up()
        return False

    if spark.is_dynamic(sc) and spark.setting(sc, "spark.dynamicAllocation.cachedExecutorIdleTimeout"):
        log.warning(
            "Spark may release an executor that hosts a node, as it looks idle. Unset "
            "spark.dynamicAllocation.cachedExecutorIdleTimeout, or make it longer than the training."
        )
    try:
        wait(enough, f"{wanted} executors", " Check that the cluster has the cores and memory for them.")
    finally:
        members.end_backlog()


class _Backlog:
    """Dynamic allocation asks for as many executors as its tasks would fill, so these are tasks that only wait."""

    def __init__(self, coordinator: Coordinator, executors: int) -> None:
        self._coordinator, self._executors, self._tasks = coordinator, executors, 0

    def top_up(self) -> None:
        """An executor's slots may be known only once one has come."""
        coordinator, sc = self._coordinator, self._coordinator.site.sc
        ratio = float(spark.setting(sc, "spark.dynamicAllocation.executorAllocationRatio") or 1)
        more = math.ceil(self._executors * spark.slots_per_executor(sc) / ratio) - self._tasks
        if more > 0:
            self._tasks += more
            task = partial(_holding_task(), coordinator.address, coordinator.key, coordinator.site.patience)
            tasks = sc.parallelize(range(more), more).mapPartitions(task)
            job = Job(
                sc,
                callers_properties(sc),
                "asking for executors",
                lambda _: tasks.count(),
                coordinator.state.changed,
            )
            coordinator.on_end.append(lambda: job.cancel(grace=0))


def _holding_task() -> Callable[..., Iterator[Any]]:
    # Nested, so that it travels by value. What is wrong with an executor is for the launch task to say.
    def task(address: Any, key: bytes, patience: float, _: Any) -> Iterator[Any]:
        import contextlib

        with contextlib.suppress(Exception):
            from tfos_feed._node.launch import hold_slot

            hold_slot(address, key, patience)
        yield from ()

    return task
