"""`TFModel` scores whatever training takes."""

import numpy as np
import pytest
from pyspark.ml.linalg import Vectors

from tfos_feed.pipeline import TFModel

pytestmark = pytest.mark.slow


def saved(folder, function, **specs):
    """A stage for a SavedModel. A spec is a type spec, or the arguments of a TensorSpec."""
    import tensorflow as tf

    specs = [tf.TensorSpec(*s, name=name) if isinstance(s, tuple) else s for name, s in specs.items()]
    model = tf.Module()
    model.serve = tf.function(function, input_signature=specs, autograph=False)
    tf.saved_model.save(model, str(folder), signatures=model.serve)
    return TFModel({}).setExportDir(folder)


def echo(folder, shape, dtype="float32"):
    return saved(folder, lambda x: {"y": x + x - x}, x=(shape, dtype)).setInputMapping({"v": "x"})


def column(spark, values, kind):
    return spark.createDataFrame([(value,) for value in values], f"v {kind}").coalesce(1)


def results(stage, frame):
    return [row[-1] for row in stage.transform(frame).collect()]


def refusal(stage, frame):
    with pytest.raises(Exception, match="DataError") as error:
        stage.transform(frame).collect()
    return next(line for line in str(error.value).splitlines() if "DataError: " in line)


def test_nulls_and_lengths_take_the_feeds_options_and_errors_advise_the_stages_own(spark, tmp_path):
    stage, frame = echo(tmp_path, [None, 2]), column(spark, [[1, 2, 3], None, [4], [5, None]], "array<int>")
    advice = refusal(stage, frame)
    assert "setFillNull({'v'" in advice and "next_batch" not in advice and "columns=" not in advice
    advice = refusal(stage.setFillNull({"v": 9}), frame.limit(1))
    assert "setPad({'v'" in advice and "setTruncate({'v'" in advice
    stage.setPad({"v": 2}).setTruncate({"v": -2})
    assert results(stage, frame) == [[2, 3], [0, 0], [4, 0], [5, 9]]
    stage.save(str(tmp_path / "stage"))
    assert results(TFModel.load(str(tmp_path / "stage")), frame) == results(stage, frame)


def test_rows_of_any_length_are_scored_as_they_are_and_in_order(spark, tmp_path):
    rows = [[1, 2, 3], [4], [], [5, 6, 7], [8]]
    assert results(echo(tmp_path, [None, None], "int32"), column(spark, rows, "array<int>")) == rows


def test_a_row_keeps_its_axes(spark, tmp_path):
    stage, kind = echo(tmp_path, [None, None, 2]), "array<array<int>>"
    assert "(2, 3)" in refusal(stage, column(spark, [[[1, 2, 3], [4, 5, 6]]], kind))
    assert results(stage, column(spark, [[[1, 2], [3, 4]], [[5, 6]]], kind)) == [[[1, 2], [3, 4]], [[5, 6]]]
    assert results(stage, column(spark, [[1, 2, 3, 4]], "array<int>")) == [[[1, 2], [3, 4]]]


def test_fields_keys_and_stacks(spark, tmp_path):
    frame = spark.sql("SELECT 1 AS a, 2.5d AS b, named_struct('p', 3, 'q', 4) AS s, map('k', 5) AS m")
    stage = echo(tmp_path, [None, None]).setKeepInputCols(True)
    stage.setInputMapping({"m.k": "x", "b": "x", "s.q": "x", "a": "x"})
    assert tuple(stage.transform(frame).first()) == (*frame.first(), [5, 2.5, 4, 1])
    stage.save(str(tmp_path / "stage"))
    assert results(TFModel.load(str(tmp_path / "stage")), frame) == [[5, 2.5, 4, 1]]
    assert results(stage.setInputMapping({"s": "x"}), frame) == [[3, 4]]
    assert results(stage.setInputMapping({"m.absent": "x"}).setFillNull(7), frame) == [[7]]
    with pytest.raises(ValueError, match=r"s\.r"):
        stage.setInputMapping({"s.r": "x"}).transform(frame)


