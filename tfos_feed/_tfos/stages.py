"""What `TFEstimator` and `TFModel` do."""

from __future__ import annotations

import argparse
import contextlib
import copy
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from pyspark.ml import Estimator, Model
from pyspark.ml.param import TypeConverters
from pyspark.sql import DataFrame

from tfos_feed import TFCluster
from tfos_feed._columns import schema
from tfos_feed._core import options
from tfos_feed._driver.storage import publication
from tfos_feed._ml.scoring import transform
from tfos_feed._ml.stages import shipping
from tfos_feed._ml.stages.params import Stage, _mapping, _param
from tfos_feed._ml.stages.persistence import Saved
from tfos_feed._spark.columns import picked
from tfos_feed._spark.engine import Engine
from tfos_feed._spark.engines import engine_of
from tfos_feed._tfos.params import (
    HasBatchSize,
    HasClusterSize,
    HasEpochs,
    HasExportDir,
    HasGraceSecs,
    HasInputMapping,
    HasInputMode,
    HasMasterNode,
    HasModelDir,
    HasNumPS,
    HasOutputMapping,
    HasProtocol,
    HasReaders,
    HasSignatureDefKey,
    HasSteps,
    HasTagSet,
    HasTensorboard,
    HasTFRecordDir,
    ScoringParams,
)


class Namespace:
    """Arguments as attributes, from a dict or another namespace; or a command line, as `argv`."""

    argv: list[str] | None = None

    def __init__(self, d: Any) -> None:
        if isinstance(d, list):
            self.argv = d
        elif isinstance(d, dict | argparse.Namespace | Namespace):
            vars(self).update(d if isinstance(d, dict) else vars(d))
        elif d is not None:
            raise TypeError(
                f"tf_args must be a dict, a list or an argparse.Namespace, not {type(d).__name__}."
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self.argv or vars(self))

    def __eq__(self, other: object) -> bool:
        return (
            self.argv == other if isinstance(other, list) else vars(self) == getattr(other, "__dict__", None)
        )

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in sorted(vars(self).items()))
        return repr(self.argv) if self.argv else f"Namespace({fields})"


class TFParams(Stage):
    """For a stage that has `args` beside its params."""

    args: Any = None

    def merge_args_params(self) -> Any:
        """A copy of `args` with every param: one that was set comes first, then `args`, and then a default."""
        merged = copy.copy(self.args)
        for param in filter(self.isDefined, self.params):
            if self.isSet(param) or param.name not in vars(merged):
                setattr(merged, param.name, self.getOrDefault(param))
        return merged

    def _settings(self) -> dict[str, Any]:
        """Each param's value as the stage itself uses it. A None in `args`, as argparse leaves it, is no value."""
        merged = vars(self.merge_args_params())
        settings = {param.name: merged.get(param.name) for param in self.params}
        for param in self.params:
            if settings[param.name] is None and self.isDefined(param):
                settings[param.name] = self.getOrDefault(param)
        return settings


