"""`tfos_feed.ml`, beside what Spark's own estimators do."""

import json
import types

import numpy as np
import programs
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import BinaryClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder, TrainValidationSplit

from tfos_feed import DataError
from tfos_feed.ml import KerasClassifier, KerasRegressionModel, KerasRegressor


def line(lr=0.1, width=1):
    import keras

    model = keras.Sequential([keras.Input((width,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(lr), "mse")
    return model


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_cross_validator_on_two_workers_scores_alike_in_a_new_process(spark, tmp_path):
    def build(lr):
        import keras

        class Own(keras.layers.Layer):
            def call(self, x):
                return 2 * x

        ones = keras.initializers.Constant([[-0.1], [0.1]])
        model = keras.Sequential(
            [keras.Input((2,)), Own(), keras.layers.Dense(1, "sigmoid", kernel_initializer=ones)]
        )
        model.compile(keras.optimizers.SGD(lr), "binary_crossentropy")
        return model

    frame = (
        spark.range(400)
        .selectExpr("id", "randn(1) AS a", "randn(9) AS b")
        .selectExpr("*", "int(a > b) AS label")
    )
    frame.write.parquet(str(tmp_path / "rows"))
    estimator = KerasClassifier(build, numWorkers=2, epochs=2, batchSize=16, lr=0.0, seed=1)
    tuned = CrossValidator(
        estimator=Pipeline(stages=[VectorAssembler(inputCols=["a", "b"], outputCol="features"), estimator]),
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.lr, [0.0, 0.5]).build(),
        evaluator=BinaryClassificationEvaluator(),
        numFolds=2,
        parallelism=2,
    ).fit(frame)
    best = tuned.bestModel.stages[1]
    assert tuned.avgMetrics[0] < 0.01 and tuned.avgMetrics[1] > 0.99 and best.getOrDefault("lr") == 0.5
    assert [epoch.rows for epoch in best.report.epochs] == [400, 400] and len(best.history["loss"]) == 2
    rows = tuned.transform(frame).collect()
    assert rows[0].__fields__ == [*frame.columns, "features", "rawPrediction", "probability", "prediction"]
    alone = best.getModel()(np.float32([row.features for row in rows])).numpy()
    np.testing.assert_allclose([row.probability for row in rows], np.hstack([1 - alone, alone]), atol=1e-6)
    assert [row.prediction for row in rows] == (alone[:, 0] > 0.5).tolist()
    tuned.save(str(tmp_path / "tuned"))
    source = """
        import json
        from pyspark.ml.tuning import CrossValidatorModel
        from tfos_feed import testing

        with testing.local_spark(1) as spark:
            tuned = CrossValidatorModel.load("tuned")
            rows = tuned.transform(spark.read.parquet("rows")).collect()
            grid = [value for point in tuned.getEstimatorParamMaps() for value in point.values()]
            print(json.dumps([grid, [row.probability[1] for row in sorted(rows)]]))
    """
    printed = programs.python(programs.script(source, tmp_path), cwd=tmp_path, PYTHONPATH="").stdout
    grid, there = json.loads(printed.splitlines()[-1])
    assert grid == [0, 0.5] and there == pytest.approx(alone[:, 0].tolist(), abs=1e-6)


@pytest.mark.slow
def test_build_has_all_of_keras(spark):
    def build():
        import gc

        import keras
        from sklearn.base import BaseEstimator

        assert gc.isenabled() and issubclass(keras.wrappers.SKLearnRegressor, BaseEstimator)
        weight = keras.initializers.Constant(3.0)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer=weight)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    frame = spark.range(2).selectExpr("array(1.0d) AS features", "1.0d AS label")
    assert KerasRegressor(build).fit(frame).history["loss"] == [4]


@pytest.mark.slow
def test_a_regressor_with_weights_and_validation_rows_in_a_split(spark, tmp_path):
    frame = spark.range(300).selectExpr(
        "randn(1) AS a", "randn(7) AS b", "id % 10 = 0 AS held", "id % 3 AS w"
    )
    frame = frame.selectExpr("*", "if(w = 0, 50, 2 * a - b) AS y")
    columns = {"featuresCol": ["a", "b"], "labelCol": "y", "weightCol": "w", "validationIndicatorCol": "held"}
    KerasRegressor(line, **columns, epochs=4, batchSize=8, width=2, lr=0.0).save(str(tmp_path / "estimator"))
    estimator = KerasRegressor.load(str(tmp_path / "estimator"))
    best = (
        TrainValidationSplit(
            estimator=estimator,
            estimatorParamMaps=ParamGridBuilder().addGrid(estimator.lr, [0.0, 0.05]).build(),
            evaluator=RegressionEvaluator(labelCol="y", weightCol="w"),
            parallelism=2,
        )
        .fit(frame)
        .bestModel
    )
    assert best.report.epochs[0].rows == 270 and best.history["val_loss"][-1] < 1e-3
    best.save(str(tmp_path / "model"))
    loaded = KerasRegressionModel.load(str(tmp_path / "model"))
    assert loaded.history == best.history
    assert loaded.transform(spark.sql("SELECT 3 AS b, 1 AS a")).first().prediction == pytest.approx(
        -1, abs=0.05
    )


@pytest.mark.slow
def test_a_classifier_over_named_inputs_with_logits_and_thresholds(spark):
    def build(feed):
        import keras

        inputs = {
            "site": keras.Input((), dtype="string"),
            "ids": keras.Input((2,), dtype="int64"),
            "words": keras.Input((2**16,), sparse=True),
        }
        lookup = keras.layers.StringLookup(output_mode="one_hot")
        feed.adapt({"attrs.site": lookup}, fill_null="none")
        ids = keras.layers.Flatten()(keras.layers.Embedding(9, 2)(inputs["ids"]))
        parts = [lookup(inputs["site"]), ids, keras.layers.Dense(2)(inputs["words"])]
        model = keras.Model(inputs, keras.layers.Dense(3)(keras.layers.Concatenate()(parts)))
        model.compile(keras.optimizers.Adam(0.1), keras.losses.CategoricalCrossentropy(from_logits=True))
        return model

    rows = [
        (
            {"site": "ab"[n % 3]} if n % 3 < 2 else {},
            [1, 2, 3][: n % 4],
            Vectors.sparse(2**16, [n % 5], [1]),
            n % 3,
        )
        for n in range(120)
    ]
    frame = spark.createDataFrame(rows, ["attrs", "history", "hashed", "label"])
    options = {
        "fill_null": {"attrs.site": "none"},
        "pad": {"history": 2},
        "truncate": {"history": -2},
        "dtypes": {"hashed": "sparse"},
    }
    features = {"site": "attrs.site", "ids": "history", "words": "hashed"}
    model = KerasClassifier(build, featuresCol=features, feedOptions=options, epochs=3, batchSize=8).fit(
        frame
    )
    scored = model.transform(frame).collect()
    assert [row.prediction for row in scored] == [row.label for row in scored]
    raw = np.exp([row.rawPrediction for row in scored])
    np.testing.assert_allclose(
        [row.probability for row in scored], raw / raw.sum(1, keepdims=True), atol=1e-6
    )
    assert {row.prediction for row in model.setThresholds([1, 1e-12, 1]).transform(frame).collect()} == {1}
    with pytest.raises(Exception, match=r"DataError.*feedOptions=\{'fill_null'"):
        model.setFeedOptions(options | {"fill_null": None}).transform(frame).collect()


@pytest.mark.slow
def test_a_struct_of_large_numbers_into_a_sigmoid_whose_loss_claims_logits(spark):
    def build():
        import keras

        def scaled(x):
            return keras.ops.divide(x, 1e7)

        inputs = {name: keras.Input((1,), name=name) for name in "ab"}
        gap = keras.layers.Lambda(scaled)(keras.layers.Subtract()(list(inputs.values())))
        model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid", kernel_initializer="ones")(gap))
        model.compile(keras.optimizers.SGD(0.0), keras.losses.BinaryCrossentropy(from_logits=True))
        return model

    frame = spark.range(2).selectExpr(
        "named_struct('a', 38000001 + id * 20000000, 'b', 48000001) AS s", "id AS label"
    )
    rows = KerasClassifier(build, featuresCol="s").fit(frame).transform(frame).collect()
    assert [row.probability[1] for row in rows] == pytest.approx(
        [1 / (1 + np.e), 1 / (1 + 1 / np.e)], abs=1e-5
    )
    assert [row.prediction for row in rows] == [0, 1]


@pytest.mark.slow
def test_a_subclassed_model_with_a_loss_of_its_own_on_mixed_columns(spark, tmp_path):
    def build():
        import keras

        class Squares(keras.losses.Loss):
            def call(self, y, out):
                return keras.ops.mean(keras.ops.square(y - out), -1)

        class Line(keras.Model):
            def __init__(self, **options):
                super().__init__(**options)
                self.dense = keras.layers.Dense(1)

            def call(self, x):
                return self.dense(x)

        model = Line()
        model.compile(keras.optimizers.SGD(0.2), Squares())
        return model

    frame = spark.range(2000).selectExpr("id % 2 AS a", "randn(1) AS b").selectExpr("*", "a + 2 * b AS label")
    estimator = KerasRegressor(
        build, featuresCol=["a", "b"], batchSize=8, clusterOptions={"checkpoint_dir": tmp_path}
    )
    assert RegressionEvaluator().evaluate(estimator.fit(frame).transform(frame)) < 0.01
    with pytest.raises(ValueError, match=r"finished\. Put 'resume': False into clusterOptions"):
        estimator.fit(frame)


@pytest.mark.slow
def test_more_classes_than_the_model_has_are_named(spark):
    with pytest.raises(DataError, match=r"labels go up to 4.*StringIndexer"):
        KerasClassifier(line, featuresCol=["id"], labelCol="id").fit(spark.range(5))


def test_wrong_arguments_are_refused_on_the_driver(spark):
    with pytest.raises(TypeError, match="units"):
        KerasClassifier(line, units=3)
    with pytest.raises(TypeError, match="'fit' would hide"):
        KerasClassifier(lambda fit: None, fit=3)
    with pytest.raises(TypeError, match="has to be a function"):
        KerasRegressor(types.SimpleNamespace(compile=None))
    with pytest.raises(ValueError, match="Decode inside the model"):
        KerasRegressor(line, feedOptions={"map": print})
    with pytest.raises(TypeError, match="units"):
        KerasRegressor(lambda units: None).fit(spark.range(1))
    with pytest.raises(ValueError, match=r"features.*\['id'\]"):
        KerasRegressor(line, labelCol="id").fit(spark.range(1))
    for label in ("'cat'", "-1", "0.5"):
        with pytest.raises(ValueError, match="StringIndexer"):
            KerasClassifier(line).fit(spark.sql(f"SELECT 1 AS features, {label} AS label"))


@pytest.mark.slow
def test_strategy_options_reach_the_workers(spark):
    def build():
        import keras

        model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization(momentum=0)])
        model.compile("sgd", "mse")
        return model

    with pytest.raises(TypeError, match="batchnorm"):
        KerasRegressor(build, strategyOptions={"batchnorm": "local"})
    frame = spark.range(4, numPartitions=1).selectExpr("double(id % 2 * 10 + id) AS v", "0D AS label")
    options = {"featuresCol": ["v"], "numWorkers": 2, "feedOptions": {"shuffle": False}}
    fitted = KerasRegressor(build, strategyOptions=lambda: {"batch_norm": "local"}, **options).fit(frame)
    assert fitted.getModel().layers[0].moving_variance.numpy() == [1]  # That of all rows is 31.25.


@pytest.mark.slow
def test_a_null_in_a_fit_advises_the_estimators_own_option(spark):
    frame = spark.sql("SELECT * FROM VALUES (1.0D, 1.0D), (NULL, 1.0D) AS t(`pad=a`, label)")
    with pytest.raises(DataError, match=r"Column 'pad=a' has a null.*feedOptions=\{'fill_null': \{'pad=a'"):
        KerasRegressor(line, featuresCol=["pad=a"]).fit(frame)
