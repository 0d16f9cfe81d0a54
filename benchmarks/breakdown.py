"""Where the feed's processor time goes, by kind of process, as a share of what Spark's bare scan takes."""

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


def measure(spark: Any, shape: Shape) -> dict[str, Counter[str]]:
    data = shape.cached(spark)
    with TFCluster.run(spark, common.batch_counter(), None, 2) as cluster:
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
    data.unpersist(blocking=True)
    return spent


def main() -> None:
    kinds = ["JVM", "feeder", "supervisor", "worker", "Of all that, in the kernel", "Idle"]
    rows = []
    with common.session() as spark:
        for shape in filter(lambda shape: shape.target, SHAPES):
            spent = measure(spark, shape)
            scan = spent["scan"]["JVM"] + spent["scan"]["feeder"]
            shares = (" → ".join(f"{100 * spent[name][kind] / scan:.0f}" for name in spent) for kind in kinds)
            rows.append([shape.name, *shares])
    common.print_table(["Input", *kinds], rows)


if __name__ == "__main__":
    main()
