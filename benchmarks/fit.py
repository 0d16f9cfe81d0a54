"""What a `KerasClassifier`'s fit costs beyond its training: the time of a fit that has almost nothing to train on."""

import logging
import time
from functools import partial
from typing import Any

import common
import numpy as np
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

from tfos_feed.ml import KerasClassifier

ROWS = 256
COLD, WARM = {"keep_warm": 0}, {"keep_warm": 300}


def build(lr: float = 0.001) -> Any:
    import keras

    layers = [keras.Input((1,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adam(lr), "binary_crossentropy")
    return model


def plain_keras() -> None:
    """In this process, which has imported it."""
    build().fit(np.zeros((ROWS, 1)), np.zeros(ROWS), verbose=0)


def one_fit(frame: Any, workers: int) -> list[Any]:
    losses = set()

    def fit(options: dict[str, int]) -> None:
        estimator = KerasClassifier(build, numWorkers=workers, seed=1, clusterOptions=options)
        losses.add(tuple(estimator.fit(frame).history["loss"]))

    plain, cold, warm = common.seconds_each(plain_keras, partial(fit, COLD), partial(fit, WARM))
    assert len(losses) == 1, f"warm and cold fits differ: {losses}"
    return [f"numWorkers={workers}", f"{plain:.1f}", f"{cold:.1f}", f"{warm:.1f}", f"{warm / cold:.2f}x"]


def cross_validation(frame: Any) -> list[Any]:
    """Four rates in three folds, and the best rate once more. It is timed once."""

    def seconds(options: dict[str, int]) -> float:
        estimator = KerasClassifier(build, lr=0.001, clusterOptions=options)
        grid = ParamGridBuilder().addGrid(estimator.lr, [0.001, 0.003, 0.01, 0.03]).build()
        began = time.monotonic()
        CrossValidator(
            estimator=estimator, estimatorParamMaps=grid, evaluator=BinaryClassificationEvaluator()
        ).fit(frame)
        return time.monotonic() - began

    warm, cold = seconds(WARM), seconds(COLD)
    return ["`CrossValidator` of 12 fits", "", f"{cold:.0f}", f"{warm:.0f}", f"{warm / cold:.2f}x"]


if __name__ == "__main__":
    logging.getLogger("tfos_feed").setLevel(logging.ERROR)
    with common.session("local[2]") as spark:
        rows = spark.range(ROWS).selectExpr("array(randn(1)) AS features", "id % 2 AS label").cache()
        table = [one_fit(rows, 1), one_fit(rows, 2), cross_validation(rows)]
    common.print_table(["Fit", "Plain Keras, s", "Cold, s", "Warm, s", "Warm to cold"], table)
