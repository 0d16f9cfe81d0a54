"""The digit classifier as a Spark ML pipeline: fit and save it, or load it and score."""

from typing import Any

import mnist_spark  # First, as it finds Spark.

# isort: split
import mnist_data
from pyspark import cloudpickle
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.feature import SQLTransformer
from pyspark.sql import SparkSession

from tfos_feed import compat
from tfos_feed.pipeline import TFEstimator

cloudpickle.register_pickle_by_value(mnist_spark)

MOST_LIKELY = "SELECT label, array_position(scores, array_max(scores)) - 1 AS prediction FROM __THIS__"


def train_fn(args: Any, ctx: Any) -> None:
    with ctx.strategy().scope():
        model = mnist_spark.build_model()
    digits = ctx.get_data_feed().dataset(args.batch_size, columns=("image", "label"))
    model.fit(digits, epochs=args.epochs, verbose=2 * ctx.is_chief)
    compat.export_saved_model(model, args.export_dir, ctx.is_chief)


def main() -> None:
    args = mnist_spark.arguments().parse_args()
    with SparkSession.builder.appName("mnist_pipeline").getOrCreate() as spark:
        spark.sparkContext.setLogLevel("WARN")
        digits = mnist_data.load(spark.sparkContext, args.images, args.labels, args.format)
        frame = digits.map(lambda digit: (digit[0].tolist(), digit[1])).toDF("image array<short>, label int")
        if args.mode == "train":
            estimator = (
                TFEstimator(train_fn, {})
                .setInputMapping({"image": "image", "label": "label"})
                .setOutputMapping({"output_0": "scores"})
                .setKeepInputCols(True)
                .setClusterSize(args.cluster_size)
                .setEpochs(args.epochs)
                .setBatchSize(args.batch_size)
                .setExportDir(f"{args.model}/export")
            )
            fitted = Pipeline(stages=[estimator, SQLTransformer(statement=MOST_LIKELY)]).fit(frame)
            fitted.write().overwrite().save(f"{args.model}/pipeline")
            print(f"Saved the pipeline to {args.model}/pipeline")
        else:
            scored = PipelineModel.load(f"{args.model}/pipeline").transform(frame).cache()
            scored.write.csv(args.output)
            digits, right = scored.count(), scored.where("label = prediction").count()
            print(f"Accuracy on {digits:,} digits: {right / digits:.2%}")


if __name__ == "__main__":
    main()
