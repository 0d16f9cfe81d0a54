"""A click-through model on string ids, whose export serves raw strings. Usage: click_through.py FOLDER"""

import sys
from typing import Any

from tfos_feed import TFCluster, compat, testing

IDS = ["user", "site", "ad"]


def clicks(spark: Any) -> Any:
    """Made-up impressions: ads with a number that ends in 0 to 2 are clicked, unless the price is high."""
    drawn = spark.range(20_000, numPartitions=4).selectExpr(
        "int(pow(rand(1), 2) * 500) AS u",
        "int(rand(100) * 40) AS s",
        "int(rand(200) * 100) AS a",
        "rand(300) * 900 AS price",
    )
    names = ["concat('user-', u) AS user", "concat('site-', s) AS site", "concat('ad-', a) AS ad"]
    return drawn.selectExpr(*names, "price", "int(a % 10 < 3 AND price < 700) AS clicked")


def main_fun(folder: str, ctx: Any) -> float:
    import keras
    from keras import layers

    feed = ctx.get_data_feed()
    with ctx.strategy().scope():
        prepare = {name: layers.StringLookup(name=f"{name}_ids") for name in IDS}
        prepare["price"] = layers.Normalization(axis=None)
        feed.adapt(prepare)  # Not layer.adapt, which would see this worker's rows alone.

        inputs = {name: keras.Input((), dtype="string", name=name) for name in IDS}
        parts = [
            layers.Embedding(prepare[name].vocabulary_size(), 4)(prepare[name](inputs[name])) for name in IDS
        ]
        inputs["price"] = keras.Input((), name="price")
        parts.append(layers.Reshape((1,))(prepare["price"](inputs["price"])))
        hidden = layers.Dense(16, "relu")(layers.Concatenate()(parts))
        model = keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))
        model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])

    dataset = feed.dataset(128, columns=({name: name for name in inputs}, "clicked"))
    history = model.fit(dataset, epochs=feed.num_epochs, verbose=2 * ctx.is_chief)
    compat.export_saved_model(model, f"{folder}/export", ctx.is_chief)
    with ctx.output_dir(folder) as local:
        model.save(f"{local}/model.keras")
    return history.history["accuracy"][-1]


if __name__ == "__main__":
    with testing.local_spark() as spark:
        folder = sys.argv[1] if len(sys.argv) > 1 else "out/click_through"
        report = TFCluster.run(spark, main_fun, folder, 2).train(clicks(spark), num_epochs=2)
        print(report)
        print(f"Accuracy: {report.results[0]:.2%}")
