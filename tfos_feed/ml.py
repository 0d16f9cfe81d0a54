"""A Keras model in, a Spark ML model out. docs/ml.md describes every argument."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pyspark.sql import types

from tfos_feed._ml import job as _job
from tfos_feed._ml.scoring import outputs as _outputs
from tfos_feed._ml.stages import keras_params as _params
from tfos_feed._ml.stages.keras_stages import FittedStage as _FittedStage
from tfos_feed._ml.stages.keras_stages import FittingStage as _FittingStage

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

    def _transform(self, dataset: Any) -> Any:
        columns = self.getOutputCols() or {name: name for name in self._contents.facts.outputs}
        return self._scored(dataset, columns, fitted_outputs=tuple(name for name in columns if columns[name]))


class KerasRegressionModel(_FittedStage, _params.PredictorParams):
    """`transform` adds the prediction, as a double."""

    def _transform(self, dataset: Any) -> Any:
        columns = {"prediction": self.getPredictionCol()}
        return self._scored(dataset, columns, forms={"prediction": "scalar"}, finish=_outputs.predicted)


class KerasClassificationModel(_FittedStage, _params.ClassifierParams):
    """`transform` adds the raw prediction and the probabilities, as vectors, and the class, as a double."""

    def _transform(self, dataset: Any) -> Any:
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
    """`fit` trains any model that `build(**hyperparameters)` returns, and gives a `KerasModel`.

    `labelCol` is a column, a list of them to stack, a dict of those by output, or None for a model that needs no
    label. `outputCols` is a dict from an output, or a named layer of a functional model, to a column.
    """

    _fits = KerasModel

    def __init__(
        self,
        build: Callable[..., Any],
        *,
        featuresCol: Any = "features",
        labelCol: Any = "label",
        weightCol: str | None = None,
        validationIndicatorCol: str | None = None,
        outputCols: Mapping[str, str] | None = None,
        numWorkers: int = 1,
        epochs: int = 1,
        batchSize: int = 32,
        seed: int | None = None,
        callbacks: Callable[[], list[Any]] | None = None,
        feedOptions: Mapping[str, Any] | None = None,
        clusterOptions: Mapping[str, Any] | None = None,
        trainOptions: Mapping[str, Any] | None = None,
        strategyOptions: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
        **hyperparameters: Any,
    ) -> None:
        given = dict(locals())
        super().__init__()
        self._configure(given, hyperparameters)
        self._set(labelCol=labelCol)

    def _goal(self, dataset: Any) -> _job.Goal:
        return _job.Goal(
            "outputs", outputs=tuple(name for name, column in (self.getOutputCols() or {}).items() if column)
        )


class _KerasPredictor(_FittingStage, _params.PredictorParams):
    def __init__(
        self,
        build: Callable[..., Any],
        *,
        featuresCol: Any = "features",
        labelCol: str = "label",
        weightCol: str | None = None,
        validationIndicatorCol: str | None = None,
        predictionCol: str = "prediction",
        numWorkers: int = 1,
        epochs: int = 1,
        batchSize: int = 32,
        seed: int | None = None,
        callbacks: Callable[[], list[Any]] | None = None,
        feedOptions: Mapping[str, Any] | None = None,
        clusterOptions: Mapping[str, Any] | None = None,
        trainOptions: Mapping[str, Any] | None = None,
        strategyOptions: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
        **hyperparameters: Any,
    ) -> None:
        given = dict(locals())
        super().__init__()
        self._configure(given, hyperparameters)


class KerasRegressor(_KerasPredictor):
    """`fit` trains the model that `build(**hyperparameters)` returns, and gives a `KerasRegressionModel`."""

    _fits = KerasRegressionModel

    def _goal(self, dataset: Any) -> _job.Goal:
        self._column(
            dataset, self.getLabelCol(), types.NumericType | types.BooleanType, "A label has to be a number."
        )
        return _job.Goal("number")


class KerasClassifier(_KerasPredictor, _params.ClassifierParams):
    """`fit` trains the model that `build(**hyperparameters)` returns, and gives a `KerasClassificationModel`."""

    _fits = KerasClassificationModel

    def _goal(self, dataset: Any) -> _job.Goal:
        return _job.Goal("class", self._largest_label(dataset), self.getLabelEncoding())