class EstimatorStage(
    Estimator[Any],
    TFParams,
    HasInputMapping,
    HasClusterSize,
    HasNumPS,
    HasInputMode,
    HasMasterNode,
    HasProtocol,
    HasGraceSecs,
    HasTensorboard,
    HasModelDir,
    HasExportDir,
    HasTFRecordDir,
    HasBatchSize,
    HasEpochs,
    HasReaders,
    HasSteps,
    HasOutputMapping,
    HasSignatureDefKey,
    HasTagSet,
    ScoringParams,
    Saved,
):
    _fits: ClassVar[type[ModelStage]]

    keep_input_cols, setKeepInputCols, getKeepInputCols = _param(
        "keep_input_cols", "whether the fitted model keeps the input columns", TypeConverters.toBoolean
    )
    cluster_options, setClusterOptions, getClusterOptions = _param(
        "cluster_options", "arguments for TFCluster.run", _mapping
    )
    train_options, setTrainOptions, getTrainOptions = _param("train_options", "arguments for train", _mapping)

    def __init__(self, train_fn: Callable[[Any, Any], Any], tf_args: Any, export_fn: Any = None) -> None:
        super().__init__()
        if export_fn is not None:
            raise ValueError(
                "export_fn needed TensorFlow 1's sessions. Call compat.export_saved_model in train_fn."
            )
        self.train_fn, self.export_fn, self.args = train_fn, None, Namespace(tf_args)
        self._setDefault(
            input_mapping={},
            cluster_size=1,
            num_ps=0,
            driver_ps_nodes=False,
            input_mode=TFCluster.InputMode.SPARK,
            master_node="chief",
            protocol="grpc",
            tensorboard=False,
            model_dir=None,
            export_dir=None,
            tfrecord_dir=None,
            batch_size=100,
            epochs=1,
            readers=1,
            steps=1000,
            grace_secs=30,
        )

    def _fit(self, dataset: DataFrame) -> ModelStage:
        engine, args, given = engine_of(dataset), self.merge_args_params(), self._settings()
        storage = engine.storage
        if self.args.argv and (own := [p.name for p in self.params if not hasattr(type(self), p.name)]):
            raise ValueError(
                f"train_fn gets only the list that is tf_args, and so not the params {own}. Give a dict."
            )
        # These are the driver's, and may hold what cannot be sent.
        for name in "cluster_options", "train_options":
            vars(args).pop(name, None)
        rows, train_options = self._mapped(dataset), dict(given["train_options"] or {})
        if isinstance(train_options.get("validation"), DataFrame):
            train_options["validation"] = self._mapped(train_options["validation"])
        for name in ("export_dir", "model_dir"):
            if given[name]:
                publication.check_writable(storage, os.fspath(given[name]), name)
        model = self._copyValues(self._fits(self.args))
        roles = {name: given[name] for name in ("num_ps", "tensorboard", "driver_ps_nodes")}
        roles["master_node"] = args.master_node  # None is a value here.
        with (
            _only_fit_for(engine, model._place(), model._own_copy),
            TFCluster.run(
                dataset.sparkSession,
                self.train_fn,
                self.args.argv or args,
                given["cluster_size"],
                **roles | (given["cluster_options"] or {}),
            ) as cluster,
        ):
            model.report = cluster.train(rows, given["epochs"], **train_options)
            cluster.shutdown(grace_secs=given["grace_secs"])
        model._trained_with = given["input_mapping"]
        return model

    def _mapped(self, dataset: DataFrame) -> DataFrame:
        names = sorted(_mapping_for(self, dataset))
        with transform.as_value_error("TFModel"):
            frame, columns = picked(dataset, list(map(schema.Schema(dataset.schema.fields).find, names)))
        return frame.select(columns).toDF(*names)

    def _stored(self, engine: Engine, path: str) -> dict[str, Any]:
        return {"args": vars(self.args), "train_fn": self.train_fn}

    @classmethod
    def _restored(cls, engine: Engine, path: str, args: dict[str, Any], train_fn: Any) -> EstimatorStage:
        return cls(train_fn, args)


