"""The params of `tfos_feed.ml`, under the names that Spark's own estimators use."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from pyspark.ml.param import Param, TypeConverters
from pyspark.ml.param.shared import HasLabelCol, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol

from tfos_feed._columns.request import Request
from tfos_feed._core import labels, options
from tfos_feed._ml.stages.params import Stage, _mapping, _param, setter_of

_text = TypeConverters.toString


def _at_least(name: str, least: int) -> Callable[[Any], int]:
    return lambda value: options.whole(name, TypeConverters.toInt(value), least)


def _function(value: Any) -> Any:
    if not callable(value) or hasattr(value, "compile"):
        raise TypeError(
            f"It has to be a function, which each worker calls, and not a {type(value).__name__}."
        )
    return value


def _on_epoch(value: Any) -> Any:
    options.optional_function("onEpoch", value)
    return value


def _columns(value: Any) -> Any:
    return value if isinstance(value, str) else TypeConverters.toListString(value)


def _features(value: Any) -> Any:
    return (
        {name: _columns(each) for name, each in value.items()}
        if isinstance(value, Mapping)
        else _columns(value)
    )


def _names(value: Any) -> dict[str, str]:
    return {_text(name): _text(column) for name, column in _mapping(value).items()}


def _encoding(value: Any) -> str:
    if value not in labels.ENCODINGS:
        raise ValueError(f"labelEncoding must be one of {labels.ENCODINGS}, not {value!r}.")
    return str(value)


def _feed_options(value: Any) -> dict[str, Any]:
    given = _mapping(value)
    if "map" in given:
        raise ValueError(
            "feedOptions cannot have map, as transform would not apply it. Decode inside the model."
        )
    allowed = [
        name for name in inspect.signature(Request).parameters if name not in ("batch_size", "columns")
    ]
    if unknown := sorted(given.keys() - allowed):
        raise TypeError(f"It has {unknown}, and takes {allowed}.")
    Request(1, **given)
    return given


def _strategy_options(value: Any) -> Any:
    """A function is for options that hold TensorFlow's objects, which the driver need not import."""
    if callable(value):
        return value
    given, allowed = _mapping(value), ["communication_options", "batch_norm"]
    if unknown := sorted(given.keys() - allowed):
        raise TypeError(f"It has {unknown}, and takes {allowed}.")
    options.batch_norm(given.get("batch_norm", "global"))
    return given


def _thresholds(value: Any) -> list[float]:
    thresholds = TypeConverters.toListFloat(value)
    if min(thresholds, default=-1) < 0 or thresholds.count(0) > 1:
        raise ValueError(f"thresholds must be above 0, but for one that may be 0, and they are {thresholds}.")
    return thresholds


class ModelParams(Stage):
    """What a fitted model has too."""

    featuresCol, setFeaturesCol, getFeaturesCol = _param(
        "featuresCol", "a column, a list of them to stack, or a dict of those by input", _features
    )
    weightCol, setWeightCol, getWeightCol = _param("weightCol", "the column of each row's weight", _text)
    validationIndicatorCol, setValidationIndicatorCol, getValidationIndicatorCol = _param(
        "validationIndicatorCol", "a boolean column that marks the validation rows", _text
    )
    numWorkers, setNumWorkers, getNumWorkers = _param(
        "numWorkers", "the number of workers", _at_least("numWorkers", 1)
    )
    epochs, setEpochs, getEpochs = _param("epochs", "the number of epochs", _at_least("epochs", 1))
    batchSize, setBatchSize, getBatchSize = _param(
        "batchSize", "the rows in each worker's batch", _at_least("batchSize", 1)
    )
    scoringBatchSize, setScoringBatchSize, getScoringBatchSize = _param(
        "scoringBatchSize",
        "the rows in a batch of transform; by default, by their size",
        _at_least("scoringBatchSize", 1),
    )
    seed, setSeed, getSeed = _param("seed", "the seed for the weights and the shuffle", _at_least("seed", 0))
    feedOptions, setFeedOptions, getFeedOptions = _param(
        "feedOptions", "arguments for feed.dataset", _feed_options
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(
            featuresCol="features",
            numWorkers=1,
            epochs=1,
            batchSize=32,
        )

    def _hyperparameters(self) -> dict[str, Any]:
        own = (param for param in self.params if not isinstance(getattr(type(self), param.name, None), Param))
        return {param.name: self.getOrDefault(param) for param in own if self.isDefined(param)}


class OutputsParams(ModelParams):
    labelCol, setLabelCol, getLabelCol = _param(
        "labelCol", "a column, a list of them to stack, a dict of those by output, or None", _features
    )
    outputCols, setOutputCols, getOutputCols = _param(
        "outputCols", "the column for each output or named layer", _names
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(labelCol="label")


class PredictorParams(ModelParams, HasLabelCol, HasPredictionCol):
    setLabelCol = setter_of("labelCol", "the labels' column")
    setPredictionCol = setter_of("predictionCol", "the predictions' column")


class ClassifierParams(PredictorParams, HasProbabilityCol, HasRawPredictionCol):
    labelEncoding, setLabelEncoding, getLabelEncoding = _param(
        "labelEncoding", "how the loss takes labels: 'index', 'one_hot' or 'auto'", _encoding
    )
    setProbabilityCol = setter_of("probabilityCol", "the column of the classes' probabilities")
    setRawPredictionCol = setter_of(
        "rawPredictionCol", "the column of the logits, or of the probabilities' logarithms"
    )
    thresholds, setThresholds, getThresholds = _param(
        "thresholds", "a number for each class; the largest probability over threshold wins", _thresholds
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(labelEncoding="auto")


class TrainingParams(ModelParams):
    build, setBuild, getBuild = _param("build", "the function that returns a compiled model", _function)
    callbacks, setCallbacks, getCallbacks = _param(
        "callbacks", "a function that returns Keras callbacks", _function
    )
    onEpoch, setOnEpoch, getOnEpoch = _param(
        "onEpoch",
        "a function of each epoch's number and logs, which stops the fit by returning False",
        _on_epoch,
    )
    clusterOptions, setClusterOptions, getClusterOptions = _param(
        "clusterOptions", "arguments for TFCluster.run", _mapping
    )
    trainOptions, setTrainOptions, getTrainOptions = _param("trainOptions", "arguments for train", _mapping)
    strategyOptions, setStrategyOptions, getStrategyOptions = _param(
        "strategyOptions", "arguments for ctx.strategy, or a function that gives them", _strategy_options
    )
