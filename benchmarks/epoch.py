"""A whole epoch on two workers, shuffled and uncached, from Parquet. Arguments choose the models; the default is all.

Its limit is the same two processes, each fitting half of the rows from memory by itself, plus Spark's bare scan.
"""

import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import turns
from common import bare_scan, print_table, session

ROWS, FILES, BATCH, WORKERS = 1 << 20, 4, 2048, 2
COLUMNS, IDS = [f"c{number}" for number in range(16)], 5000
MODELS = {
    "floats": "16 floats, Adam",
    "tables": "16 tables of 5,000 x 16, skewed ids, SGD",
    "loss": "A loss of the user's own",
    "norm": "A BatchNormalization after each layer",
}


def arrays(name: str, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng, shape = np.random.default_rng(seed), (rows, len(COLUMNS))
    x = rng.zipf(1.2, shape) % IDS if name == "tables" else rng.normal(size=shape).astype(np.float32)
    return x, rng.integers(2, size=(rows, 1)).astype(np.float32)


def focal(y_true: Any, y_pred: Any) -> Any:
    from keras import ops

    right = ops.where(y_true > 0, y_pred, 1 - y_pred)
    return -ops.mean(ops.square(1 - right) * ops.log(right + 1e-7), axis=-1)


def build(name: str) -> Any:
    import keras
    from keras import layers

    hidden = inputs = keras.Input((len(COLUMNS),), dtype="int64" if name == "tables" else "float32")
    if name == "tables":
        hidden = layers.Concatenate()([layers.Embedding(IDS, 16)(inputs[:, n]) for n in range(len(COLUMNS))])
    for units in 512, 256, 128:
        hidden = layers.Dense(units, "relu")(hidden)
        if name == "norm":
            hidden = layers.BatchNormalization()(hidden)
    model = keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))
    loss = focal if name == "loss" else "binary_crossentropy"
    model.compile("sgd" if name == "tables" else "adam", loss, metrics=["accuracy", keras.metrics.AUC()])
    return model


def prepare(way: str, name: str, ctx: Any) -> Callable[[], tuple[float]]:
    import keras

    with ctx.scope():
        model = build(name)
    if way == "fed":
        data = {"x": ctx.get_data_feed().dataset(BATCH, columns=(COLUMNS, ["y"]))}
    else:
        x, y = arrays(name, ROWS // WORKERS, ctx.rank)
        data = {"x": x, "y": y, "batch_size": BATCH}
    marks: list[float] = []

    def mark(*_: Any) -> None:
        marks.append(time.monotonic())

    def epoch() -> tuple[float]:
        callback = keras.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
        model.fit(**data, callbacks=[callback], verbose=0)
        return (marks[-1] - marks[-2],)

    return epoch


def table(spark: Any, name: str, folder: str) -> Any:
    (path := Path(folder, name)).mkdir()
    for number in range(FILES):
        x, y = arrays(name, ROWS // FILES, number)
        pandas.DataFrame(x, columns=COLUMNS).assign(y=y).to_parquet(path / f"{number}.parquet")
    return spark.read.parquet(str(path))


def rows(spark: Any, names: list[str], folder: str) -> Iterator[list[str]]:
    frames = {name: table(spark, name, folder) for name in names}

    def feed(cluster: Any, name: str, workers: int) -> None:
        cluster.train(frames[name], turns.TURNS, feed_timeout=3600)

    def scan(name: str) -> float:
        job, began = bare_scan(frames[name]), time.monotonic()
        job()
        return time.monotonic() - began

    with turns.clusters(spark, {"alone": WORKERS, "fed": WORKERS}, names, prepare, feed) as take_turn:
        for name in names:
            _, *timed = (
                (*take_turn("alone", name, turn), scan(name), *take_turn("fed", name, turn))
                for turn in range(turns.TURNS)
            )
            alone, scanned, fed = map(statistics.median, zip(*timed, strict=True))
            yield [
                MODELS[name],
                f"{alone:.1f}",
                f"{scanned:.1f}",
                f"{fed:.1f}",
                f"{(alone + scanned) / fed:.0%}",
            ]


if __name__ == "__main__":
    from pyspark import cloudpickle

    logging.getLogger("tfos_feed").setLevel(logging.ERROR)  # Clusters wait long for their turns.
    for module in "common", "turns":
        cloudpickle.register_pickle_by_value(sys.modules[module])
    if chosen := [name for name in MODELS if name in sys.argv[1:] or not sys.argv[1:]]:
        with session("local[2]") as spark, tempfile.TemporaryDirectory() as folder:
            head = [
                "Model, seconds an epoch",
                "Alone, from memory",
                "Bare scan",
                "Two fed workers",
                "Of the limit",
            ]
            print_table(head, list(rows(spark, chosen, folder)))