class ModelStage(
    Model,
    TFParams,
    HasInputMapping,
    HasOutputMapping,
    HasBatchSize,
    HasModelDir,
    HasExportDir,
    HasSignatureDefKey,
    HasTagSet,
    ScoringParams,
    Saved,
):
    keep_input_cols, setKeepInputCols, getKeepInputCols = _param(
        "keep_input_cols", "whether the result has the input columns too", TypeConverters.toBoolean
    )

    def __init__(self, tf_args: Any) -> None:
        super().__init__()
        self.args = Namespace(tf_args)
        self.report: TFCluster.TrainReport | None = None
        self._trained_with: dict[str, str] | None = None
        self._own_copy = _OwnCopy()
        self._setDefault(
            input_mapping={},
            output_mapping={},
            batch_size=100,
            model_dir=None,
            export_dir=None,
            signature_def_key=None,
            tag_set=None,
            keep_input_cols=False,
        )

    def _transform(self, dataset: DataFrame) -> DataFrame:
        engine_of(dataset)
        if (place := self._place()) is None:
            raise ValueError("TFModel has no model: call setExportDir with a SavedModel or a .keras file.")
        by_tensor: dict[str, list[str]] = {}
        for column, tensor in _mapping_for(self, dataset).items():
            by_tensor.setdefault(tensor, []).append(column)
        given = self._settings()
        forms = [
            (name, form)
            for form in ("vector", "scalar", "binary")
            for name in given.get(f"{form}_outputs") or ()
        ]
        if len(dict(forms)) < len(set(forms)):
            raise ValueError(f"An output can come back in one form only, and these are asked for: {forms}.")
        scoring = transform.Transform(
            self._own_copy.get(place) or shipping.ship(engine_of(dataset), place),
            {tensor: columns if columns[1:] else columns[0] for tensor, columns in by_tensor.items()},
            options.whole("batch_size", given["batch_size"], 1),
            given,
            given["keep_input_cols"],
            given["input_mapping"] == self._trained_with,
            key=given["signature_def_key"],
            tags=given["tag_set"],
            outputs=dict(sorted(given["output_mapping"].items())),
            forms=dict(forms),
        )
        return transform.score(dataset, scoring)

    def _place(self) -> str | None:
        given = self._settings()
        chosen = (given[name] for name in ("export_dir", "model_dir") if self.isSet(name))
        place = next(filter(None, (*chosen, given["export_dir"], given["model_dir"])), None)
        return os.fspath(place) if place else None

    def _stored(self, engine: Engine, path: str) -> dict[str, Any]:
        stored = {
            "args": vars(self.args),
            "copy_of": (place := self._place()),
            "trained_with": self._trained_with,
        }
        if not place:
            return stored
        shipping.publish(
            engine, model := self._own_copy.get(place) or shipping.ship(engine, place), f"{path}/model"
        )
        return stored | ({"loading": model.loading} if model.loading else {})

    @classmethod
    def _restored(
        cls,
        engine: Engine,
        path: str,
        args: dict[str, Any],
        copy_of: str | None,
        trained_with: Any,
        loading: Any = None,
    ) -> ModelStage:
        model = cls(args)
        model._trained_with = trained_with
        # Read at once, so that the stage can be saved over the place that it came from.
        model._own_copy.update({copy_of: shipping.ship(engine, f"{path}/model", loading)} if copy_of else {})
        return model


def _mapping_for(stage: Any, dataset: DataFrame) -> dict[str, str]:
    if not (mapping := stage._settings()["input_mapping"]):
        raise ValueError(
            f"Call setInputMapping({{column: tensor}}). The DataFrame's columns are {dataset.columns}."
        )
    return dict(mapping)


class _OwnCopy(dict[str, shipping.Shipped]):
    """The model of a stage that was loaded, or whose export a later fit has replaced, by the place it stands for."""


_last_fitted: weakref.WeakValueDictionary[str, _OwnCopy] = weakref.WeakValueDictionary()
_fitting: set[str] = set()
_fitting_lock = threading.Lock()


@contextlib.contextmanager
def _only_fit_for(engine: Engine, place: str | None, own_copy: _OwnCopy) -> Iterator[None]:
    """`place` is where the fitted model will look for its weights."""
    if not place:
        yield
        return
    with _fitting_lock:
        if place in _fitting:
            raise ValueError(
                f"Another fit is exporting to {place}, and each would be scored with the other's model. "
                "Use parallelism=1, or give each its own export_dir."
            )
        _fitting.add(place)
    try:
        if (earlier := _last_fitted.pop(place, None)) is not None:
            with contextlib.suppress(ValueError):  # That fit may have exported nothing.
                earlier[place] = shipping.ship(engine, place)
        yield
        _last_fitted[place] = own_copy
    finally:
        _fitting.remove(place)
