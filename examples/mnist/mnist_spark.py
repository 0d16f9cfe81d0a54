"""Trains a digit classifier on Spark data, or scores with it. Run it with spark-submit or with python.

Exit codes: 0 done; 1 failed; 2 wrong arguments or input; 75 failed in a way that another try may pass.
"""

import argparse
import os
import sys
from typing import Any

if os.environ.get("SPARK_HOME"):
    import findspark

    findspark.init()
os.environ.setdefault("PYSPARK_PYTHON", sys.executable)

import mnist_data
from pyspark.sql import SparkSession

from tfos_feed import ClusterError, DataError, TFCluster


def build_model() -> Any:
    import keras
    from keras import layers

    model = keras.Sequential(
        [
            keras.Input((mnist_data.PIXELS,), name="image"),
            layers.Rescaling(1 / 255),
            layers.Reshape((28, 28, 1)),
            layers.Conv2D(16, 5, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def train_fun(args: argparse.Namespace, ctx: Any) -> float | None:
    if ctx.job_name == "ps":
        return None  # Keras 3 trains by all-reduce, and has no use for a parameter server.
    with ctx.output_dir(args.model):
        pass  # Entering checks the place, before any time has gone into training.

    import keras

    feed = ctx.get_data_feed()
    with ctx.strategy().scope():
        model = build_model()

    def cap_steps(batch: int, logs: Any) -> None:
        model.stop_training = int(model.optimizer.iterations.numpy()) >= args.steps

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=cap_steps)] if args.steps else []
    callbacks += [ctx.checkpoint_callback()] if args.checkpoint_dir else []
    digits = feed.dataset(args.batch_size)
    model.fit(digits, epochs=feed.num_epochs, callbacks=callbacks, verbose=2 * ctx.is_chief)
    _, accuracy = model.evaluate(feed.validation.dataset(256), verbose=0)
    with ctx.output_dir(args.model) as folder:
        if ctx.is_chief:
            model.save(f"{folder}/model.keras")
            model.export(f"{folder}/export", verbose=False)
    return accuracy


def score_fun(args: argparse.Namespace, ctx: Any) -> None:
    import keras

    model = keras.models.load_model(ctx.input_path(f"{args.model}/model.keras"))
    feed = ctx.get_data_feed(train_mode=False)
    for images, labels in feed.batches(args.batch_size):
        feed.batch_results(
            zip(labels.tolist(), model.predict_on_batch(images).argmax(1).tolist(), strict=True)
        )


def held_out(sc: Any, args: argparse.Namespace, digits: Any) -> tuple[Any, Any]:
    """The digits to train on, and those to measure the accuracy on."""
    if args.test_images:
        return digits, mnist_data.load(sc, args.test_images, args.test_labels, args.format)
    numbered = digits.zipWithIndex()
    return numbered.filter(lambda pair: pair[1] % 10).keys(), numbered.filter(
        lambda pair: not pair[1] % 10
    ).keys()


def train(sc: Any, args: argparse.Namespace, digits: Any) -> None:
    training, test = held_out(sc, args, digits)
    recovery = {"max_restarts": args.max_restarts, "checkpoint_dir": args.checkpoint_dir}
    with TFCluster.run(sc, train_fun, args, args.cluster_size, args.num_ps, **recovery) as cluster:
        report = cluster.train(training, args.epochs, validation=test)
        accuracy = cluster.shutdown()[0]
    print(report)
    print(f"Saved the model to {args.model}/model.keras")
    print(f"Accuracy on {test.count():,} held-out digits: {accuracy:.2%}")


def score(sc: Any, args: argparse.Namespace, digits: Any) -> None:
    with TFCluster.run(sc, score_fun, args, args.cluster_size) as cluster:
        results = cluster.inference(digits).cache()
        results.map(lambda pair: f"{pair[0]},{pair[1]}").saveAsTextFile(args.output)
        accuracy = results.map(lambda pair: pair[0] == pair[1]).mean()
    print(f"Wrote a line of label,prediction for each digit to {args.output}")
    print(f"Accuracy on {digits.count():,} digits: {accuracy:.2%}")


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster_size", type=int, default=2, help="the number of nodes")
    parser.add_argument(
        "--images", required=True, help="a CSV file or folder; with --format tfr, the TFRecords"
    )
    parser.add_argument("--labels", help="a CSV file or folder, with a digit or ten one-hot values a row")
    parser.add_argument("--format", choices=["csv", "tfr"], default="csv")
    parser.add_argument("--mode", choices=["train", "inference"], default="train")
    parser.add_argument("--model", default="mnist_model", help="a folder, on any file system of Spark's")
    parser.add_argument("--output", default="predictions", help="a new folder for --mode inference")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch_size", type=int, default=32, help="for each worker")
    return parser


def main() -> int:
    parser = arguments()
    parser.add_argument("--steps", type=int, default=0, help="a cap on the steps of all epochs together")
    parser.add_argument("--test_images", help="held-out digits; without them, every tenth digit is held out")
    parser.add_argument("--test_labels")
    parser.add_argument("--num_ps", type=int, default=0, help="how many of the nodes are parameter servers")
    parser.add_argument("--max_restarts", type=int, default=0)
    parser.add_argument("--checkpoint_dir")
    args = parser.parse_args()
    with SparkSession.builder.appName("mnist_spark").getOrCreate() as spark:
        sc = spark.sparkContext
        sc.setLogLevel("WARN")
        try:
            digits = mnist_data.load(sc, args.images, args.labels, args.format)
            (train if args.mode == "train" else score)(sc, args, digits)
        except (ClusterError, ValueError) as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            return 2 if isinstance(error, DataError | ValueError) else 75 if error.retryable else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
