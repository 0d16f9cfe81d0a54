"""`TFParallel.run`: clusters of independent workers, in as many waves as the task slots call for."""

from collections.abc import Callable
from typing import Any

from tfos_feed._core.options import ClusterOptions, InputMode, whole
from tfos_feed._driver import executors
from tfos_feed._driver.cluster import start
from tfos_feed._spark.engine import Engine
from tfos_feed.errors import StartupError


def run(
    engine: Engine, map_fn: Callable[[Any, Any], Any], tf_args: Any, num_executors: int, use_barrier: bool
) -> list[Any]:
    whole("num_executors", num_executors, 1)
    slots = executors.settled_task_slots(engine, num_executors)
    if use_barrier and slots < num_executors and not engine.deployment.is_dynamic:
        raise StartupError(
            f"0 of {num_executors} workers started: with use_barrier=True each needs a task slot, and Spark has "
            f"{slots}. Ask for more cores, or give use_barrier=False."
        )
    results: list[Any] = []
    while len(results) < num_executors:
        wave = min(
            num_executors - len(results),
            num_executors if use_barrier else max(engine.executors.task_slots(), 1),
        )
        options = ClusterOptions(wave, input_mode=InputMode.TENSORFLOW, part_of=(len(results), num_executors))
        with start(engine, map_fn, tf_args, options) as cluster:
            results += cluster.shutdown(timeout=-1)
    return results
