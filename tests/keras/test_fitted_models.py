"""Promise 13: the model that scores is the model that was trained. And `KerasEstimator`, which takes any model."""

import pickle

import awkward_layers as awkward
import numpy as np
import pandas
import pytest
from awkward_layers import AWKWARD

from tfos_feed import ClusterError, DataError
from tfos_feed.ml import KerasClassifier, KerasEstimator, KerasModel, KerasRegressor
from tfos_feed.pipeline import TFModel

pytestmark = pytest.mark.slow


def predicting_to(file, inputs):
    """Callbacks that note what the trained model itself gives. `inputs` makes its inputs."""

    def callbacks():
        import keras

        class Note(keras.callbacks.Callback):
            def on_train_end(self, logs=None):
                results = keras.tree.map_structure(np.asarray, self.model(inputs()))
                file.write_bytes(pickle.dumps(results))

        return [Note()]

    return callbacks


def tensors():
    import tensorflow as tf

    return dict(zip(("x", "word"), map(tf.constant, awkward.rows()), strict=True))


def fit_awkward(spark, file, makers, workers):
    def build():
        import keras

        return awkward.model_of(keras, makers)

    x, words = awkward.rows()
    table = [(a.tolist(), word, float(a[0])) for a, word in zip(x, words, strict=True)]
    frame = spark.createDataFrame(table, "x array<float>, word string, y double")
    estimator = KerasEstimator(
        build,
        featuresCol={"x": "x", "word": "word"},
        labelCol={f"after_{make.__name__}": "y" for make in makers},
        callbacks=predicting_to(file, tensors),
        numWorkers=workers,
        batchSize=4,
    )
    return estimator.fit(frame), frame, pickle.loads(file.read_bytes())


def assert_scores(model, frame, trained):
    scored = model.transform(frame).toPandas()
    assert set(scored.columns) == {*frame.columns, *trained}
    for name, values in trained.items():
        np.testing.assert_allclose(scored[name], values[:, 0], atol=1e-6, err_msg=name)


def test_the_trained_fitted_reloaded_and_exported_model_agree_on_every_row(spark, tmp_path, viewfs):
    import tensorflow as tf

    model, frame, trained = fit_awkward(spark, tmp_path / "trained", AWKWARD, 2)
    model.save(str(tmp_path / "stage"))
    loaded = KerasModel.load(str(tmp_path / "stage"))
    for each in model, loaded:
        assert_scores(each, frame, trained)
        with pytest.raises(ValueError, match=f"getModel.*'({'|'.join(m.__name__ for m in AWKWARD)})'"):
            each.getModel()
    uri, folder = viewfs
    loaded.export(uri)
    exported = tf.saved_model.load(str(folder))
    for served in exported.signatures["serving_default"](**tensors()), exported.serve(tensors()):
        for name, values in trained.items():
            np.testing.assert_allclose(served[name], values, atol=1e-6, err_msg=name)
    stage = TFModel({}).setExportDir(uri).setInputMapping({"x": "x", "word": "word"})
    assert_scores(stage.setScalarOutputs(list(trained)).setKeepInputCols(True), frame, trained)


def test_a_model_that_calls_python_scores_and_is_not_exported(spark, tmp_path):
    makers = [awkward.python_call, awkward.word_line_ends]
    model, frame, trained = fit_awkward(spark, tmp_path / "trained", makers, 1)
    model.save(str(tmp_path / "stage"))
    assert_scores(KerasModel.load(str(tmp_path / "stage")), frame, trained)
    with pytest.raises(ValueError, match="calls Python"):
        model.export(tmp_path / "export")


