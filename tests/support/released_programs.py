"""The programs that wrote `tests/released/`, and that read it again.

To freeze a release, put its `git archive` into an empty folder as `release.zip`, and there run
`python - < released_programs.py`, with this folder on the PYTHONPATH. So no path of the machine gets into a pickle.
Take `classification` from a run on the oldest versions, as Keras does not open what a newer Keras wrote.
Add the names that the release's docs show to `documented.json`.
"""

import functools
import sys
from pathlib import Path

ROWS = [(0, 0.5, "Åsa", bytearray(b"\xff\x00"), [1, 2]), (1, -2.0, None, bytearray(b"\xfe"), [])]
MODULES = "TFCluster TFManager TFNode TFParallel compat dfutil errors ml pipeline testing util"
PASSES = {"in-order": {}, "shuffled": {"shuffle": True, "seed": 1}}


def fit(args, ctx):
    from programs import linear_model

    feed, model = ctx.get_data_feed(), linear_model(optimizer="adam")
    restored = []
    import keras

    def note(_):
        restored.extend(each.numpy().tolist() for each in (*model.weights, *model.optimizer.variables))

    callbacks = [ctx.checkpoint_callback(), keras.callbacks.LambdaCallback(on_train_begin=note)]
    history = model.fit(feed.dataset(8), epochs=feed.num_epochs, callbacks=callbacks, verbose=0)
    return restored, history.epoch


def count_rows(options, ctx):
    """On two workers it is killed in mid-epoch."""
    import resuming

    kills = [84] if ctx.num_workers == 2 else []
    args = {"rows": 96, "kills": kills, "folder": ".", "every": {"every_steps": 3}, "options": options}
    return resuming.count_rows(args, ctx)


def one_weight(weight):
    import keras

    layer = keras.layers.Dense(1, "sigmoid", kernel_initializer=keras.initializers.Constant(weight))
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.0), "binary_crossentropy")
    return model


def export_a_sum(names, args, ctx):
    """Exports a model that adds the sum of the rows to its input."""
    import tensorflow as tf

    feed, total = names["TFNode.DataFeed"](ctx.mgr), 0.0
    while not feed.should_stop():
        total += sum(row[0] for row in feed.next_batch(args.batch_size))
    model = tf.Module()
    model.total = tf.Variable(total * args.factor, dtype="float64")
    model.serve = tf.function(
        lambda x: {"y": x + model.total}, input_signature=[tf.TensorSpec([None], "float64", "x")]
    )
    names["compat.export_saved_model"](model, args.export_dir, ctx.is_chief)


def public_names():
    import importlib

    found = {}
    for short in MODULES.split():
        module = importlib.import_module(f"tfos_feed.{short}")
        for name, value in vars(module).items():
            home = getattr(value, "__module__", None)
            is_own = home == module.__name__ or (short == "pipeline" and name.startswith("Has"))
            if name in getattr(module, "__all__", ()) or (is_own and not name.startswith("_")):
                found[f"{short}.{name}"] = value
    return found


def freeze():
    import pytest
    import released_programs as programs
    from programs import regression_rows

    from tfos_feed import TFCluster, TFNode, WorkerDiedError, compat, dfutil, ml, pipeline, testing
    from tfos_feed.TFNode import DataFeed

    def by_value(args, ctx):
        assert issubclass(pipeline.TFModel, has_batch_size) and TFNode.DataFeed is DataFeed
        assert encode([{"id": 1}]) and args.input_mode == mode.SPARK
        names = {"TFNode.DataFeed": DataFeed, "compat.export_saved_model": compat.export_saved_model}
        programs.export_a_sum(names, args, ctx)

    has_batch_size, mode = pipeline.HasBatchSize, TFCluster.InputMode
    encode = dfutil.toTFExample([("id", "bigint")])
    with testing.local_spark() as spark:
        rows = spark.sparkContext.parallelize(regression_rows(16), 1)
        TFCluster.run(spark, programs.fit, {"rate": 0.1}, 1, checkpoint_dir="checkpoints").train(rows, 2)
        Path("checkpoints/finished.json").unlink()  # As if the run had been cut off.
        for name, options in PASSES.items():
            with pytest.raises(WorkerDiedError):
                TFCluster.run(spark, programs.count_rows, options, 2, checkpoint_dir=name).train(
                    spark.sparkContext.range(96, numSlices=3)
                )
            Path("killed at 84").unlink()
        classifier = ml.KerasClassifier(programs.one_weight, featuresCol=["v"], weight=2.0)
        classifier.save("classifier")
        classifier.fit(spark.range(2).selectExpr("double(id) AS v", "id AS label")).save("classification")
        for name, train_fn in {
            "estimator": functools.partial(programs.export_a_sum, programs.public_names()),
            f"estimator-{sys.implementation.cache_tag}": by_value,
        }.items():
            estimator = pipeline.TFEstimator(train_fn, {"factor": 2}).setInputMapping({"v": "x"})
            estimator.setBatchSize(3).setExportDir("export").setOutputMapping({"y": "out"}).save(name)
        estimator.fit(spark.range(4).selectExpr("double(id) AS v")).save("model")
        frame = spark.createDataFrame(ROWS, "id long, x double, name string, raw binary, items array<long>")
        for compression in None, "gzip":
            dfutil.saveAsTFRecords(
                frame.coalesce(1), f"tfrecords-{compression or 'plain'}", compression=compression
            )


if __name__ == "__main__":
    sys.path.insert(0, "release.zip")
    freeze()
