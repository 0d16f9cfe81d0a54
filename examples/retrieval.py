"""Two towers, trained with in-batch negatives. The item tower then scores the whole catalogue by itself."""

from typing import Any

import numpy as np

from tfos_feed import testing
from tfos_feed.ml import KerasEstimator

USERS, ITEMS, GENRES, WIDTH = 200, 100, 10, 16


def build(feed: Any) -> Any:
    import keras
    from keras import layers, ops

    def tower(name: str, lookup: Any) -> Any:
        vectors = layers.Embedding(lookup.vocabulary_size(), WIDTH)
        return keras.Sequential([keras.Input((), dtype="string"), lookup, vectors], name=name)

    class InBatchSoftmax(keras.Loss):
        """Each user's own item has to beat those of the other rows, on all workers."""

        def call(self, _: Any, pairs: Any) -> Any:
            scores = ops.matmul(pairs[:, 0], ops.transpose(pairs[:, 1]))
            return ops.logsumexp(scores, axis=1) - ops.sum(pairs[:, 0] * pairs[:, 1], axis=1)

    lookups = {"user": layers.StringLookup(), "item": layers.StringLookup()}
    feed.adapt(lookups)
    inputs = {name: keras.Input((), dtype="string", name=name) for name in lookups}
    vectors = [tower(f"{name}_tower", lookups[name])(inputs[name]) for name in ("user", "item")]
    model = keras.Model(inputs, ops.stack(vectors, axis=1))
    model.compile(keras.optimizers.Adam(0.05), InBatchSoftmax())
    return model


if __name__ == "__main__":
    with testing.local_spark() as spark:
        # User n clicks on the items of the genre n % GENRES.
        clicks = spark.range(8000).selectExpr(
            f"concat('user ', id % {USERS}) AS user",
            f"concat('item ', id % {GENRES} + {GENRES} * int(rand(1) * {ITEMS // GENRES})) AS item",
            "1 AS clicked",
        )
        estimator = KerasEstimator(
            build,
            featuresCol={"user": "user", "item": "item"},
            labelCol="clicked",
            outputCols={"item_tower": "vector"},
            numWorkers=2,
            epochs=3,
            batchSize=64,
            seed=1,
        )
        model = estimator.fit(clicks)
        items = model.transform(spark.range(ITEMS).selectExpr("id", "concat('item ', id) AS item"))
        model.setOutputCols({"user_tower": "vector"})
        users = model.transform(spark.range(USERS).selectExpr("id", "concat('user ', id) AS user"))
        user_vectors, item_vectors = (
            np.array([row.vector for row in each.orderBy("id").collect()]) for each in (users, items)
        )
    best = np.argsort(-user_vectors @ item_vectors.T)[:, : ITEMS // GENRES]
    right = best % GENRES == np.arange(USERS)[:, None] % GENRES
    print(f"Accuracy of each user's {ITEMS // GENRES} nearest items: {right.mean():.2%}")
