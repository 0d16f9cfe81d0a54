"""What Spark's physical plans tell. A client gets them only as text."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def text_of(frame: Any) -> str:
    return str(frame._explain_string())  # `explain` prints it.


def default_parallelism(session: SparkSession) -> int:
    found = re.search(r"splits=(\d+)", text_of(session.range(1)))
    return int(found[1]) if found else 1


def has_a_shuffle(plan: str) -> bool:
    """One that lies beneath a cache has run already."""
    cache_depth = None
    for line in plan.splitlines():
        node = line.lstrip(" :+-|")
        depth = len(line) - len(node)
        if cache_depth is None or depth <= cache_depth:
            if node.startswith(("Exchange ", "TakeOrderedAndProject")):
                return True
            cache_depth = depth if node.startswith("InMemoryRelation") else None
    return False
