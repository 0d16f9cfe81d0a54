"""A training step on two workers, beside its limit. Arguments choose the models; the default is all."""

import logging
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
from common import BATCH, REPEATS, print_table, session
from turns import TURNS, clusters

from tfos_feed import TFCluster

TABLES, IDS = 16, 5000
# The model's rows, and the steps that are timed at once.
MODELS = {
    "tabular": ("floats", 300),
    "deep": ("floats", 80),
    "embedding": ("ids", 150),
    "mnist": ("pixels", 40),
    "tabular, steps_per_execution=16": ("floats", 300),
    "embedding, tables 10 times as large": ("ids", 150),
}


def arrays(kind: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    if kind == "pixels":
        return rng.integers(256, size=(rows, 784)).astype(np.float32), rng.integers(10, size=rows)
    x = (
        rng.normal(size=(rows, 16)).astype(np.float32)
        if kind == "floats"
        else rng.zipf(1.2, (rows, TABLES)) % IDS
    )
    return x, rng.integers(2, size=(rows, 1)).astype(np.float32)


def build(name: str, keras: Any) -> Any:
    layers, optimizer = keras.layers, keras.optimizers.Adam()
    if name == "mnist":  # The network of examples/mnist. AUC is for two classes.
        stack = [keras.Input((784,)), layers.Rescaling(1 / 255), layers.Reshape((28, 28, 1))]
        for filters, size in (16, 5), (32, 3):
            stack += [layers.Conv2D(filters, size, activation="relu"), layers.MaxPooling2D()]
        model = keras.Sequential([*stack, layers.Flatten(), layers.Dropout(0.3), layers.Dense(10, "softmax")])
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model
    hidden = inputs = keras.Input((16,), dtype="int64" if "embedding" in name else "float32")
    if "embedding" in name:
        rows, optimizer = IDS * (10 if "large" in name else 1), keras.optimizers.SGD()
        hidden = layers.Concatenate()([layers.Embedding(rows, 16)(inputs[:, n]) for n in range(TABLES)])
    for _ in range(24 if name == "deep" else 2):
        hidden = layers.Dense(128, "relu")(hidden)
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))
    model.compile(
        optimizer,
        "binary_crossentropy",
        metrics=["accuracy", keras.metrics.AUC()],
        steps_per_execution=16 if "execution" in name else 1,
    )
    return model


def epochs(way: str, name: str, ctx: Any) -> Callable[[], tuple[float, float]]:
    """A function that fits one epoch, and gives the seconds and the loopback bytes of a step."""
    import tensorflow as tf

    kind, steps = MODELS[name]
    if way == "stock":
        import tf_keras as keras

        steps //= 4
    else:
        import keras
    with ctx.scope():
        model = build(name, keras)
    if way in ("one fed", "two fed"):
        dataset = ctx.get_data_feed().dataset(BATCH, columns=("x", "y"))
    else:
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        # The stock strategy splits each batch between the workers.
        size = BATCH * (2 if way == "stock" else 1)
        dataset = tf.data.Dataset.from_tensor_slices(arrays(kind, steps * size)).batch(size).cache()
        dataset = dataset.with_options(options)
    marks: list[tuple[float, int]] = []

    def mark(*_: Any) -> None:
        marks.append((time.monotonic(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent))

    def epoch() -> tuple[float, float]:
        callback = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
        model.fit(dataset, callbacks=[callback], shuffle=False, verbose=0)
        return (marks[-1][0] - marks[-2][0]) / steps, (marks[-1][1] - marks[-2][1]) / steps

    return epoch


def frame(spark: Any, name: str, workers: int) -> Any:
    kind, steps = MODELS[name]
    rows = steps * BATCH * workers
    return spark.sparkContext.range(1, numSlices=1).flatMap(
        lambda _: ({"x": x, "y": y} for x, y in zip(*arrays(kind, rows), strict=True))
    )


WAYS = {"limit": 2, "two fed": 2, "one process": 1, "one fed": 1, "stock": 2}


def step_table(spark: Any, names: list[str]) -> Iterator[list[str]]:
    def feed(cluster: Any, name: str, workers: int) -> None:
        cluster.train(frame(spark, name, workers), TURNS, feed_timeout=3600, cache=True)

    with clusters(spark, WAYS, names, epochs, feed) as take_turn:
        for name in names:
            _, *turns = ({way: take_turn(way, name, turn) for way in WAYS} for turn in range(TURNS))
            ms = {way: 1000 * statistics.median(turn[way][0] for turn in turns) for way in WAYS}
            row = [
                name,
                f"{ms['limit']:.1f}",
                f"{ms['two fed']:.1f} ({ms['limit'] / ms['two fed']:.0%})",
                f"{ms['stock']:.1f}",
                f"{ms['one process']:.1f}",
                f"{ms['one fed']:.1f} ({ms['one process'] / ms['one fed']:.0%})",
                f"{2 * ms['one fed'] / ms['two fed']:.2f}x",
                f"{statistics.median(turn['two fed'][1] for turn in turns) / 1000:,.0f}",
            ]
            print(" | ".join(row), file=sys.stderr, flush=True)
            yield row


def pauses(args: tuple[bool, float], ctx: Any) -> list[float]:
    """Seconds to the end of the import, to the end of the first step, and between two epochs."""
    fed, began = args
    import keras
    import tensorflow as tf

    imported, ends, begins = time.time(), [], []
    with ctx.strategy().scope() if fed else tf.distribute.get_strategy().scope():
        model = build("tabular", keras)
    if fed:
        dataset = ctx.get_data_feed().dataset(BATCH, columns=("x", "y"))
    else:
        dataset = tf.data.Dataset.from_tensor_slices(arrays("floats", MODELS["tabular"][1] * BATCH)).batch(
            BATCH
        )
    callback = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: begins.append(len(ends)),
        on_train_batch_end=lambda batch, logs: ends.append(time.time()),
    )
    model.fit(dataset, epochs=2 + REPEATS, callbacks=[callback], shuffle=False, verbose=0)
    return [imported - began, ends[0] - began, statistics.median(ends[n] - ends[n - 1] for n in begins[2:])]


def pause_table(spark: Any) -> Iterator[list[str]]:
    for label, fed, cache in ("Limit", False, False), ("Fed, cached", True, True), ("Fed", True, False):
        with TFCluster.run(spark, pauses, (fed, time.time()), 2) as cluster:
            if fed:
                cluster.train(frame(spark, "tabular", 2), 2 + REPEATS, cache=cache)
            imported, first, between = map(max, zip(*cluster.shutdown(), strict=True))
        yield [label, f"{imported:.1f}", f"{first:.1f}", f"{1000 * between:.0f}"]


if __name__ == "__main__":
    from pyspark import cloudpickle

    logging.getLogger("tfos_feed").setLevel(logging.ERROR)  # Clusters wait long for their turns.
    for module in "common", "turns":
        cloudpickle.register_pickle_by_value(sys.modules[module])
    chosen = [name for name in MODELS if name in sys.argv[1:] or not sys.argv[1:]]
    with session("local[2]") as spark:
        if chosen:
            head = ["Model, ms a step", "Limit", "Two fed workers (of the limit)", "Stock strategy"]
            head += [
                "One process",
                "One fed worker (of that)",
                "Rows/s, two workers to one",
                "kB sent a step",
            ]
            print_table(head, list(step_table(spark, chosen)))
        if "pauses" in sys.argv[1:] or not sys.argv[1:]:
            head = [
                "Two workers",
                "run to TensorFlow's import, s",
                "run to the first step, s",
                "Between epochs, ms",
            ]
            print_table(head, list(pause_table(spark)))
