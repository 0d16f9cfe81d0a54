"""A model that carries its own preprocessor, from a string column to scores."""

import numpy as np
import pytest

from tfos_feed.ml import KerasClassificationModel, KerasClassifier
from tfos_feed.pipeline import TFModel

WORDS = ["good", "bad", "film", "a"]
TEXTS = ["a good film", "a bad film", "good", "bad bad"]


def by_hand():
    """As keras-hub's tasks are built: `fit` and `predict` preprocess, and `call` does not."""
    import keras

    class Task(keras.Model):
        def preprocess_samples(self, x, *rest):
            return (self.preprocessor[0](x), *rest)

        def fit(self, x, **options):
            return super().fit(x.map(self.preprocess_samples), **options)

    tokens = keras.Input((4,), dtype="int64")
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(8, 4)(tokens))
    model = Task(tokens, keras.layers.Dense(2)(pooled))
    vars(model)["preprocessor"] = [keras.layers.TextVectorization(vocabulary=WORDS, output_sequence_length=4)]
    model.compile(keras.optimizers.Adam(0.1), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def from_keras_hub():
    import keras
    from keras_hub import models

    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    preprocessor = models.BertTextClassifierPreprocessor(models.BertTokenizer(vocabulary), sequence_length=6)
    backbone = models.BertBackbone(len(vocabulary), 1, 1, 8, 8, dropout=0, max_sequence_length=6)
    model = models.BertTextClassifier(backbone, 2, preprocessor, dropout=0)
    model.compile(keras.optimizers.Adam(0.02))
    return model


def fit_and_score(spark, folder, build):
    frame = spark.createDataFrame(
        [(text, n % 2) for n, text in enumerate(TEXTS)] * 40, "text string, label int"
    )
    options = {"featuresCol": "text", "numWorkers": 2, "epochs": 3, "batchSize": 4, "seed": 1}
    KerasClassifier(build, **options).fit(frame).save(str(folder / "stage"))
    model, texts = KerasClassificationModel.load(str(folder / "stage")), frame.limit(4)
    scored = model.transform(texts).collect()
    assert [row.prediction for row in scored] == [0, 1, 0, 1]
    model.export(folder / "export")
    logits = [row.rawPrediction for row in scored]
    np.testing.assert_allclose(scores_from(folder / "export", texts), logits, atol=1e-5)
    return model, texts, logits


def scores_from(place, texts):
    stage = TFModel({}).setExportDir(place).setInputMapping({"text": "input"})
    return [row[0] for row in stage.transform(texts).collect()]


@pytest.mark.slow
def test_a_model_with_its_own_preprocessor_scores_raw_text(spark, tmp_path):
    fit_and_score(spark, tmp_path, by_hand)


@pytest.mark.keras_hub
@pytest.mark.timeout(600)
def test_a_text_classifier_from_keras_hub_scores_raw_text_also_from_its_keras_file(spark, tmp_path):
    model, texts, logits = fit_and_score(spark, tmp_path, from_keras_hub)
    plain = model.getModel()
    np.testing.assert_allclose(plain.predict(TEXTS, verbose=0), logits, atol=1e-5)
    plain.save(tmp_path / "model.keras")
    np.testing.assert_allclose(scores_from(tmp_path / "model.keras", texts), logits, atol=1e-5)
