"""Models and checkpoints between a thin client and a classic session, and the tutorial from that client."""

import json
import os
import sys
from pathlib import Path

import faults
import programs
import pytest
import resuming
from programs import CONNECT_URL, blocks, ids, run, script

from tfos_feed import WorkerDiedError

pytestmark = [pytest.mark.connect, pytest.mark.timeout(240)]


def in_classic(folder, function):
    source = f"""
        from {function.__module__} import {function.__name__}
        from tfos_feed import testing

        with testing.local_spark() as spark:
            {function.__name__}(spark, {str(folder)!r})
    """
    run([programs.full_python(), script(source, folder)], folder, environment=programs.full_environment)


def in_a_thin_client(folder, function):
    with faults.own_driver(folder, function) as driver:
        assert driver.wait(300) == 0, Path(folder, "log").read_text()[-6000:]


def test_the_tutorial_runs_from_a_thin_client_with_one_line_changed(spark, tmp_path):
    source, classic = "\n".join(blocks("docs/tutorial.md", "python")), "SparkSession.builder.getOrCreate()"
    assert source.count(classic) == 1
    source = source.replace(
        classic, f"SparkSession.builder.remote({os.environ[CONNECT_URL]!r}).getOrCreate()"
    )
    for absent in "py4j", "tensorflow":
        run([sys.executable, "-c", f"import {absent}"], tmp_path, code=1)
    printed = run(
        [sys.executable, script(source, tmp_path)], tmp_path, timeout=350, PATH="", JAVA_HOME=""
    ).stdout
    programs.assert_as_in_the_tutorial(printed)


def table(spark):
    return ids(spark, 96, 3).selectExpr("id", "sin(id) AS `x.1`", "string(id % 3) AS kind", "id % 2 AS label")


def fit_and_save(spark, folder):
    from pyspark.ml import Pipeline
    from pyspark.ml.feature import StringIndexer

    from tfos_feed.ml import KerasClassifier

    def build():
        import keras

        model = keras.Sequential(
            [
                keras.Input((2,), name="features"),
                keras.layers.Dense(4, "tanh"),
                keras.layers.Dense(1, "sigmoid"),
            ]
        )
        model.compile("adam", "binary_crossentropy")
        return model

    classifier = KerasClassifier(build, featuresCol=["x.1", "index"], numWorkers=2, epochs=2, seed=1)
    pipeline = Pipeline(stages=[StringIndexer(inputCol="kind", outputCol="index"), classifier])
    model, place = (
        pipeline.fit(table(spark)),
        f"{folder}/{'connect' if programs.over_connect() else 'classic'}",
    )
    pipeline.save(f"{place}/estimator")
    for _ in range(2):
        model.write().overwrite().save(f"{place}/model")
    model.stages[1].export(f"{place}/export")
    Path(place, "scores").write_text(json.dumps(scores(model, spark)))
    return pipeline


def scores(model, spark):
    return [row.probability[1] for row in model.transform(table(spark)).sort("id").collect()]


def load_the_others(spark, place):
    from pyspark.ml import Pipeline, PipelineModel

    from tfos_feed.pipeline import TFModel

    wanted, model = json.loads(Path(place, "scores").read_text()), PipelineModel.load(f"{place}/model")
    assert scores(model, spark) == wanted
    assert Pipeline.load(f"{place}/estimator").getStages()[1].getNumWorkers() == 2
    indexed = model.stages[0].transform(table(spark)).sort("id")
    rows = indexed.selectExpr(
        "array(float(`x.1`), float(index)) AS x", "1 AS X"
    )  # To Spark, they are one name.
    exported = TFModel({}).setExportDir(f"{place}/export").setInputMapping({"x": "features"})
    scored = exported.setKeepInputCols(True).transform(rows).collect()
    assert [row[2][0] for row in scored] == pytest.approx(wanted, abs=1e-6) and scored[0][1] == 1


def then_connect(spark, folder):
    from pyspark.ml.evaluation import BinaryClassificationEvaluator
    from pyspark.ml.tuning import CrossValidator

    pipeline = fit_and_save(spark, folder)
    load_the_others(spark, f"{folder}/classic")
    tuner = CrossValidator(
        estimator=pipeline, estimatorParamMaps=[{}], evaluator=BinaryClassificationEvaluator(), numFolds=2
    )
    assert scores(tuner.fit(table(spark)), spark) == json.loads(Path(folder, "classic/scores").read_text())


def test_a_fit_gives_the_classic_model_and_saved_stages_open_both_ways(spark, tmp_path):
    in_classic(tmp_path, fit_and_save)
    in_a_thin_client(tmp_path, then_connect)
    in_classic(tmp_path / "connect", load_the_others)


def resume(spark, folder, workers):
    return resuming.submit(spark, ids(spark, 603, 4), folder, workers, [200, 900], columns="id")


def resume_until_killed(spark, folder):
    with pytest.raises(WorkerDiedError):
        resume(spark, folder, 3)


def test_a_checkpoint_opens_both_ways(spark, tmp_path):
    resume_until_killed(spark, str(tmp_path))
    in_classic(tmp_path, resume_until_killed)
    report = resume(spark, tmp_path, 2)
    assert report.results[0][0] == [2] * 603 and report.resumed_from == 1 and report.resumed_step
    assert all(epoch.exact for epoch in report.epochs)


def in_api_mode_connect():
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[2]").config("spark.api.mode", "connect")
    settings = {"spark.ui.enabled": "false", "spark.connect.grpc.binding.address": "127.0.0.1"}
    with builder.config(map=settings).getOrCreate() as spark:
        assert "connect" in type(spark).__module__
        programs.assert_healthy(spark)


def test_spark_api_mode_connect(tmp_path, no_leaks):
    command = [programs.full_python(), "-c", "import test_both_ways as t; t.in_api_mode_connect()"]
    run(command, tmp_path, environment=programs.full_environment)
