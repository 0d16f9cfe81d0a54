"""Independent workers, with no feed and no cluster between them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tfos_feed._spark import engines as _engines
from tfos_feed._tfos import parallel as _parallel

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    from tfos_feed._worker.context import Context

__all__ = ["run"]


def run(
    sc: SparkContext | SparkSession,
    map_fn: Callable[[Any, Context], Any],
    tf_args: Any,
    num_executors: int,
    use_barrier: bool = True,
) -> list[Any]:
    """Runs `map_fn(tf_args, ctx)` in `num_executors` processes, and returns their results in order.

    With `use_barrier` they all run at once. Without it, as many run at a time as Spark has task slots.
    """
    return _parallel.run(_engines.engine_for(sc), map_fn, tf_args, num_executors, use_barrier)
