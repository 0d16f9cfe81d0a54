"""How time and memory grow with rows, workers, partitions and columns; start-up; large files."""

import itertools
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import common
import numpy as np
import psutil
from shapes import SHAPES, binary, frame_of

from tfos_feed import TFCluster, dfutil

Row = tuple[str, str]


def with_peak_memory(cluster: Any, job: Callable[[], object]) -> str:
    """Runs the job, and gives its seconds and the largest resident size of each kind of process."""
    kinds, done = common.processes(cluster), threading.Event()
    del kinds["JVM"]
    peaks = dict.fromkeys(kinds, 0)

    def watch() -> None:
        while not done.wait(0.02):
            for kind, processes in kinds.items():
                for process in processes:
                    try:
                        peaks[kind] = max(peaks[kind], process.memory_info().rss >> 20)
                    except psutil.Error:
                        continue

    threading.Thread(target=watch, daemon=True).start()
    began = time.monotonic()
    job()
    done.set()
    return f"{time.monotonic() - began:.1f} s; MiB: " + ", ".join(
        f"{kind} {peak}" for kind, peak in peaks.items()
    )


def start_up(spark: Any) -> Iterator[Row]:
    def first_batch(args: None, ctx: Any) -> float:
        feed = ctx.get_data_feed()
        next(feed.batches(8))
        got = time.time()
        feed.next_round()
        return got

    rdd, starts, stops = spark.sparkContext.parallelize(range(1000), 2), [], []
    for _ in range(1 + common.REPEATS):
        began = time.time()
        cluster = TFCluster.run(spark, first_batch, None, 2)
        cluster.train(rdd)
        stopping = time.time()
        starts.append(max(cluster.shutdown()) - began)
        stops.append(time.time() - stopping)
    yield "`TFCluster.run` to the first batch", f"{statistics.median(starts[1:]):.2f} s"
    yield "`shutdown`", f"{statistics.median(stops[1:]):.2f} s"


def rows(spark: Any) -> Iterator[Row]:
    def slow(args: None, ctx: Any) -> None:
        for _ in ctx.get_data_feed().batches(256):
            time.sleep(0.05)

    fast = common.batch_counter()
    for name, main, count in [
        ("0.5 GB", fast, 50_000),
        ("5 GB", fast, 500_000),
        ("1 GB, slow consumer", slow, 100_000),
    ]:
        rdd = spark.sparkContext.range(count, numSlices=1).map(lambda n: np.full(10_000, n % 256, np.uint8))
        with TFCluster.run(spark, main, None, 2) as cluster:
            yield (
                f"One partition of 10 KB rows, {name}",
                with_peak_memory(cluster, lambda c=cluster, r=rdd: c.train(r, 1)),
            )


def images(spark: Any) -> Iterator[Row]:
    frame = SHAPES[-1].make(spark, 20_000)
    with TFCluster.run(spark, common.batch_counter(), None, 2) as cluster:
        yield (
            "4 GB of 200 KB rows in 2,000 partitions",
            with_peak_memory(cluster, lambda: cluster.train(frame, 1)),
        )


def workers(spark: Any) -> Iterator[Row]:
    rdd, costs = SHAPES[0].cached(spark), {}
    for count in (2, 4, 8):
        with TFCluster.run(spark, common.batch_counter(), None, count) as cluster:
            [costs[count]] = common.seconds_each(lambda c=cluster: c.train(rdd, 1))
    yield (
        "Time a row, to that with 2 workers",
        ", ".join(f"{n} workers {cost / costs[2]:.2f}x" for n, cost in costs.items()),
    )

    def one_by_one(args: None, ctx: Any) -> None:
        feed = ctx.get_data_feed()
        while not feed.should_stop():
            feed.next_batch(1)

    with TFCluster.run(spark, one_by_one, None, 2) as cluster:
        limit, fed = common.seconds_each(common.bare_scan(rdd), lambda: cluster.train(rdd, 1))
    yield "`next_batch(1)`", f"{SHAPES[0].rows / fed:,.0f} rows/s, {limit / fed:.0%} of the limit"
    rdd.unpersist()


