"""Where the feed's processor time goes, by kind of process, as a share of what Spark's bare scan takes.

Arguments choose rows of the feed's table, from 0.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import common
import psutil
from shapes import SHAPES, Shape

from tfos_feed import TFCluster

RUNS = 4


def seconds_so_far(processes: dict[str, list[psutil.Process]]) -> Counter[str]:
    seconds = Counter({"Idle": psutil.cpu_times().idle})
    for kind, group in processes.items():
        for times in map(psutil.Process.cpu_times, group):
            seconds[kind] += times.user + times.system
            seconds["Of all that, in the kernel"] += times.system
    return seconds


def measure(spark: Any, shape: Shape, data: Any) -> dict[str, Counter[str]]:
    with TFCluster.run(spark, common.batch_counter(**shape.options), None, 2) as cluster:
        jobs: dict[str, Callable[[], object]] = {
            "scan": common.bare_scan(data),
            "feed": lambda: cluster.train(data, 1),
        }
        for job in jobs.values():
            job()
        processes = common.processes(cluster)
        spent = {name: Counter[str]() for name in jobs}
        for name, job in [*jobs.items()] * RUNS:
            spent[name].subtract(seconds_so_far(processes))
            job()
            spent[name].update(seconds_so_far(processes))
    return spent


def main() -> None:
    kinds = ["JVM", "feeder", "supervisor", "worker", "Of all that, in the kernel", "Idle"]
    rows = []
    with common.session() as spark:
        for shape in [SHAPES[int(n)] for n in sys.argv[1:]] or filter(lambda shape: shape.target, SHAPES):
            with shape.stored(spark) as data:
                spent = measure(spark, shape, data)
            scan = spent["scan"]["JVM"] + spent["scan"]["feeder"]
            shares = (" → ".join(f"{100 * spent[name][kind] / scan:.0f}" for name in spent) for kind in kinds)
            rows.append([shape.name, *shares])
    common.print_table(["Input", *kinds], rows)


if __name__ == "__main__":
    main()
