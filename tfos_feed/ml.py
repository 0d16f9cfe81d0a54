"""A Keras model in, a Spark ML model out. docs/ml.md describes every argument."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pyspark.ml import Estimator, Model
from pyspark.sql import SparkSession, functions, types

from tfos_feed import TFCluster
from tfos_feed._core.signature import ONLY_INPUT as _ONLY_INPUT
from tfos_feed._driver.ml import keras_params as _params
from tfos_feed._driver.ml import not_finite as _not_finite
from tfos_feed._driver.ml import scoring as _scoring
from tfos_feed._driver.ml.fitted import Contents as _Contents
from tfos_feed._driver.ml.params import add_param as _add_param
from tfos_feed._driver.ml.persistence import Saved as _Saved
from tfos_feed._driver.spark import context as _context
from tfos_feed._driver.spark import sources as _sources
from tfos_feed._driver.storage.checkpoints import HoldsCheckpoints as _HoldsCheckpoints
from tfos_feed._ml import job as _job
from tfos_feed._tasks import outputs as _outputs
from tfos_feed._worker.keras import estimator as _worker
from tfos_feed.errors import ClusterError, DataError

__all__ = [
    "KerasClassificationModel",
    "KerasClassifier",
    "KerasEstimator",
    "KerasModel",
    "KerasRegressionModel",
    "KerasRegressor",
]


class _KerasModel(Model, _params.ModelParams, _Saved):
    _format = 2

    def __init__(self) -> None:
        super().__init__()
        self.history: dict[str, list[Any]] = {}
        self.report: TFCluster.TrainReport | None = None
        self._contents: _Contents

    def getModel(self) -> Any:
        """The Keras model, loaded anew in this process.

        Raises ValueError, naming the layer, where Keras's saving and loading would change what the model computes.
        """
        return self._contents.keras_model()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as a SavedModel, for serving, to any file system of Spark's."""
        self._contents.export(SparkSession.builder.getOrCreate(), os.fspath(path))

    def _scored(self, dataset: Any, columns: Mapping[str, str], **how: Any) -> Any:
        """`how` has further fields of `Scoring`."""
        _context.session_of_frame(dataset)
        if not any(columns.values()):
            return dataset
        features, options = self.getFeaturesCol(), self.getFeedOptions() or {}
        # Where a row's result may depend on its batch, as with padding to the longest, batches stay as in training.
        any_size = self._contents.facts.row_bytes and not options.get("pad")
        scoring = _scoring.Scoring(
            self._contents.scoring,
            features if isinstance(features, Mapping) else {_ONLY_INPUT: features},
            self.getScoringBatchSize() or (None if any_size else self.getBatchSize()),
            options,
            keep_inputs=True,
            from_training=True,
            caller="ml",
            outputs={tensor: column for tensor, column in columns.items() if column},
            inner_row_bytes=self._contents.facts.row_bytes,
            **{"fitted_outputs": (), **how},
        )
        return _scoring.score(dataset, scoring)

    def _stored(self, session: Any, path: str) -> dict[str, Any]:
        facts = replace(self._contents.facts, history=self.history)
        return replace(self._contents, facts=facts).stored(session, path)

    @classmethod
    def _restored(cls, session: Any, path: str, **stored: Any) -> Any:
        return cls._of(_Contents.restored(session, path, **stored))

    @classmethod
    def _of(cls, contents: _Contents) -> Any:
        model = cls()
        model._contents, model.history = contents, contents.facts.history
        return model


class KerasModel(_KerasModel, _params.OutputsParams):
    """`transform` adds a column for each entry of `outputCols`: a double for one number a row, or else an array.

    It needs only the columns that lead to those outputs.
    """

    def _transform(self, dataset: Any) -> Any:
        columns = self.getOutputCols() or {name: name for name in self._contents.facts.outputs}
        return self._scored(dataset, columns, fitted_outputs=tuple(name for name in columns if columns[name]))


