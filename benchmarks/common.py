"""What the benchmarks share. They report ratios within one run, as rates differ from machine to machine."""

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import psutil
from pyspark.sql import SparkSession

BATCH = 256
SECONDS = 3.0
REPEATS = 3
LONG_SECONDS = 20.0  # Jobs that all take longer are timed once.


def session(master: str = "local-cluster[2,1,3072]", settings: dict[str, Any] | None = None) -> Any:
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1", TF_CPP_MIN_LOG_LEVEL="3")
    builder = (
        SparkSession.builder.master(master).config("spark.executor.memory", "3g").config(map=settings or {})
    )
    spark = (
        builder.config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .getOrCreate()
    )
    spark.sparkContext.setLogLevel("ERROR")
    return spark


def bare_scan(data: Any) -> Callable[[], object]:
    """The limit: a job that brings the rows to Python, and only iterates."""

    def iterate(items: Iterable[Any]) -> Iterable[Any]:
        for _ in items:
            pass
        return iter(())

    if hasattr(data, "mapInArrow"):
        return data.mapInArrow(iterate, "none int")._jdf.rdd().count
    return lambda: data.foreachPartition(iterate)


def batch_counter(read: str = "batches", **options: Any) -> Callable[[Any, Any], None]:
    """A `map_fun` that only counts batches, for as many `train` calls as come."""

    def main(args: None, ctx: Any) -> None:
        feed, dataset = ctx.get_data_feed(), None
        while feed.next_round():
            if read == "dataset" and dataset is None:
                dataset = feed.dataset(BATCH, **options)
            for _ in range(feed.num_epochs):
                sum(1 for _ in (feed.batches(BATCH, **options) if dataset is None else dataset))

    return main


def processes(cluster: Any) -> dict[str, list[psutil.Process]]:
    commands = {}
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            commands[each] = [each.name(), *each.cmdline()]
    return {
        "driver": [psutil.Process()],
        "JVM": [each for each, command in commands.items() if command[0] == "java"],
        "feeder": [each for each, command in commands.items() if "pyspark.daemon" in command],
        "supervisor": [psutil.Process(node["supervisor_pid"]) for node in cluster.cluster_info],
        "worker": [psutil.Process(node["pid"]) for node in cluster.cluster_info],
    }


def seconds_each(*jobs: Callable[[], object], at_least: float = SECONDS) -> list[float]:
    """For each job, the median of three timings of so many seconds, after a warm-up.

    Within a timing the jobs take turns run by run, so that a slow spell of the machine hits all of them alike.
    """

    def timings() -> list[float]:
        runs: list[list[float]] = [[] for _ in jobs]
        while (least := min(spent := list(map(sum, runs)))) < at_least:
            runs[spent.index(least)].append(once(jobs[spent.index(least)]))
        return list(map(statistics.mean, runs))

    def once(job: Callable[[], object]) -> float:
        began = time.monotonic()
        job()
        return time.monotonic() - began

    if min(first := list(map(once, jobs))) > LONG_SECONDS:
        return first
    return list(map(statistics.median, zip(*(timings() for _ in range(REPEATS)), strict=True)))


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [" | ".join(map(str, row)) for row in [head, ["---"] * len(head), *rows]]
    print("\n" + "\n".join(f"| {line} |" for line in lines), flush=True)
