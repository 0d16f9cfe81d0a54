"""A Keras model in, a Spark ML model out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from pyspark.sql import types

from tfos_feed._columns.request import ColumnChoice
from tfos_feed._ml import job as _job
from tfos_feed._ml.scoring import outputs as _outputs
from tfos_feed._ml.stages import keras_params as _params
from tfos_feed._ml.stages.keras_stages import FittedStage as _FittedStage
from tfos_feed._ml.stages.keras_stages import FittingStage as _FittingStage

if TYPE_CHECKING:
    import keras
    from pyspark.sql import DataFrame

__all__ = [
    "KerasClassificationModel",
    "KerasClassifier",
    "KerasEstimator",
    "KerasModel",
    "KerasRegressionModel",
    "KerasRegressor",
]


class KerasModel(_FittedStage, _params.OutputsParams):
    """`transform` adds a column for each entry of `outputCols`: a double for one number a row, or else an array.

    It needs only the columns that lead to those outputs.
    """

    def _transform(self, dataset: DataFrame) -> DataFrame:
        columns = self.getOutputCols() or {name: name for name in self._contents.facts.outputs}
        return self._scored(dataset, columns, fitted_outputs=tuple(name for name in columns if columns[name]))


class KerasRegressionModel(_FittedStage, _params.PredictorParams):
    """`transform` adds the prediction, as a double."""

    def _transform(self, dataset: DataFrame) -> DataFrame:
        columns = {"prediction": self.getPredictionCol()}
        return self._scored(dataset, columns, forms={"prediction": "scalar"}, finish=_outputs.predicted)


class KerasClassificationModel(_FittedStage, _params.ClassifierParams):
    """`transform` adds the raw prediction and the probabilities, as vectors, and the class, as a double."""

    def _transform(self, dataset: DataFrame) -> DataFrame:
        facts = self._contents.facts
        thresholds, classes = self.getThresholds(), max(facts.units, 2)
        if thresholds is not None and len(thresholds) != classes:
            raise ValueError(f"There are {len(thresholds)} thresholds, and the model has {classes} classes.")
        columns = {
            name: self.getOrDefault(f"{name}Col") for name in ("rawPrediction", "probability", "prediction")
        }
        forms = {"rawPrediction": "vector", "probability": "vector", "prediction": "scalar"}
        return self._scored(
            dataset, columns, forms=forms, finish=partial(_outputs.classified, facts.logits, thresholds)
        )


class KerasEstimator(_FittingStage, _params.OutputsParams):
    """`fit` trains any Keras model on a DataFrame, and gives a `KerasModel`.

    Args:
        build: A function that returns a compiled Keras model. Each worker calls it with the hyperparameters, and
            with the feed if it has a parameter `feed`.
        featuresCol: A column; a list of columns, which are stacked; or a dict from each input to one of those.
        labelCol: A column, a list of them to stack, a dict of those by output, or None if the model needs none.
        weightCol: A column with each row's weight in the loss.
        validationIndicatorCol: A boolean column. Rows where it is true are held out, and give the `val_` logs.
        outputCols: A dict from an output, or a named layer of a functional model, to the column that it becomes.
        numWorkers: How many processes train together.
        epochs: Passes over the rows.
        batchSize: The rows in each worker's batch.
        seed: Seeds Keras and the shuffle, so that a fit repeats.
        callbacks: A function that returns a list of Keras callbacks.
        feedOptions: Arguments for `feed.dataset`, such as `fill_null` and `pad`.
        clusterOptions, trainOptions, strategyOptions: Arguments for `TFCluster.run`, `train` and `ctx.strategy`.
        onEpoch: Called on the driver as `onEpoch(epoch, logs)`, counted from 0. Returning False stops the fit.
        **hyperparameters: Each goes to `build`, and becomes a Param that a grid can vary.

    Attributes:
        partialModel: After Ctrl-C has interrupted a fit, the model as it then was. Otherwise None.

    Example:
        estimator = KerasEstimator(build, featuresCol={"user": "user_id", "item": "item_id"}, labelCol="clicked")
        estimator.fit(df).setOutputCols({"item_tower": "item_vector"}).transform(items)
    """

    _fits = KerasModel

    def __init__(
        self,
        build: Callable[..., keras.Model],
        *,
        featuresCol: ColumnChoice = "features",
        labelCol: ColumnChoice = "label",
        weightCol: str | None = None,
        validationIndicatorCol: str | None = None,
        outputCols: Mapping[str, str] | None = None,
        numWorkers: int = 1,
        epochs: int = 1,
        batchSize: int = 32,
        seed: int | None = None,
        callbacks: Callable[[], list[keras.callbacks.Callback]] | None = None,
        feedOptions: Mapping[str, Any] | None = None,
        clusterOptions: Mapping[str, Any] | None = None,
        trainOptions: Mapping[str, Any] | None = None,
        strategyOptions: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
        onEpoch: Callable[[int, dict[str, Any]], object] | None = None,
        **hyperparameters: Any,
    ) -> None:
        given = dict(locals())
        super().__init__()
        self._configure(given, hyperparameters)
        self._set(labelCol=labelCol)

    def _goal(self, dataset: DataFrame) -> _job.Goal:
        return _job.Goal(
            "outputs", outputs=tuple(name for name, column in (self.getOutputCols() or {}).items() if column)
        )


class _KerasPredictor(_FittingStage, _params.PredictorParams):
    def __init__(
        self,
        build: Callable[..., keras.Model],
        *,
        featuresCol: ColumnChoice = "features",
        labelCol: str = "label",
        weightCol: str | None = None,
        validationIndicatorCol: str | None = None,
        predictionCol: str = "prediction",
        numWorkers: int = 1,
        epochs: int = 1,
        batchSize: int = 32,
        seed: int | None = None,
        callbacks: Callable[[], list[keras.callbacks.Callback]] | None = None,
        feedOptions: Mapping[str, Any] | None = None,
        clusterOptions: Mapping[str, Any] | None = None,
        trainOptions: Mapping[str, Any] | None = None,
        strategyOptions: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
        onEpoch: Callable[[int, dict[str, Any]], object] | None = None,
        **hyperparameters: Any,
    ) -> None:
        given = dict(locals())
        super().__init__()
        self._configure(given, hyperparameters)


class KerasRegressor(_KerasPredictor):
    """`fit` trains a Keras model that gives one number a row, and returns a `KerasRegressionModel`.

    It has the arguments of `KerasEstimator`, with `predictionCol` in place of `outputCols`.

    Example:
        KerasRegressor(build, featuresCol=["rooms", "area"], labelCol="price", epochs=5).fit(df).transform(df)
    """

    _fits = KerasRegressionModel

    def _goal(self, dataset: DataFrame) -> _job.Goal:
        self._column(
            dataset, self.getLabelCol(), types.NumericType | types.BooleanType, "A label has to be a number."
        )
        return _job.Goal("number")


class KerasClassifier(_KerasPredictor, _params.ClassifierParams):
    """`fit` trains a Keras model that gives probabilities or logits, and returns a `KerasClassificationModel`.

    It has the arguments of `KerasRegressor`, and also `probabilityCol`, `rawPredictionCol` and `thresholds`, as
    Spark's classifiers do. Labels are 0, 1, 2 and so on. For a loss of your own, `labelEncoding` says whether it
    takes them as an "index" or "one_hot".

    Example:
        KerasClassifier(build, featuresCol="pixels", numWorkers=2, epochs=3, lr=0.01).fit(df).transform(df)
    """

    _fits = KerasClassificationModel

    def _goal(self, dataset: DataFrame) -> _job.Goal:
        return _job.Goal("class", self._largest_label(dataset), self.getLabelEncoding())
