"""What the estimators of `tfos_feed.ml` have in common, and what their fitted models do."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from html import escape
from typing import TYPE_CHECKING, Any, ClassVar

from pyspark.ml import Estimator, Model
from pyspark.sql import SparkSession, functions, types

from tfos_feed import TFCluster
from tfos_feed._core import curves
from tfos_feed._core.signature import ONLY_INPUT
from tfos_feed._driver.storage.checkpoints import HoldsCheckpoints
from tfos_feed._ml import job
from tfos_feed._ml.fitting import entry
from tfos_feed._ml.scoring import transform
from tfos_feed._ml.stages import keras_params, not_finite
from tfos_feed._ml.stages.fitted import Contents
from tfos_feed._ml.stages.params import add_param
from tfos_feed._ml.stages.persistence import Saved
from tfos_feed._ml.stages.watching import Watcher
from tfos_feed._spark.columns import picked
from tfos_feed._spark.engine import Engine
from tfos_feed._spark.engines import active_engine, engine_for, engine_of
from tfos_feed.errors import ClusterError, DataError

if TYPE_CHECKING:
    import keras
    from pyspark.sql import DataFrame

_KEEP_WARM = 300  # Seconds: long enough to look at a result, and to try again.


class FittedStage(Model, keras_params.ModelParams, Saved):
    _format = 2

    def __init__(self) -> None:
        super().__init__()
        self.history: dict[str, list[Any]] = {}
        self.report: TFCluster.TrainReport | None = None
        self._contents: Contents

    def getModel(self) -> keras.Model:
        """The Keras model, loaded anew in this process.

        Raises ValueError, naming the layer, where Keras's saving and loading would change what the model computes.
        """
        return self._contents.keras_model()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the model as a SavedModel, for serving, to any file system of Spark's."""
        engine = active_engine() or engine_for(SparkSession.builder.getOrCreate())
        self._contents.export(engine, os.fspath(path))

    def _repr_html_(self) -> str:
        """The learning curves, and the report unless the model was loaded."""
        charts = curves.html(curves.by_epoch(self.history), 1)
        report = self.report._repr_html_() if self.report else ""
        return f"<p><b>{escape(self.uid)}</b></p><div>{charts}</div>{report}"

    def _scored(self, dataset: DataFrame, columns: Mapping[str, str], **how: Any) -> DataFrame:
        """`how` has further fields of `Transform`."""
        engine_of(dataset)
        if not any(columns.values()):
            return dataset
        features, options = self.getFeaturesCol(), self.getFeedOptions() or {}
        # Where a row's result may depend on its batch, as with padding to the longest, batches stay as in training.
        any_size = self._contents.facts.row_bytes and not options.get("pad")
        scoring = transform.Transform(
            self._contents.scoring,
            features if isinstance(features, Mapping) else {ONLY_INPUT: features},
            self.getScoringBatchSize() or (None if any_size else self.getBatchSize()),
            options,
            keep_inputs=True,
            from_training=True,
            caller="ml",
            outputs={tensor: column for tensor, column in columns.items() if column},
            inner_row_bytes=self._contents.facts.row_bytes,
            **{"fitted_outputs": (), **how},
        )
        return transform.score(dataset, scoring)

    def _stored(self, engine: Engine, path: str) -> dict[str, Any]:
        facts = replace(self._contents.facts, history=self.history)
        return replace(self._contents, facts=facts).stored(engine, path)

    @classmethod
    def _restored(cls, engine: Engine, path: str, **stored: Any) -> Any:
        return cls._of(Contents.restored(engine, path, **stored))

    @classmethod
    def _of(cls, contents: Contents) -> Any:
        model = cls()
        model._contents, model.history = contents, contents.facts.history
        return model


class _Interrupted(KeyboardInterrupt):
    def __init__(self, model: FittedStage) -> None:
        self.model = model


