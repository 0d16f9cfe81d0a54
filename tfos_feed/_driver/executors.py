"""Waits for the executors that a cluster's nodes are to spread over."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tfos_feed._core.log import log
from tfos_feed._driver.coordinator.monitor import Coordinator
from tfos_feed._spark.engine import Engine
from tfos_feed._spark.job import Job

Wait = Callable[[Callable[[], object], str, str], bool]


EXECUTOR_SECONDS = 60.0  # How long we wait for executors that were asked for, before we make do.


def wait_for(engine: Engine, coordinator: Coordinator, wait: Wait) -> None:
    members, deployment = coordinator.members, engine.deployment
    wanted, began = min(engine.executors.asked_for(), len(members.wanted)), time.monotonic()
    timeout = min(EXECUTOR_SECONDS, coordinator.site.options.reservation_timeout / 2)
    backlog = _Backlog(engine, coordinator, wanted)

    def enough() -> bool:
        live = engine.executors.live()
        if live is None or live >= wanted:
            return True
        if live and time.monotonic() - began > timeout:
            log.warning("Only %d of %d executors have come; nodes will share them.", live, wanted)
            return True
        if deployment.is_dynamic:
            backlog.top_up()
        return False

    if deployment.is_dynamic and deployment.releases_cached_executors:
        log.warning(
            "Spark may release an executor that hosts a node, as it looks idle. Unset "
            "spark.dynamicAllocation.cachedExecutorIdleTimeout, or make it longer than the training."
        )
    try:
        wait(enough, f"{wanted} executors", " Check that the cluster has the cores and memory for them.")
    finally:
        members.end_backlog()


def settled_task_slots(engine: Engine, wanted: int) -> int:
    """The task slots, once there are enough or the executors that were asked for have had time to come."""
    executors, deadline = engine.executors, time.monotonic() + EXECUTOR_SECONDS
    asked = 1 if engine.deployment.is_dynamic else executors.asked_for()

    def more_may_come() -> bool:
        live = executors.live()
        return live is not None and live < asked and time.monotonic() < deadline

    while executors.task_slots() < wanted and more_may_come():
        time.sleep(0.1)
    return executors.task_slots()


class _Backlog:
    """Dynamic allocation asks for as many executors as its tasks would fill, so these are tasks that only wait."""

    def __init__(self, engine: Engine, coordinator: Coordinator, executors: int) -> None:
        self._engine, self._coordinator, self._executors, self._tasks = engine, coordinator, executors, 0

    def top_up(self) -> None:
        """An executor's slots may be known only once one has come."""
        engine, coordinator = self._engine, self._coordinator
        slots = self._executors * engine.executors.slots_each()
        more = math.ceil(slots / engine.deployment.allocation_ratio) - self._tasks
        if more > 0:
            self._tasks += more
            task = partial(
                _holding_task(), coordinator.address, coordinator.key, coordinator.site.heartbeat_timeout
            )
            tasks, scope = engine.tasks(more, task), engine.jobs.callers_scope()
            job = Job(
                engine.jobs, scope, "asking for executors", lambda _: tasks.run(), coordinator.state.changed
            )
            coordinator.on_end.append(lambda: job.cancel(grace=0))


def _holding_task() -> Callable[..., Iterator[Any]]:
    # Nested, so that it travels by value. What is wrong with an executor is for the launch task to say.
    def task(address: Any, key: bytes, heartbeat_timeout: float, _: Any) -> Iterator[Any]:
        import contextlib

        with contextlib.suppress(Exception):
            from tfos_feed._node.launch import hold_slot

            hold_slot(address, key, heartbeat_timeout)
        yield from ()

    return task
