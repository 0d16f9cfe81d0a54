"""Independent workers, with no feed and no cluster between them."""

from collections.abc import Callable
from typing import Any

from tfos_feed._core import options as _options
from tfos_feed._driver import cluster as _cluster
from tfos_feed._driver.spark import context as _context
from tfos_feed.errors import StartupError

__all__ = ["run"]


def run(
    sc: Any, map_fn: Callable[[Any, Any], Any], tf_args: Any, num_executors: int, use_barrier: bool = True
) -> list[Any]:
    """Runs `map_fn(tf_args, ctx)` in `num_executors` processes, and returns their results in order.

    With `use_barrier` they all run at once. Without it, as many run at a time as Spark has task slots.
    """
    _options.whole("num_executors", num_executors, 1)
    given, sc = sc, _context.context_of(sc)
    slots = _context.settled_task_slots(sc, num_executors)
    if use_barrier and slots < num_executors and not _context.is_dynamic(sc):
        raise StartupError(
            f"0 of {num_executors} workers started: with use_barrier=True each needs a task slot, and Spark has "
            f"{slots}. Ask for more cores, or give use_barrier=False."
        )
    results: list[Any] = []
    while len(results) < num_executors:
        wave = min(
            num_executors - len(results), num_executors if use_barrier else max(_context.task_slots(sc), 1)
        )
        options = _options.ClusterOptions(
            wave, input_mode=_options.InputMode.TENSORFLOW, part_of=(len(results), num_executors)
        )
        with _cluster.start(given, map_fn, tf_args, options) as cluster:
            results += cluster.shutdown(timeout=-1)
    return results