@pytest.mark.parametrize("make", AWKWARD)
def test_a_layer_that_keras_format_would_change_is_named(tmp_path, make):
    import keras

    from tfos_feed._ml.fitting import keras_copy
    from tfos_feed._ml.forward import Forward

    def plain_words(k):
        return k.layers.StringLookup(vocabulary=["north"], output_mode="one_hot", name="word_plain")

    model = awkward.model_of(keras, [lambda k: k.layers.Dense(2, name="plain"), plain_words, make])
    copy = keras_copy.checked(model, Forward(model, None), tensors(), tmp_path)
    assert copy.file is None and repr(make.__name__) in copy.why_not


def test_get_model_checks_again_in_the_process_that_loads_it(spark):
    def build():
        import os

        import keras

        class ByProcess(keras.Layer):
            def call(self, x):
                return x * (2.0 if "TF_CONFIG" in os.environ else 3.0) + keras.random.normal([1], stddev=0)

        layers = [keras.layers.Dense(2), ByProcess(name="by_process"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((1,)), *layers])
        model.compile("sgd", "mse")
        return model

    model = KerasRegressor(build, featuresCol=["id"], labelCol="id").fit(spark.range(3))
    with pytest.raises(ValueError, match="'by_process' no longer gives"):
        model.getModel()


def test_several_outputs_and_one_tower_with_only_its_own_column(spark):
    def build():
        import keras
        from keras import layers

        inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "item")}
        towers = [
            keras.Sequential([keras.Input((), dtype="int64"), layers.Embedding(5, 3)], name=f"{name}_tower")(
                each
            )
            for name, each in inputs.items()
        ]
        both = layers.Concatenate()(towers)
        heads = [layers.Dense(1, "sigmoid", name="click")(both), layers.Dense(2, name="watch")(both)]
        model = keras.Model(inputs, heads)
        model.compile("sgd", {"click": lambda y, p: (y - p) ** 2, "watch": "mse"})
        return model

    frame = spark.range(20).selectExpr(
        "id % 5 AS u", "id % 4 AS i", "id % 2 AS c", "id / 9 AS a", "id / 7 AS b"
    )
    columns = {"featuresCol": {"user": "u", "item": "i"}, "labelCol": {"click": "c", "watch": ["a", "b"]}}
    with pytest.raises(ValueError, match=r"outputCols names \['tower'\].*'item_tower'"):
        KerasEstimator(build, **columns, outputCols={"tower": "v"}).fit(frame)
    model = KerasEstimator(build, **columns).fit(frame)
    scored, plain = model.transform(frame), model.getModel()
    assert scored.dtypes[-2:] == [("click", "double"), ("watch", "array<float>")]
    click, watch = plain({"user": np.arange(20) % 5, "item": np.arange(20) % 4})
    np.testing.assert_allclose(
        [[r.click, *r.watch] for r in scored.collect()], np.hstack([click, watch]), atol=1e-6
    )
    items = model.setOutputCols({"item_tower": "vector"}).transform(spark.range(5).toDF("i"))
    table = plain.get_layer("item_tower").get_weights()[0]
    np.testing.assert_allclose([row.vector for row in items.collect()], table, atol=1e-6)
    with pytest.raises(ValueError, match="There is no column 'u'"):
        model.setOutputCols({"click": "p"}).transform(spark.range(5).toDF("i"))
    with pytest.raises(ValueError, match=r"has no \['nothing'\].*'user_tower'"):
        model.setOutputCols({"nothing": "p"}).transform(frame)