def partitions(spark: Any) -> Iterator[Row]:
    rdd = spark.sparkContext.parallelize(range(10_000), 2000)
    with TFCluster.run(spark, common.batch_counter(), None, 2) as cluster:
        limit, fed = common.seconds_each(common.bare_scan(rdd), lambda: cluster.train(rdd, 1))
    yield "2,000 partitions of 5 rows, to Spark's scan", f"{fed / limit:.2f}x ({fed:.1f} s)"


def columns(spark: Any) -> Iterator[Row]:
    names = [f"c{n}" for n in range(500)]
    wide = spark.range(200_000, numPartitions=2).selectExpr(
        *(f"float(id + {n}) AS {c}" for n, c in enumerate(names))
    )
    narrow = wide.select(names[:10]).cache()
    with TFCluster.run(spark, common.batch_counter(columns=names[:10]), None, 2) as cluster:
        ten, chosen = common.seconds_each(
            *(lambda f=frame: cluster.train(f, 5) for frame in (narrow, wide.cache()))
        )
    yield "10 of 500 columns, to a DataFrame of just those", f"{chosen / ten:.2f}x"
    spark.catalog.clearCache()


def tf_data(spark: Any) -> Iterator[Row]:
    """What a batch costs one worker, with the rows on its disk and Spark out of the way."""

    def main(batch_size: int, ctx: Any) -> list[float]:
        import tensorflow as tf

        feed = ctx.get_data_feed()
        dataset = feed.dataset(batch_size)
        steps = sum(1 for _ in dataset)
        ready = (
            tf.data.Dataset.from_tensors(next(iter(dataset))).repeat(steps).with_options(dataset.options())
        )
        readers = lambda: feed.batches(batch_size), lambda: dataset, lambda: ready

        def cost(reader: Callable[[], Any]) -> float:
            began = time.monotonic()
            sum(1 for _ in reader())
            return (time.monotonic() - began) / steps * 1e6

        return np.median([list(map(cost, readers)) for _ in range(3)], axis=0).tolist()

    report = TFCluster.run(spark, main, common.BATCH, 1).train(SHAPES[3].make(spark, 2_000_000), cache=True)
    costs = "`batches` {:.0f}, `dataset` {:.0f}, a ready-made dataset {:.0f}".format(*report.results[0])
    yield "Microseconds for a batch of 16 columns", costs


def files(spark: Any) -> Iterator[Row]:
    def round_trip(uri: str, ctx: Any) -> int:
        ctx.get_data_feed().next_round()
        with ctx.output_dir(uri) as folder, open(f"{folder}/large", "wb") as file:
            file.truncate(2 << 30)
        return os.path.getsize(ctx.input_path(f"{uri}/large"))

    with tempfile.TemporaryDirectory() as folder:
        spark.sparkContext._jsc.hadoopConfiguration().set(
            "fs.viewfs.mounttable.bench.link./data", f"file://{folder}"
        )
        cluster = TFCluster.run(spark, round_trip, "viewfs://bench/data/out", 1)
        yield "2 GB to `viewfs://` and back", with_peak_memory(cluster, cluster.shutdown)
        assert cluster.shutdown() == [2 << 30]


def tfrecords(spark: Any) -> Iterator[Row]:
    """`viewfs://` stands for any file system that tasks reach only through the driver."""
    rows, size, names = 20_000, 10_000, itertools.count()
    frame = frame_of(binary(size))(spark, rows).cache()
    with tempfile.TemporaryDirectory() as folder:
        spark.conf.set("fs.viewfs.mounttable.records.link./data", f"file://{folder}")
        places = {
            "a shared `file:` folder": folder,
            "`viewfs://`, through the driver": "viewfs://records/data",
        }
        saves = (
            lambda p=place: dfutil.saveAsTFRecords(frame, f"{p}/{next(names)}") for place in places.values()
        )
        for name, seconds in zip(places, common.seconds_each(*saves), strict=True):
            yield f"`saveAsTFRecords` of 10 KB rows to {name}", f"{rows * size / seconds / 1e6:.0f} MB/s"
    frame.unpersist()


if __name__ == "__main__":
    chosen = [
        each
        for each in (start_up, rows, workers, partitions, columns, images, tf_data, files, tfrecords)
        if each.__name__ in sys.argv or len(sys.argv) == 1
    ]
    with common.session() as session:
        common.print_table(["What", "Measured"], [row for each in chosen for row in each(session)])
