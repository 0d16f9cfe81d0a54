"""A DataFrame with VectorAssembler features and a label, with validation, a cache and early stopping."""

from typing import Any

from pyspark.ml.feature import VectorAssembler

from tfos_feed import TFCluster, testing


def main_fun(args: None, ctx: Any) -> dict[str, list[float]]:
    import keras

    feed, columns = ctx.get_data_feed(), ("features", "label")
    with ctx.strategy().scope():
        model = keras.Sequential(
            [keras.Input((4,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(1, "sigmoid")]
        )
        model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy", metrics=["accuracy"])
    history = model.fit(
        feed.dataset(128, columns=columns),
        validation_data=feed.validation.dataset(512, columns=columns),
        epochs=feed.num_epochs,
        callbacks=[keras.callbacks.EarlyStopping(min_delta=0.01, patience=2)],
        verbose=2 * ctx.is_chief,
    )
    return history.history


if __name__ == "__main__":
    with testing.local_spark() as spark:
        points = spark.range(20_000).selectExpr(*(f"randn({ord(name) * 100}) AS {name}" for name in "abcd"))
        points = points.selectExpr("*", "int(a * b + c > 0) AS label")
        rows = VectorAssembler(inputCols=list("abcd"), outputCol="features").transform(points)
        training, validation = rows.randomSplit([0.9, 0.1], seed=0)
        with TFCluster.run(spark, main_fun, None, 2) as cluster:
            report = cluster.train(training, num_epochs=100, validation=validation, cache=True)
        print(report)
        print(
            f"Stopped after {len(report.epochs)} epochs. Accuracy: {report.results[0]['val_accuracy'][-1]:.2%}"
        )