def test_ragged_and_sparse_inputs_of_a_saved_model(spark, tmp_path):
    import tensorflow as tf

    def serve(ids, wide):
        return {"y": tf.stack([tf.cast(tf.reduce_sum(ids, 1), "float32"), tf.sparse.reduce_sum(wide, 1)], 1)}

    specs = {"ids": tf.RaggedTensorSpec([None, None], "int64"), "wide": tf.SparseTensorSpec([None, 2**24])}
    stage = saved(tmp_path, serve, **specs).setInputMapping({"history": "ids", "words": "wide"})
    rows = [([1, 2], Vectors.sparse(2**24, [5, 99], [1, 3])), ([], Vectors.sparse(2**24, [], []))]
    assert results(stage, spark.createDataFrame(rows, ["history", "words"]).coalesce(1)) == [[3, 4], [0, 0]]


def test_outputs_as_vectors_scalars_and_bytes(spark, tmp_path):
    import tensorflow as tf

    def serve(x, key):
        return {"all": x * 2, "first": x[:, :1], "same": tf.identity(key), "twice": key + key}

    stage = saved(tmp_path, serve, x=([None, 2],), key=([None], "string"))
    stage.setInputMapping({"v": "x", "k": "key"}).setVectorOutputs(["all"]).setScalarOutputs(["first"])
    frame = spark.sql("SELECT array(1, 2) AS v, x'ff00' AS k")
    assert "setBinaryOutputs(['twice'])" in refusal(stage, frame)
    scored = stage.setBinaryOutputs(["twice"]).transform(frame)
    assert [kind for _, kind in scored.dtypes] == ["vector", "double", "binary", "binary"]
    assert tuple(scored.first()) == (Vectors.dense(2, 4), 1, b"\xff\0", b"\xff\0\xff\0")
    with pytest.raises(ValueError, match="cannot be among the scalar outputs"):
        stage.setVectorOutputs([]).setScalarOutputs(["all"]).transform(frame)


def test_a_keras_file_is_scored_as_predict_would_take_it(spark, tmp_path):
    import keras

    @keras.saving.register_keras_serializable("scoring")
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    inputs = {"left": keras.Input((1,)), "right": keras.Input((1,), name="other")}
    outputs = [Twice(name="doubled")(inputs["left"]), keras.layers.Subtract()(list(inputs.values()))]
    keras.Model(inputs, outputs).save(tmp_path / "model.keras")
    stage = TFModel({}).setExportDir(tmp_path).setInputMapping({"a": "left", "b": "right"})
    frame = spark.sql("SELECT 5 AS a, 2 AS b")
    assert stage.transform(frame).first().asDict() == {"output_0": [10], "output_1": [3]}
    stage.setOutputMapping({"doubled": "y"}).save(str(tmp_path / "stage"))
    del keras.saving.get_custom_objects()["scoring>Twice"]
    assert results(TFModel.load(str(tmp_path / "stage")), frame) == [[10]]
    with pytest.raises(ValueError, match=r"'Twice'.*register_keras_serializable.*SavedModel"):
        stage.transform(frame)


def test_a_subclassed_keras_model_takes_the_keys_that_it_was_called_with(spark, tmp_path):
    import keras

    @keras.saving.register_keras_serializable("scoring")
    class Difference(keras.Model):
        def call(self, x):
            return {"gap": x["left"] - x["right"]}

    model = Difference()
    model({"left": np.ones((1, 1)), "right": np.ones((1, 1))})
    model.save(tmp_path / "model.keras")
    stage = TFModel({}).setExportDir(tmp_path).setInputMapping({"a": "left", "b": "right"})
    assert stage.transform(spark.sql("SELECT 5d AS a, 2d AS b")).first().asDict() == {"gap": [3]}


def test_a_keras_file_needs_no_loss_and_finds_a_class_that_was_registered_later(spark, tmp_path, monkeypatch):
    import keras

    class Thrice(keras.layers.Layer):
        def call(self, x):
            return 3 * x

    (tmp_path / "only_here.py").write_text("def loss(y, out):\n    return y - out\n")
    monkeypatch.syspath_prepend(tmp_path)
    model = keras.Sequential([keras.Input((1,), name="x"), Thrice()])
    model.compile("sgd", keras.saving.register_keras_serializable("scoring")(__import__("only_here").loss))
    model.save(tmp_path / "model.keras")
    keras.saving.register_keras_serializable("scoring")(Thrice)
    stage = TFModel({}).setExportDir(tmp_path / "model.keras").setInputMapping({"v": "x"})
    assert results(stage, column(spark, [2], "int")) == [[6]]
