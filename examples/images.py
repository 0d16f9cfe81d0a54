"""Images from Spark's binaryFile source, decoded and augmented row by row in the workers."""

import tempfile
from pathlib import Path
from typing import Any

from tfos_feed import TFCluster, testing


def main_fun(args: None, ctx: Any) -> float:
    import keras
    import tensorflow as tf

    def decode(content: Any, label: Any) -> tuple[Any, Any]:
        image = tf.image.resize(tf.io.decode_png(content, channels=1), (24, 24)) / 255
        return tf.image.random_flip_left_right(tf.image.random_crop(image, (20, 20, 1))), label

    feed = ctx.get_data_feed()
    with ctx.strategy().scope():
        layers = [keras.layers.Conv2D(8, 3, activation="relu"), keras.layers.GlobalMaxPooling2D()]
        model = keras.Sequential([keras.Input((20, 20, 1)), *layers, keras.layers.Dense(1, "sigmoid")])
        model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
    dataset = feed.dataset(8, columns=("content", "label"), map=decode)
    history = model.fit(dataset, epochs=feed.num_epochs, verbose=2 * ctx.is_chief)
    return history.history["accuracy"][-1]


def draw_stripes(folder: Path, count: int) -> None:
    """PNG files of many sizes, under upright/ and level/."""
    import numpy as np
    import tensorflow as tf

    rng = np.random.default_rng(0)
    for number in range(count):
        size = rng.integers(24, 48)
        stripes = np.tile(np.arange(size) // 4 % 2 * 200, (size, 1)) + rng.integers(50, size=(size, size))
        kind, pixels = ("upright", stripes) if number % 2 else ("level", stripes.T)
        tf.io.write_file(str(folder / kind / f"{number}.png"), tf.io.encode_png(np.uint8(pixels)[..., None]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, testing.local_spark() as spark:
        draw_stripes(Path(folder), 301)
        files = spark.read.format("binaryFile").option("recursiveFileLookup", True).load(folder)
        labelled = files.selectExpr("content", "int(path LIKE '%/upright/%') AS label")
        report = TFCluster.run(spark, main_fun, None, 2).train(labelled, num_epochs=4)
        print(report)
        print(f"Accuracy: {report.results[0]:.2%}")
