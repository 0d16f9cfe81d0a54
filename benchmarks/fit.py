"""What a `KerasClassifier`'s fit costs beyond its training: the time of a fit that has almost nothing to train on."""

import subprocess
import sys
from functools import partial
from typing import Any

import common

from tfos_feed.ml import KerasClassifier

ROWS = 256


def build() -> Any:
    import keras

    layers = [keras.Input((1,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential(layers)
    model.compile("adam", "binary_crossentropy")
    return model


def alone(processes: int) -> None:
    """The limit: fresh processes that import Keras and fit the same model from memory."""
    for each in [
        subprocess.Popen([sys.executable, __file__, "alone"], stderr=subprocess.DEVNULL)
        for _ in range(processes)
    ]:
        assert each.wait() == 0


if __name__ == "__main__" and sys.argv[1:] == ["alone"]:
    import numpy as np

    build().fit(np.zeros((ROWS, 1)), np.zeros(ROWS), verbose=0)
elif __name__ == "__main__":
    with common.session("local[2]") as spark:
        frame, table = (
            spark.range(ROWS).selectExpr("array(randn()) AS features", "id % 2 AS label").cache(),
            [],
        )
        for workers in 1, 2:
            estimator = KerasClassifier(build, numWorkers=workers)
            limit, ours = common.seconds_each(partial(alone, workers), partial(estimator.fit, frame))
            table.append([workers, f"{limit:.1f}", f"{ours:.1f}", f"{ours / limit:.2f}x"])
    common.print_table(["Workers", "Limit, s", "`fit`, s", "Ratio"], table)