def test_a_subclass_that_needs_no_label_and_the_columns_after_transform(spark, tmp_path):
    def build():
        import keras

        class Coder(keras.Model):
            def __init__(self):
                super().__init__()
                self.inward, self.outward = keras.layers.Dense(1), keras.layers.Dense(2)

            def call(self, x):
                return {"code": (code := self.inward(x)), "again": self.outward(code)}

            def compute_loss(self, x, y, y_pred, sample_weight, training=True):
                assert y is None
                errors = keras.ops.mean((keras.ops.cast(x, "float32") - y_pred["again"]) ** 2, 1)
                return keras.ops.mean(errors * keras.ops.cast(sample_weight, "float32"))

        model = Coder()
        model.compile(keras.optimizers.Adam(0.1))
        return model

    rows = spark.range(64).selectExpr("concat('r', id) AS key", "id / 64 AS a", "id / 32 AS `b.c`", "1 AS w")
    options = {"featuresCol": ["a", "b.c"], "labelCol": None, "weightCol": "w", "outputCols": {"code": "z"}}
    KerasEstimator(build, **options, epochs=4, batchSize=4, seed=1).save(str(tmp_path / "estimator"))
    model = KerasEstimator.load(str(tmp_path / "estimator")).fit(rows)
    assert model.history["loss"][-1] < 0.01
    scored = model.transform(rows)
    assert scored.drop(rows["key"]).columns == ["a", "b.c", "w", "z"]
    other = spark.createDataFrame([("r1",), ("r2",)], "key string")
    assert scored.join(other, rows.key == other.key).where(rows.a > 1 / 60).count() == 1
    assert model.transform(rows.alias("t")).select("t.key", "z").count() == 64
    assert model.transform(rows.select("*", "key")).columns == [*rows.columns, "key", "z"]
    one_by_one = model.copy().setScoringBatchSize(1).transform(rows).collect()
    assert [row.z for row in one_by_one] == pytest.approx([row.z for row in scored.collect()], abs=1e-6)
    for call in model.transform, KerasEstimator(build).fit, TFModel({}).transform:
        with pytest.raises(TypeError, match=r"pandas DataFrame.*createDataFrame"):
            call(pandas.DataFrame({"a": [1]}))


def test_a_loss_of_ones_own_needs_the_labels_encoding(spark):
    def build():
        import keras

        model = keras.Sequential(
            [keras.Input((1,)), keras.layers.CategoryEncoding(4), keras.layers.Dense(4, "softmax")]
        )
        model.compile(
            keras.optimizers.Adam(0.2), lambda y, p: -keras.ops.sum(y * (1 - p) * keras.ops.log(p), -1)
        )
        return model

    frame = spark.range(200).selectExpr("id % 4 AS a", "(id + 1) % 4 AS label")
    estimator = KerasClassifier(build, featuresCol=["a"], batchSize=4)
    with pytest.raises(ValueError, match=r"one-hot.*labelEncoding"):
        estimator.fit(frame)
    scored = estimator.setLabelEncoding("one_hot").fit(frame).transform(frame)
    assert scored.where("prediction != label").count() == 0


def test_keras_own_losses_are_known_by_their_function():
    import functools

    import keras

    from tfos_feed._core.labels import is_one_hot
    from tfos_feed._ml.fitting.goals import _function_in_keras

    class CategoricalOfMine(keras.losses.CategoricalCrossentropy):
        pass

    losses = keras.losses
    by_index = "sparse_categorical_crossentropy", "crossentropy", losses.CategoricalGeneralizedCrossEntropy()
    one_hot = (
        "mse",
        "kl_divergence",
        "CategoricalHinge",
        functools.partial(losses.categorical_crossentropy, axis=-1),
    )
    found = [is_one_hot("auto", 3, _function_in_keras(loss)) for loss in (*by_index, *one_hot)]
    assert found == [False] * 3 + [True] * 4
    assert _function_in_keras(CategoricalOfMine()) is None and not is_one_hot("auto", 1, None)


def test_a_fit_that_comes_to_nan_names_the_columns_or_says_that_none_held_any(spark):
    def build(lr):
        import keras

        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(lr), "mse")
        return model

    frame = spark.range(64).selectExpr(
        "id / 64 AS age",
        "if(id = 50, double('nan'), 1.0D) AS income",
        "array(1.0F, if(id = 9, float('nan'), 0F)) AS pair",
        "id / 99 AS label",
    )
    estimator = KerasRegressor(build, featuresCol=["age", "income", "pair"], lr=0.01, batchSize=2)
    with pytest.raises(DataError, match=r"loss became nan.*\['income', 'pair'\].*feedOptions=\{'fill_null'"):
        estimator.fit(frame)
    with pytest.raises(ClusterError, match="No column held NaN or infinity"):
        estimator.setFeedOptions({"fill_null": 0}).fit(frame, {estimator.lr: 1e9})