class FittingStage(Estimator[Any], keras_params.TrainingParams, Saved):
    _fits: ClassVar[type[FittedStage]]
    partialModel: FittedStage | None = None

    def fit(self, dataset: DataFrame, params: Any = None) -> Any:
        """Trains on the rows, with `params` in place of the estimator's own. Ctrl-C sets `partialModel`."""
        self.partialModel = None
        try:
            return super().fit(dataset, params)
        except _Interrupted as interrupted:  # With params, it is a copy that has been fitted.
            self.partialModel = interrupted.model
            raise KeyboardInterrupt("The estimator's partialModel has what was trained so far.") from None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has not been interrupted."""
        return {name: value for name, value in vars(self).items() if name != "partialModel"}

    def _configure(self, given: Mapping[str, Any], hyperparameters: Mapping[str, Any]) -> None:
        self._set(
            **{name: value for name, value in given.items() if self.hasParam(name) and value is not None}
        )
        for name, value in hyperparameters.items():
            if not self.hasParam(name):
                add_param(self, name)
                add_param(self._fits(), name)  # It must not hide anything of the fitted model either.
            self._set(**{name: value})
        self._check_build(inspect.Signature.bind_partial)

    def _check_build(self, bind: Callable[..., Any]) -> None:
        signature, given = inspect.signature(keras_params._function(self.getBuild())), self._hyperparameters()
        try:
            bind(signature, **given, **({"feed": None} if "feed" in signature.parameters else {}))
        except TypeError as error:
            raise TypeError(
                f"build{signature} cannot be called with the hyperparameters {list(given)}: {error}."
            ) from None

    def _goal(self, dataset: DataFrame) -> job.Goal:
        """Also checks the labels."""
        raise NotImplementedError

    def _fit(self, dataset: DataFrame) -> FittedStage:
        engine_of(dataset)
        self._check_build(inspect.Signature.bind)
        cluster_options = {"keep_warm": _KEEP_WARM, **(self.getClusterOptions() or {})}
        train_options = dict(self.getTrainOptions() or {})
        features, labels, weight = (
            self.getFeaturesCol(),
            self.getOrDefault("labelCol"),
            self.getWeightCol() or None,
        )
        feed_options = {"shuffle": True, "seed": self.getSeed(), **(self.getFeedOptions() or {})}
        columns = tuple(each for each in (features, labels, weight) if each is not None)
        transform.picks_of(dataset, columns, "ml", **feed_options)
        goal = self._goal(dataset)
        if indicator := self.getValidationIndicatorCol():
            plain, flag = self._column(
                dataset, indicator, types.BooleanType, "validationIndicatorCol is boolean."
            )
            held_out = flag.eqNullSafe(True)
            dataset, train_options["validation"] = (
                plain.where(each).toDF(*dataset.columns) for each in (~held_out, held_out)
            )
        training = job.Training(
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
        watcher = Watcher(self.getEpochs(), self.getOnEpoch(), train_options.pop("on_report", None))
        try:
            cluster = TFCluster.run(dataset.sparkSession, entry.train, training, nodes, **cluster_options)
            with cluster, watcher.watching(cluster._attempts):
                report = cluster.train(
                    dataset, self.getEpochs(), on_report=watcher.on_report, **train_options
                )
                fitted = cluster.shutdown()[0]
        except HoldsCheckpoints as error:
            # In a grid, resuming would give every fit the first one's weights.
            cure = "Put 'resume': False into clusterOptions to delete them and start afresh, or choose another folder."
            raise ValueError(f"{error.args[0]} {cure}") from None
        except ClusterError as error:
            if watcher.is_interrupted:
                raise KeyboardInterrupt from error
            cause = error.__cause__
            if isinstance(cause, job.NotFinite):
                frames = [dataset]
                if hasattr(train_options.get("validation"), "schema"):
                    frames.append(train_options["validation"])
                raise not_finite.error_for(
                    str(cause), frames, columns, feed_options.get("fill_null")
                ) from None
            if isinstance(cause, job.WrongParam):
                raise ValueError(str(cause)) from None
            if isinstance(cause, DataError):
                raise cause._worded_for("ml") from None
            raise
        model = self._fits._of(Contents.of(fitted, self.uid))
        model.report, report.results = report, None
        for name in training.hyperparameters:
            add_param(model, name)
        model = self._copyValues(model._resetUid(self.uid))
        if watcher.is_interrupted:
            raise _Interrupted(model)
        return model

    def _largest_label(self, dataset: DataFrame) -> int:
        """Also checks that the labels are classes."""
        rule, name = (
            "Labels are class numbers: 0, 1, 2 and so on. StringIndexer makes those.",
            self.getOrDefault("labelCol"),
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

    def _column(self, dataset: DataFrame, name: str, kinds: Any, rule: str) -> tuple[Any, Any]:
        """The rows under plain names, and that column among them."""
        [pick] = transform.picks_of(dataset, name, "ml")
        if not isinstance(pick.kind, kinds):
            raise ValueError(f"Column {name!r} is of type {pick.kind.simpleString()}. {rule}")
        frame, [column] = picked(dataset, [pick])
        return frame, column

    def _stored(self, engine: Engine, path: str) -> dict[str, Any]:
        return {}

    @classmethod
    def _restored(cls, engine: Engine, path: str) -> Any:
        kind: Any = cls
        return kind(lambda: None)  # The params follow.
