"""Where the feed's processor time goes, by kind of process, as a share of what Spark's bare scan takes.

Arguments choose rows of the feed's table, from 0.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import common
import psutil
from shapes import SHAPES, Shape

from tfos_feed import TFCluster

RUNS = 4


def seconds_of(job: Callable[[], object], cluster: Any) -> Counter[str]:
    def so_far() -> Counter[tuple[str, int]]:
        seconds = Counter({("Idle", 0): psutil.cpu_times().idle})
        for kind, group in common.processes(cluster).items():
            for process in group:
                with contextlib.suppress(psutil.NoSuchProcess):  # Spark ends its idle Python workers.
                    times = process.cpu_times()
                    seconds[kind, process.pid] = times.user + times.system
                    seconds["Of all that, in the kernel", process.pid] = times.system
        return seconds

    before, spent = so_far(), Counter[str]()
    job()
    for (kind, _), seconds in (so_far() - before).items():
        spent[kind] += seconds
    return spent


def measure(spark: Any, shape: Shape, data: Any) -> dict[str, Counter[str]]:
    with TFCluster.run(spark, common.batch_counter(**shape.options), None, 2) as cluster:
        jobs: dict[str, Callable[[], object]] = {
            "scan": common.bare_scan(data),
            "feed": lambda: cluster.train(data, 1),
        }
        for job in jobs.values():
            job()
        spent = {name: Counter[str]() for name in jobs}
        for name, job in [*jobs.items()] * RUNS:
            spent[name].update(seconds_of(job, cluster))
    return spent


def main() -> None:
    kinds = ["JVM", "feeder", "supervisor", "worker", "Of all that, in the kernel", "Idle"]
    rows = []
    with common.session() as spark:
        for shape in [SHAPES[int(n)] for n in sys.argv[1:]] or filter(lambda shape: shape.is_usual, SHAPES):
            with shape.stored(spark) as data:
                spent = measure(spark, shape, data)
            scan = spent["scan"]["JVM"] + spent["scan"]["feeder"]
            shares = (" → ".join(f"{100 * spent[name][kind] / scan:.0f}" for name in spent) for kind in kinds)
            rows.append([shape.name, *shares])
    common.print_table(["Input", *kinds], rows)


if __name__ == "__main__":
    main()
