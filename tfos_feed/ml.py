"""A Keras model in, a Spark ML model out. docs/ml.md describes every argument."""

import inspect
import secrets
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pyspark.ml import Estimator, Model
from pyspark.sql import functions, types

from tfos_feed import TFCluster
from tfos_feed._core import advice as _advice
from tfos_feed._core.signature import ONLY_INPUT as _ONLY_INPUT
from tfos_feed._driver.ml import keras_params as _params
from tfos_feed._driver.ml import models as _models
from tfos_feed._driver.ml import scoring as _scoring
from tfos_feed._driver.ml.params import add_param as _add_param
from tfos_feed._driver.ml.persistence import Saved as _Saved
from tfos_feed._driver.spark import context as _context
from tfos_feed._driver.spark import sources as _sources
from tfos_feed._tasks import outputs as _outputs
from tfos_feed._tasks.models import keras_model as _keras_model
from tfos_feed._worker.keras import estimator as _worker
from tfos_feed.errors import ClusterError

__all__ = ["KerasClassificationModel", "KerasClassifier", "KerasRegressionModel", "KerasRegressor"]


class _KerasModel(Model, _params.PredictorParams, _Saved):
    def __init__(self) -> None:
        super().__init__()
        self.history: dict[str, list[Any]] = {}
        self.report: TFCluster.TrainReport | None = None
        self._logits, self._units = False, 1
        self._model: _models.Shipped

    def getModel(self) -> Any:
        """The Keras model, loaded anew in this process."""
        with tempfile.TemporaryDirectory(prefix="tfos_feed-") as folder:
            (file := Path(folder, "model.keras")).write_bytes(*self._model.files.values())
            return _keras_model(file, self._model.loading, compile=True)

    def _scored(self, dataset: Any, columns: dict[str, str], finish: Callable[..., Any]) -> Any:
        _context.context_of(dataset.sparkSession)
        if not any(columns.values()):
            return dataset
        features = self.getFeaturesCol()
        scoring = _scoring.Scoring(
            self._model,
            features if isinstance(features, Mapping) else {_ONLY_INPUT: features},
            self.getBatchSize(),
            self.getFeedOptions() or {},
            keep_inputs=True,
            from_training=True,
            caller="ml",
            outputs={tensor: column for tensor, column in columns.items() if column},
            forms={tensor: "scalar" if tensor == "prediction" else "vector" for tensor in columns},
            finish=finish,
        )
        return _scoring.score(dataset, scoring)

    def _stored(self, session: Any, path: str) -> dict[str, Any]:
        _models.publish(session, self._model, f"{path}/model")
        return {
            "loading": self._model.loading,
            "history": self.history,
            "logits": self._logits,
            "units": self._units,
        }

    @classmethod
    def _restored(
        cls, session: Any, path: str, loading: bytes, history: Any, logits: bool, units: int
    ) -> Any:
        model = cls()
        model._model = _models.ship(session, f"{path}/model", loading)
        model.history, model._logits, model._units = history, logits, units
        return model


class KerasRegressionModel(_KerasModel):
    """`transform` adds the prediction, as a double."""

    def _transform(self, dataset: Any) -> Any:
        return self._scored(dataset, {"prediction": self.getPredictionCol()}, _outputs.predicted)


class KerasClassificationModel(_KerasModel, _params.ClassifierParams):
    """`transform` adds the raw prediction and the probabilities, as vectors, and the class, as a double."""

    def _transform(self, dataset: Any) -> Any:
        thresholds, classes = self.getThresholds(), max(self._units, 2)
        if thresholds is not None and len(thresholds) != classes:
            raise ValueError(f"There are {len(thresholds)} thresholds, and the model has {classes} classes.")
        columns = {
            name: self.getOrDefault(f"{name}Col") for name in ("rawPrediction", "probability", "prediction")
        }
        return self._scored(dataset, columns, partial(_outputs.classified, self._logits, thresholds))


