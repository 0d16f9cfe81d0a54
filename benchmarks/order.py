"""What a full shuffle and a checkpoint in mid-epoch cost, and whether a killed run ends as an undisturbed one.

Arguments choose among shuffle, pause and kills; the default is all.
"""

import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import common
import numpy as np
from harness import programs, resuming
from shapes import SHAPES

from tfos_feed import TFCluster, WorkerDiedError

KILLS, STEPS = 20, 60


def time_epochs(options: dict[str, Any], ctx: Any) -> list[list[float]]:
    """Plain and shuffled epochs in turns, after a warm-up."""
    feed = ctx.get_data_feed()

    def epoch(shuffle: bool) -> float:
        programs.lockstep(ctx)
        began = time.monotonic()
        sum(1 for _ in feed.batches(common.BATCH, shuffle=shuffle, **options))
        programs.lockstep(ctx)
        return time.monotonic() - began

    epoch(False)
    return [[epoch(False), epoch(True)] for _ in range(1 + common.REPEATS)]


def shuffle(spark: Any) -> Iterator[list[str]]:
    yield ["Input", "Plain epoch, s", "Shuffled, to that", "The first, with its count"]
    for shape in SHAPES:
        if shape.is_usual and not shape.name.startswith("RDD"):
            with shape.stored(spark) as data:
                (_, first), *later = (
                    TFCluster.run(spark, time_epochs, shape.options, 2).train(data).results[0]
                )
            plain, shuffled = map(statistics.median, zip(*later, strict=True))
            yield [shape.name, f"{plain:.1f}", f"{shuffled / plain:.2f}x", f"{first / plain:.2f}x"]


def time_checkpoints(args: None, ctx: Any) -> tuple[float, float]:
    import tensorflow as tf

    model, checkpoints, pauses = tf.Module(), ctx.checkpoint_callback(every_steps=1), []
    model.weights = [tf.Variable(tf.random.normal([12_500_000])) for _ in range(10)]
    checkpoints.restore(model)
    for _ in range(common.REPEATS):
        began = time.monotonic()
        checkpoints.step()
        pauses.append(time.monotonic() - began)
        checkpoints._saver.wait()
    began = time.monotonic()
    checkpoints.save(1)
    return statistics.median(pauses), time.monotonic() - began


def pause(spark: Any) -> Iterator[list[str]]:
    yield ["A model of 500 MB", "Training stands still, s"]
    with tempfile.TemporaryDirectory() as folder:
        [(in_epoch, after_epoch)] = TFCluster.run(
            spark, time_checkpoints, None, 1, checkpoint_dir=folder
        ).shutdown()
    yield ["In mid-epoch", f"{in_epoch:.2f}"]
    yield ["After an epoch, until it is stored", f"{after_epoch:.2f}"]


def kills(spark: Any) -> Iterator[list[str]]:
    yield ["Killed at step", "Finished on", "From step", "Largest difference in a weight"]
    rng, rows = random.Random(0), spark.sparkContext.parallelize(programs.regression_rows(12 * STEPS - 3), 5)

    def submit(folder: str, workers: int, kill: int) -> Any:
        args = {"kill": kill, "marker": f"{folder}/killed"}
        return TFCluster.run(spark, resuming.fit, args, workers, checkpoint_dir=f"{folder}/c").train(rows, 1)

    with tempfile.TemporaryDirectory() as folder:
        _, undisturbed = submit(folder, 2, STEPS + 1).results[0]
    for number in range(KILLS):
        step, workers = rng.randint(1, STEPS), (1, 3)[number % 2]
        with tempfile.TemporaryDirectory() as folder:
            try:
                submit(folder, 2, step)
            except WorkerDiedError:
                report = submit(folder, workers, step)
            else:
                raise AssertionError("It was not killed.")
        most = max(
            np.abs(a - b).max() for _, own in report.results for a, b in zip(own, undisturbed, strict=True)
        )
        assert most < 1e-4, (step, workers, most)
        yield [str(step), str(workers), str(report.resumed_step), f"{most:.0e}"]


if __name__ == "__main__":
    from pyspark import cloudpickle

    for module in common, programs, resuming:
        cloudpickle.register_pickle_by_value(module)
    for part, master in (shuffle, "local-cluster[2,1,3072]"), (pause, "local[2]"), (kills, "local[2]"):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with common.session(master) as spark:
                head, *table = part(spark)
            common.print_table(head, table)
