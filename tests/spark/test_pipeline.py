import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import leaks
import numpy as np
import pytest
from programs import linear_model, regression_rows
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import SQLTransformer, VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.param import Param, Params
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder

from tfos_feed import compat, testing
from tfos_feed.pipeline import Namespace, TFEstimator, TFModel, TFParams


def fit_a_mean(args, ctx):
    """Exports a model that predicts `steps` times the mean label, whatever the features."""
    import tensorflow as tf

    feed, labels = ctx.get_data_feed(input_mapping=args.input_mapping), []
    while not feed.should_stop():
        labels += feed.next_batch(args.batch_size)["y"]
    model = tf.Module()
    model.mean = tf.Variable(args.steps * np.mean(labels) + args.offset)
    model.serve = tf.function(
        lambda x: {"guess": 0 * x[:, 0] + model.mean},
        input_signature=[tf.TensorSpec([None, 1], "float64", "x")],
    )
    compat.export_saved_model(model, args.export_dir, ctx.is_chief)


def train_keras(args, ctx):
    with ctx.strategy().scope():
        model = linear_model()
    model.fit(
        ctx.get_data_feed().dataset(args.batch_size, columns=("features", "label")),
        epochs=args.epochs,
        verbose=0,
    )
    compat.export_saved_model(model, args.export_dir, ctx.is_chief)


@pytest.mark.slow
def test_a_fitted_pipeline_is_saved_whole_on_any_file_system(spark, viewfs):
    import tensorflow as tf

    uri, local = viewfs
    rows = regression_rows(40)
    frame = spark.createDataFrame(
        [(*x.tolist(), float(y[0])) for x, y in rows], "a float, b float, c float, label float"
    )
    estimator = (
        TFEstimator(train_keras, {}).setInputMapping({"label": "y", "features": "x"}).setClusterSize(2)
    )
    estimator.setEpochs(2).setBatchSize(4).setExportDir(f"{uri}/export")
    fitted = Pipeline(stages=[VectorAssembler(inputCols=list("abc"), outputCol="features"), estimator]).fit(
        frame
    )
    fitted.stages[1].setOutputMapping({"output_0": "prediction"})
    fitted.save(f"{uri}/pipeline")
    exported = tf.saved_model.load(str(local / "export"))
    expected = exported.serve(np.stack([x for x, _ in rows]))
    shutil.rmtree(local / "export")
    PipelineModel.load(f"{uri}/pipeline").write().overwrite().save(f"{uri}/pipeline")
    scored = PipelineModel.load(f"{uri}/pipeline").transform(frame.drop("label"))
    assert scored.dtypes == [("prediction", "array<float>")]
    np.testing.assert_allclose([row.prediction for row in scored.collect()], expected, atol=1e-6)


@pytest.mark.slow
def test_cross_validation_scores_each_fit_with_its_own_model(spark, tmp_path):
    frame = spark.range(20).selectExpr("cast(id as double) as f", "5.0d as label")
    estimator = TFEstimator(fit_a_mean, {"offset": 0}).setInputMapping({"f": "x", "label": "y"})
    estimator.setExportDir(tmp_path / "export").setOutputMapping({"guess": "prediction"}).setKeepInputCols(
        True
    )
    grid = ParamGridBuilder().addGrid(estimator.steps, [3, 1]).build()
    pipeline = Pipeline(stages=[SQLTransformer(statement="select * from __THIS__"), estimator])
    tuned = CrossValidator(
        estimator=pipeline,
        estimatorParamMaps=grid,
        evaluator=RegressionEvaluator(),
        numFolds=2,
        seed=1,
        collectSubModels=True,
    ).fit(frame)
    assert tuned.avgMetrics == [10, 0]
    assert tuned.subModels[0][0].transform(frame).first().prediction == 15
    tuned.subModels = None
    tuned.save(str(tmp_path / "tuned"))
    assert CrossValidatorModel.load(str(tmp_path / "tuned")).transform(frame).first().asDict() == {
        "f": 0,
        "label": 5,
        "prediction": 5,
    }


def save_mixed_model(path, scale):
    import tensorflow as tf

    def serve(image, name):
        return {
            "total": tf.reduce_sum(image, [1, 2]) * scale,
            "same": image,
            "greeting": "hej " + name,
            "long": tf.strings.length(name) > 1,
        }

    model = tf.Module()
    specs = [tf.TensorSpec([None, 2, 2], name="image"), tf.TensorSpec([None], "string", "name")]
    model.serve = tf.function(serve, input_signature=specs, autograph=False)
    tf.saved_model.save(model, str(path), signatures={"mixed": model.serve})


