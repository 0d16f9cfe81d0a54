"""`TFModel.transform` beside Spark's own `predict_batch_udf`, on the same SavedModel and batch size."""

import tempfile
from typing import Any

import common
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql.types import ArrayType, FloatType
from shapes import frame_of

from tfos_feed import compat
from tfos_feed.pipeline import TFModel


def measure(spark: Any, folder: str, width: int, rows: int, kept: int) -> list[str]:
    import keras

    layers = [keras.Input((width,), name="x"), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
    compat.export_saved_model(keras.Sequential(layers), folder, is_chief=True)

    def load() -> Any:
        import tensorflow as tf

        model = tf.saved_model.load(folder)
        return lambda x: model.signatures["serving_default"](x=tf.constant(x))["output_0"].numpy()

    others = [f"double(id + {number}) AS c{number}" for number in range(kept)]
    frame = frame_of(f"transform(sequence(1, {width}), k -> float(k + id % 7)) AS x", *others)(
        spark, rows
    ).cache()
    udf = predict_batch_udf(
        load, return_type=ArrayType(FloatType()), batch_size=common.BATCH, input_tensor_shapes=[[width]]
    )
    stage = TFModel({}).setExportDir(folder).setInputMapping({"x": "x"}).setOutputMapping({"output_0": "y"})
    stage.setBatchSize(common.BATCH).setKeepInputCols(bool(kept))
    plans = frame.select(*["*"] * bool(kept), udf("x").alias("y")), stage.transform(frame)
    theirs, ours = common.seconds_each(*(plan.write.format("noop").mode("overwrite").save for plan in plans))
    return [
        f"`array<float>[{width}]`" + f", and {kept} more columns that are kept" * bool(kept),
        f"{rows / theirs:,.0f}",
        f"{rows / ours:,.0f}",
        f"{theirs / ours:.2f}x",
    ]


if __name__ == "__main__":
    with common.session() as session, tempfile.TemporaryDirectory() as scratch:
        table = [
            measure(session, f"{scratch}/{rows}", width, rows, kept)
            for width, rows, kept in [(16, 500_000, 0), (784, 100_000, 0), (16, 200_000, 200)]
        ]
    common.print_table(["Input", "`predict_batch_udf`, rows/s", "`TFModel`, rows/s", "Ratio"], table)