def test_what_would_fail_after_the_last_epoch_fails_before_the_first_in_the_users_words(spark, tmp_path):
    def build():
        import keras
        import tensorflow as tf

        class Eager(keras.layers.Identity):
            def call(self, x):
                assert tf.executing_eagerly(), "it takes no pad=True in a graph"
                return x

        model = keras.Sequential([keras.Input((1,)), Eager(), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    def callbacks():
        (tmp_path / "trains").touch()
        return []

    with pytest.raises(ClusterError, match="it takes no pad=True in a graph"):
        KerasRegressor(build, featuresCol=["id"], labelCol="id", callbacks=callbacks).fit(spark.range(3))
    assert not (tmp_path / "trains").exists()


@pytest.mark.parametrize("name", ["model.h5", "model.hdf5"])
def test_an_hdf5_file_is_scored(spark, tmp_path, name):
    from programs import linear_model

    (model := linear_model(1)).save(tmp_path / name)
    stage = TFModel({"export_dir": tmp_path / name, "input_mapping": {"id": "x"}})
    scores = [row[0] for row in stage.transform(spark.range(3)).collect()]
    np.testing.assert_allclose(scores, model(np.arange(3.0)[:, None]), atol=1e-6)


@pytest.mark.parametrize(("width", "any_size"), [(None, False), (4, True)])
def test_a_model_that_pads_to_its_batch_gets_no_larger_batches(tmp_path, width, any_size):
    import keras
    import tensorflow as tf

    from tfos_feed._ml.fitting import keras_copy
    from tfos_feed._ml.forward import Forward

    words = keras.layers.TextVectorization(vocabulary=["a", "b"], output_sequence_length=width)
    pooled = keras.layers.Embedding(4, 8), keras.layers.GlobalAveragePooling1D()
    model = keras.Sequential([keras.Input((), dtype="string"), words, *pooled])
    copy = keras_copy.checked(model, Forward(model, None), tf.constant(["a", "a b b a"]), tmp_path)
    assert bool(copy.row_bytes) == any_size and copy.why_not is None


def test_an_id_that_a_double_would_change_is_refused(spark):
    def build():
        import keras

        class Ids(keras.Model):
            def __init__(self):
                super().__init__()
                self.dense = keras.layers.Dense(1)

            def call(self, x):
                return self.dense(x)

            def predict_step(self, data):
                return {"item": keras.ops.cast(data[0][:, 0], "int64") + 2**60}

        model = Ids()
        model.compile("sgd", "mse")
        return model

    frame = spark.range(3).selectExpr("double(id) as x")
    model = KerasEstimator(build, featuresCol=["x"], labelCol="x").fit(frame)
    with pytest.raises(Exception, match=r"'item'.*would lose digits"):
        model.transform(frame).collect()


@pytest.mark.timeout(70)
def test_a_layer_with_a_metric_of_its_own_is_fitted_on_two_workers(spark):
    def build():
        import keras

        class Watching(keras.Layer):
            def __init__(self, **options):
                super().__init__(**options)
                self.seen = keras.metrics.Mean(name="seen")

            def call(self, x):
                self.seen.update_state(x)
                return x - self.seen.result() + self.seen.count

        same = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), Watching(), same])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        return model

    model = KerasRegressor(build, featuresCol=["id"], labelCol="id", numWorkers=2).fit(spark.range(4))
    assert model.history["seen"] == [1.5] and model.history["loss"] == [2.5**2]
    assert [row.prediction for row in model.transform(spark.range(3)).collect()] == [2.5, 3.5, 4.5]