@pytest.mark.slow
def test_transform_with_several_tensors_and_a_model_that_changes(spark, tmp_path):
    rows = [(Vectors.dense(1, 2, 3, 4), "Åsa", 1), (Vectors.sparse(4, [3], [7]), "B", 2)]
    frame = spark.createDataFrame(spark.sparkContext.parallelize(rows, 4), ["a.vector", "who", "id"])
    save_mixed_model(tmp_path, 1)
    model = (
        TFModel({}).setExportDir(str(tmp_path)).setSignatureDefKey("mixed").setTagSet("serve").setBatchSize(1)
    )
    model.setInputMapping({"a.vector": "image", "who": "name"})
    model.setOutputMapping({"total": "t", "same": "s", "greeting": "g", "long": "l"})
    scored = model.transform(frame)
    assert scored.dtypes == [("g", "string"), ("l", "boolean"), ("s", "array<array<float>>"), ("t", "float")]
    assert list(map(tuple, scored.collect())) == [
        ("hej Åsa", True, [[1, 2], [3, 4]], 10),
        ("hej B", False, [[0, 0], [0, 7]], 7),
    ]
    save_mixed_model(tmp_path, 2)
    kept = model.setOutputMapping({"total": "t"}).setKeepInputCols(True).transform(frame)
    assert list(map(tuple, kept.collect())) == [(*rows[0], 20), (*rows[1], 14)]
    for change, message in [
        ({model.input_mapping: {"vector": "image"}}, r"\['a.vector', 'who', 'id'\]"),
        ({model.input_mapping: {"id": "imag"}}, r"\['image', 'name'\]"),
        ({model.output_mapping: {"sum": "t"}}, r"\['greeting', 'long', 'same', 'total'\]"),
        ({model.output_mapping: {"total": "id"}}, "twice"),
        ({model.signature_def_key: "other"}, r"\['mixed'\]"),
        ({model.export_dir: str(tmp_path / "absent")}, "no file or folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.transform(frame, change)


@pytest.mark.slow
def test_transform_with_a_keras_file(spark, tmp_path):
    model, x = linear_model(), np.stack([x for x, _ in regression_rows(9)])
    model.save(tmp_path / "model.keras")
    frame = spark.createDataFrame([(row,) for row in x.tolist()], "v array<double>")
    stage = (
        TFModel({})
        .setModelDir(tmp_path / "model.keras")
        .setInputMapping({"v": "x"})
        .setOutputMapping({"output_0": "y"})
    )
    np.testing.assert_allclose([row.y for row in stage.transform(frame).collect()], model(x), atol=1e-6)
    stage.save(str(tmp_path / "stage"))
    [metadata] = (tmp_path / "stage/metadata").glob("part-*")
    assert json.loads(metadata.read_text())["tfosFeed"]["format"] == 1
    assert TFModel.load(str(tmp_path / "stage")).transform(frame).count() == 9


@pytest.mark.parametrize("is_a_stage", [True, False], ids=["a stage", "someone's model"])
def test_saving_without_overwrite_leaves_what_is_there_as_it_was(spark, tmp_path, is_a_stage):
    def stage(content):
        (tmp_path / "model.keras").write_text(content)
        return TFModel({}).setExportDir(tmp_path / "model.keras")

    place = tmp_path / "stage"
    stage("first").save(str(place))
    if not is_a_stage:
        shutil.rmtree(place / "metadata")
    with pytest.raises(FileExistsError, match=r"already exists.*overwrite\(\)"):
        stage("second").save(str(place))
    assert [file.read_text() for file in place.glob("model/*.keras")] == ["first"]
    stage("second").write().overwrite().save(str(place))
    assert [file.read_text() for file in place.glob("model/*.keras")] == ["second"]


def test_a_param_that_is_set_comes_before_args_and_those_before_a_default():
    estimator = TFEstimator(fit_a_mean, {"own": 1, "epochs": 7, "batch_size": 7}).setBatchSize(32)
    merged = estimator.merge_args_params()
    assert (merged.own, merged.epochs, merged.batch_size, merged.master_node) == (1, 7, 32, "chief")
    assert estimator.args == Namespace({"own": 1, "epochs": 7, "batch_size": 7}) and "own" in merged
    assert isinstance(estimator, TFParams) and TFEstimator(print, {}).merge_args_params().batch_size == 100
    assert list(Namespace(["program", "--flag"])) == ["program", "--flag"]


@pytest.mark.parametrize("setter", ["setExportDir", "setModelDir"])
def test_a_place_that_cannot_be_written_is_refused_before_training(spark, setter):
    estimator = getattr(TFEstimator(fit_a_mean, {}).setInputMapping({"id": "x"}), setter)(
        "nosuch://bucket/model"
    )
    with pytest.raises(ValueError, match="nosuch"):
        estimator.fit(spark.range(4))


def test_fits_side_by_side_with_only_a_model_dir_are_refused(spark, tmp_path):
    def wait(args, ctx):
        (tmp_path / "training").touch()
        leaks.wait_until((tmp_path / "refused").exists, 60)

    estimator = TFEstimator(wait, {}).setInputMapping({"id": "x"}).setModelDir(tmp_path / "model")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(estimator.fit, spark.range(4))
        try:
            leaks.wait_until((tmp_path / "training").exists, 60)
            with pytest.raises(ValueError, match="Another fit is exporting"):
                estimator.fit(spark.range(4))
        finally:
            (tmp_path / "refused").touch()
        first.result()


@pytest.mark.parametrize("owner", [lambda estimator: estimator, lambda _: Params._dummy()])
def test_a_param_from_outside_reaches_args_and_options_reach_the_cluster(spark, tmp_path, owner):
    def note(args, ctx):
        feed = ctx.get_data_feed()
        counts = [sum(map(len, each.batches(4, columns="id"))) for each in (feed, feed.validation)]
        (tmp_path / "seen").write_text(f"{args.rate} {os.environ['GIVEN']} {counts}")

    estimator = TFEstimator(note, {"rate": 0}).setInputMapping({"id": "x"})
    estimator.setClusterOptions({"env": {"GIVEN": "yes"}}).setTrainOptions({"validation": spark.range(3)})
    model = estimator.fit(spark.range(5), {Param(owner(estimator), "rate", ""): 0.5})
    assert (tmp_path / "seen").read_text() == "0.5 yes [5, 3]" and model.report.epochs[0].rows == 5


def test_next_batch_stacks_several_columns_for_one_tensor_as_transform_does(no_leaks):
    def main(mapping, ctx):
        return ctx.get_data_feed(input_mapping=mapping).next_batch(1)

    assert testing.run_in_process(main, {"c": "x", "b": "y", "a": "x"}, [(1, 2, 3)]) == {
        "x": [[3, 1]],
        "y": [2],
    }
