"""Rows per second through the feed, beside Spark's bare scan and TensorFlowOnSpark."""

import argparse
import logging
import statistics
import time
from typing import Any

import common
import tensorflowonspark_feed
from shapes import SHAPES, Shape

from tfos_feed import TFCluster

SECONDS = 6.0  # A job takes a second or two, and one run of it differs from the next by a tenth.


def time_cached_epochs(args: dict[str, Any], ctx: Any) -> float:
    feed, timings = ctx.get_data_feed(), []
    sum(1 for _ in feed.batches(args["batch"], **args["options"]))
    for _ in range(args["repeats"]):
        began, epochs = time.monotonic(), 0
        while time.monotonic() - began < args["seconds"]:
            sum(1 for _ in feed.batches(args["batch"], **args["options"]))
            epochs += 1
        timings.append((time.monotonic() - began) / epochs)
    return statistics.median(timings)


def share(rate: float, of: float) -> str:
    """Rounded down."""
    return f"{int(100 * rate / of)}%"


def measure(spark: Any, shape: Shape, data: Any) -> list[str]:
    with (
        TFCluster.run(spark, common.batch_counter("batches", **shape.options), None, 2) as arrays,
        TFCluster.run(spark, common.batch_counter("dataset", **shape.options), None, 2) as tensors,
    ):
        jobs = common.bare_scan(data), lambda: arrays.train(data, 1), lambda: tensors.train(data, 1)
        seconds = common.seconds_each(*jobs, at_least=SECONDS)
    method = {
        "batch": common.BATCH,
        "repeats": common.REPEATS,
        "seconds": common.SECONDS,
        "options": shape.options,
    }
    seconds.append(max(TFCluster.run(spark, time_cached_epochs, method, 2).train(data, cache=True).results))
    limit, numpy, tf_data, cached = (shape.rows / each for each in seconds)
    return [
        shape.name,
        f"{limit:,.0f}",
        f"{numpy:,.0f} ({share(numpy, limit)})",
        f"{tf_data:,.0f} ({share(tf_data, numpy)})",
        f"{cached:,.0f} ({cached / limit:.1f}x)",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "shapes", type=int, nargs="*", help="rows of the table, from 0; the usual ones by default"
    )
    parser.add_argument("--without-tensorflowonspark", action="store_true")
    args = parser.parse_args()
    logging.getLogger("tfos_feed").setLevel(logging.ERROR)  # Two clusters are open at once, on purpose.
    numbers = args.shapes or [number for number, shape in enumerate(SHAPES) if shape.is_usual]
    with common.session() as spark:
        rows = {}
        for number in numbers:
            with SHAPES[number].stored(spark) as data:
                rows[number] = measure(spark, SHAPES[number], data)
            print(*rows[number], sep=" | ", flush=True)
    compared = (
        []
        if args.without_tensorflowonspark
        else [number for number in numbers if SHAPES[number].is_usual and not SHAPES[number].parquet]
    )
    theirs = tensorflowonspark_feed.measure(compared) if compared else {}
    head = ["Input", "Limit", "NumPy (of the limit)", "tf.data (of NumPy)", "Cached (to the limit)"]
    table = [[*row, f"{theirs[number]:,.0f}" if number in theirs else ""] for number, row in rows.items()]
    common.print_table([*head, "TensorFlowOnSpark"], table)


if __name__ == "__main__":
    main()