class KerasRegressionModel(_KerasModel, _params.PredictorParams):
    """`transform` adds the prediction, as a double."""

    def _transform(self, dataset: Any) -> Any:
        columns = {"prediction": self.getPredictionCol()}
        return self._scored(dataset, columns, forms={"prediction": "scalar"}, finish=_outputs.predicted)


class KerasClassificationModel(_KerasModel, _params.ClassifierParams):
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


class _KerasEstimator(Estimator[Any], _params.TrainingParams, _Saved):
    _fits: ClassVar[type[_KerasModel]]

    def _configure(self, given: Mapping[str, Any], hyperparameters: Mapping[str, Any]) -> None:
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

    def _goal(self, dataset: Any) -> _job.Goal:
        """Also checks the labels."""
        raise NotImplementedError

    def _fit(self, dataset: Any) -> _KerasModel:
        session = _context.session_of_frame(dataset)
        self._check_build(inspect.Signature.bind)
        cluster_options, train_options = self.getClusterOptions() or {}, dict(self.getTrainOptions() or {})
        features, labels, weight = (
            self.getFeaturesCol(),
            self.getOrDefault("labelCol"),
            self.getWeightCol() or None,
        )
        feed_options = {"shuffle": True, "seed": self.getSeed(), **(self.getFeedOptions() or {})}
        columns = tuple(each for each in (features, labels, weight) if each is not None)
        _scoring.picks_of(dataset, columns, "ml", **feed_options)
        goal = self._goal(dataset)
        if indicator := self.getValidationIndicatorCol():
            plain, flag = self._column(
                dataset, indicator, types.BooleanType, "validationIndicatorCol is boolean."
            )
            held_out = flag.eqNullSafe(True)
            dataset, train_options["validation"] = (
                plain.where(each).toDF(*dataset.columns) for each in (~held_out, held_out)
            )
        job = _job.Training(
            self.getBuild(),
            self._hyperparameters(),
            self.getCallbacks(),
            self.getBatchSize(),
            features,
            labels,
            weight,
            feed_options,
            self.getSeed(),
            train_options.get("validation") is not None,
            cluster_options.get("checkpoint_dir") is not None,
            goal,
            self.getStrategyOptions() or {},
        )
        nodes = (
            self.getNumWorkers() + cluster_options.get("num_ps", 0) + bool(cluster_options.get("eval_node"))
        )
        try:
            with TFCluster.run(session, _worker.train, job, nodes, **cluster_options) as cluster:
                report = cluster.train(dataset, self.getEpochs(), **train_options)
                fitted = cluster.shutdown()[0]
        except _HoldsCheckpoints as error:
            # In a grid, resuming would give every fit the first one's weights.
            cure = "Put 'resume': False into clusterOptions to delete them and start afresh, or choose another folder."
            raise ValueError(f"{error.args[0]} {cure}") from None
        except ClusterError as error:
            cause = error.__cause__
            if isinstance(cause, _job.NotFinite):
                frames = [
                    each for each in (dataset, train_options.get("validation")) if hasattr(each, "schema")
                ]
                raise _not_finite.error_for(
                    str(cause), frames, columns, feed_options.get("fill_null")
                ) from None
            if isinstance(cause, _job.WrongParam):
                raise ValueError(str(cause)) from None
            if isinstance(cause, DataError):
                raise cause._worded_for("ml") from None
            raise
        model = self._fits._of(_Contents.of(fitted, self.uid))
        model.report, report.results = report, None
        for name in job.hyperparameters:
            _add_param(model, name)
        return self._copyValues(model._resetUid(self.uid))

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
        kind: Any = cls
        return kind(lambda: None)  # The params follow.


class KerasEstimator(_KerasEstimator, _params.OutputsParams):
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


class _KerasPredictor(_KerasEstimator, _params.PredictorParams):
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
        return _job.Goal("class", int(largest or 0), self.getLabelEncoding())