class _KerasEstimator(Estimator[Any], _params.TrainingParams, _Saved):
    _fits: ClassVar[type[_KerasModel]]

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
        self._set(
            **{name: value for name, value in given.items() if self.hasParam(name) and value is not None}
        )
        for name, value in hyperparameters.items():
            if not self.hasParam(name):
                _add_param(self, name)
                _add_param(self._fits(), name)  # It must not hide anything of the fitted model either.
            self._set(**{name: value})
        self._check_build(inspect.Signature.bind_partial)

    def _check_build(self, bind: Callable[..., Any]) -> None:
        signature, given = inspect.signature(_params._function(self.getBuild())), self._hyperparameters()
        try:
            bind(signature, **given, **({"feed": None} if "feed" in signature.parameters else {}))
        except TypeError as error:
            raise TypeError(
                f"build{signature} cannot be called with the hyperparameters {list(given)}: {error}."
            ) from None

    def _fit(self, dataset: Any) -> _KerasModel:
        _context.context_of(dataset.sparkSession)
        self._check_build(inspect.Signature.bind)
        cluster_options, train_options = self.getClusterOptions() or {}, dict(self.getTrainOptions() or {})
        columns = self.getFeaturesCol(), self.getLabelCol(), *filter(None, [self.getWeightCol()])
        feed_options = {"shuffle": True, "seed": self.getSeed(), **(self.getFeedOptions() or {})}
        _scoring.picks_of(dataset, columns, "ml", **feed_options)
        largest_label = self._check_labels(dataset)
        if indicator := self.getValidationIndicatorCol():
            plain, flag = self._column(
                dataset, indicator, types.BooleanType, "validationIndicatorCol is boolean."
            )
            held_out = flag.eqNullSafe(True)
            dataset, train_options["validation"] = (
                plain.where(each).toDF(*dataset.columns) for each in (~held_out, held_out)
            )
        job = _worker.Training(
            self.getBuild(),
            self._hyperparameters(),
            self.getCallbacks(),
            self.getBatchSize(),
            columns,
            feed_options,
            self.getSeed(),
            train_options.get("validation") is not None,
            cluster_options.get("checkpoint_dir") is not None,
            largest_label,
            self.getStrategyOptions() or {},
        )
        nodes = (
            self.getNumWorkers() + cluster_options.get("num_ps", 0) + bool(cluster_options.get("eval_node"))
        )
        try:
            with TFCluster.run(dataset.sparkSession, _worker.train, job, nodes, **cluster_options) as cluster:
                report = cluster.train(dataset, self.getEpochs(), **train_options)
                fitted = cluster.shutdown()[0]
        except (ClusterError, ValueError) as error:
            error.args = (_advice.reworded(str(error), "ml"),)
            raise
        model = self._fits()
        model._model = _models.Shipped(
            self.uid, secrets.token_hex(16), {"model.keras": fitted.file}, fitted.loading
        )
        model.history, model._logits, model._units = fitted.history, fitted.logits, fitted.units
        model.report, report.results = report, None
        for name in job.hyperparameters:
            _add_param(model, name)
        return self._copyValues(model._resetUid(self.uid))

    def _check_labels(self, dataset: Any) -> int | None:
        """Returns the largest class number, if the labels are such."""
        self._column(
            dataset, self.getLabelCol(), types.NumericType | types.BooleanType, "A label has to be a number."
        )
        return None

    def _column(self, dataset: Any, name: str, kinds: Any, rule: str) -> tuple[Any, Any]:
        """The rows under plain names, and that column among them."""
        [pick] = _scoring.picks_of(dataset, name, "ml")
        if not isinstance(pick.kind, kinds):
            raise ValueError(f"Column {name!r} is of type {pick.kind.simpleString()}. {rule}")
        frame, [column] = _sources.picked(dataset, [pick])
        return frame, column

    def _stored(self, session: Any, path: str) -> dict[str, Any]:
        return {}

    @classmethod
    def _restored(cls, session: Any, path: str) -> Any:
        return cls(lambda: None)  # The params follow.


class KerasRegressor(_KerasEstimator):
    """`fit` trains the model that `build(**hyperparameters)` returns, and gives a `KerasRegressionModel`."""

    _fits = KerasRegressionModel


class KerasClassifier(_KerasEstimator, _params.ClassifierParams):
    """`fit` trains the model that `build(**hyperparameters)` returns, and gives a `KerasClassificationModel`."""

    _fits = KerasClassificationModel

    def _check_labels(self, dataset: Any) -> int:
        rule, name = (
            "Labels are class numbers: 0, 1, 2 and so on. StringIndexer makes those.",
            self.getLabelCol(),
        )
        frame, column = self._column(dataset, name, types.NumericType | types.BooleanType, rule)
        label = column.cast("double")
        is_wrong = (label < 0) | (label >= 2**31) | (label % 1 != 0)
        largest, wrong = frame.select(
            functions.max(label), functions.max(functions.when(is_wrong, label))
        ).first()
        if wrong is not None:
            raise ValueError(f"Column {name!r} holds {wrong:g}. {rule}")
        return int(largest or 0)
