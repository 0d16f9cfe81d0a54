"""A recommender from Parquet: an id history, strings, a map and a hashed vector. Usage: recommender.py FOLDER"""

import sys
from typing import Any

from pyspark.ml.feature import HashingTF

from tfos_feed import TFCluster, testing

ITEMS, HISTORY, WORDS = 200, 20, 1 << 18
STRINGS = ["country", "context.device"]  # The second is a key of a map.
OPTIONS = {
    "truncate": {"history": -HISTORY},  # The latest items.
    "fill_null": {"context.device": "unknown"},
}


def impressions(spark: Any) -> Any:
    """Made-up offers. One is taken if it has three of five merits, each of which shows in another column."""
    drawn = spark.range(30_000, numPartitions=4).selectExpr(
        "id",
        "int(rand(1) * 2) AS taste",
        f"1 + int(rand(100) * {ITEMS}) AS item",
        "element_at(array('de', 'fr', 'jp', 'us'), 1 + int(rand(200) * 4)) AS country",
        "if(rand(300) < 0.5, map('device', 'phone', 'os', 'linux'), map('referrer', 'mail')) AS context",
        "array(if(rand(400) < 0.5, 'sale', 'new'), concat('brand-', int(rand(500) * 50))) AS title",
        "int(rand(600) * 40) AS seen",
    )
    history = f"transform(sequence(0, seen), n -> 1 + taste + 2 * pmod(hash(id, n), {ITEMS // 2}))"
    merits = ["taste = 1", "item % 2 = 0", "country < 'g'", "size(context) = 2", "title[0] = 'sale'"]
    taken = " + ".join(f"int({merit})" for merit in merits)
    rows = drawn.selectExpr("*", f"{history} AS history", f"int({taken} >= 3) AS taken")
    return HashingTF(inputCol="title", outputCol="words", numFeatures=WORDS).transform(rows).drop("taste")


def main_fun(folder: str, ctx: Any) -> float:
    import keras
    from keras import layers

    feed = ctx.get_data_feed()
    with ctx.strategy().scope():
        lookups = {name: layers.StringLookup() for name in STRINGS}
        feed.adapt(lookups, **OPTIONS)

        inputs = {name: keras.Input((), dtype="string", name=name) for name in STRINGS}
        parts = [
            layers.Embedding(ids.vocabulary_size(), 2)(ids(inputs[name])) for name, ids in lookups.items()
        ]
        inputs["item"] = keras.Input((), dtype="int32", name="item")
        parts.append(layers.Embedding(ITEMS + 1, 4)(inputs["item"]))
        inputs["history"] = keras.Input((HISTORY,), dtype="int32", name="history")
        seen = layers.Embedding(ITEMS + 1, 4, mask_zero=True)(inputs["history"])  # Padding is 0.
        parts.append(layers.GlobalAveragePooling1D()(seen))
        inputs["words"] = keras.Input((WORDS,), sparse=True, name="words")
        parts.append(layers.Dense(2)(inputs["words"]))
        hidden = layers.Dense(16, "relu")(layers.Concatenate()(parts))
        model = keras.Model(inputs, layers.Dense(1, "sigmoid")(hidden))
        model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"])

    reading = {
        "columns": ({name: name for name in inputs}, "taken"),
        "pad": {"history": HISTORY},
        "dtypes": {"words": "sparse float32"},
        **OPTIONS,
    }
    dataset = feed.dataset(256, **reading)
    model.fit(dataset, epochs=feed.num_epochs, verbose=2 * ctx.is_chief)
    with ctx.output_dir(folder) as local:
        model.save(f"{local}/model.keras")
    return model.evaluate(feed.extra["test"].dataset(256, **reading), verbose=0)[1]


if __name__ == "__main__":
    with testing.local_spark() as spark:
        folder = sys.argv[1] if len(sys.argv) > 1 else "out/recommender"
        impressions(spark).write.parquet(f"{folder}/impressions", mode="overwrite")
        table = spark.read.parquet(f"{folder}/impressions")
        cluster = TFCluster.run(spark, main_fun, f"{folder}/model", 2)
        report = cluster.train(
            table.where("id % 10 > 0"), num_epochs=2, extra={"test": table.where("id % 10 = 0")}
        )
        print(report)
        print(f"Accuracy on the test rows: {report.results[0]:.2%}")
