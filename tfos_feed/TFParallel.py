"""Independent workers, with no feed and no cluster between them."""

from collections.abc import Callable
from typing import Any

from tfos_feed._spark import engines as _engines
from tfos_feed._tfos import parallel as _parallel

__all__ = ["run"]


def run(
    sc: Any, map_fn: Callable[[Any, Any], Any], tf_args: Any, num_executors: int, use_barrier: bool = True
) -> list[Any]:
    """Runs `map_fn(tf_args, ctx)` in `num_executors` processes, and returns their results in order.

    With `use_barrier` they all run at once. Without it, as many run at a time as Spark has task slots.
    """
    return _parallel.run(_engines.engine_for(sc), map_fn, tf_args, num_executors, use_barrier)
