"""The epoch of epoch.py over Spark Connect, in turns with a classic session. Arguments choose the models."""

import logging
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import epoch
import turns
from common import REPEATS, print_table, session
from pyspark import cloudpickle
from pyspark.sql.connect.session import SparkSession as ConnectSession

from tfos_feed import TFCluster


def start_up(spark: Any) -> float:
    """From `run` until a worker has had its first batch."""

    def first_batch(args: None, ctx: Any) -> float:
        next(ctx.get_data_feed().batches(1))
        return time.time()

    began = time.time()
    return (
        max(TFCluster.run(spark, first_batch, None, epoch.WORKERS).train(spark.range(8), 1).results) - began
    )


def row(name: str, timings: list[tuple[float, ...]]) -> list[str]:
    """The first turn warms up."""
    classic, connect = map(statistics.median, zip(*timings[1:], strict=True))
    return [name, f"{classic:.1f}", f"{connect:.1f}", f"{connect / classic:.2f}x"]


def rows(classic: Any, connect: Any, names: list[str], folder: str) -> Iterator[list[str]]:
    yield row("Start-up", [(start_up(classic), start_up(connect)) for _ in range(1 + REPEATS)])
    for name in names:
        epoch.table(classic, name, folder)

    def feed(spark: Any, cluster: Any, name: str, workers: int) -> None:
        cluster.train(spark.read.parquet(f"{folder}/{name}"), turns.TURNS, feed_timeout=3600)

    def cluster_on(spark: Any) -> Any:
        return turns.clusters(spark, {"fed": epoch.WORKERS}, names, epoch.prepare, partial(feed, spark))

    with cluster_on(classic) as one, cluster_on(connect) as other:
        for name in names:
            timings = [(*one("fed", name, turn), *other("fed", name, turn)) for turn in range(turns.TURNS)]
            yield row(epoch.MODELS[name], timings)


if __name__ == "__main__":
    logging.getLogger("tfos_feed").setLevel(logging.ERROR)  # Clusters wait long for their turns.
    for module in "common", "turns", "epoch":
        cloudpickle.register_pickle_by_value(sys.modules[module])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
    }
    if chosen := [name for name in epoch.MODELS if name in sys.argv[1:] or not sys.argv[1:]]:
        with (
            session("local[2]", settings) as spark,
            ConnectSession.builder.remote(f"sc://127.0.0.1:{port}").create() as remote,
            tempfile.TemporaryDirectory() as scratch,
        ):
            print_table(
                ["Seconds", "Classic", "Spark Connect", "Ratio"], list(rows(spark, remote, chosen, scratch))
            )
