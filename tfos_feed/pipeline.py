"""Spark ML stages: `TFEstimator` trains on a cluster, and `TFModel` scores without one."""

import argparse
import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from pyspark.ml import Estimator, Model
from pyspark.ml.param import Params, TypeConverters
from pyspark.ml.util import MLReadable, MLReader, MLWritable, MLWriter

from tfos_feed import TFCluster
from tfos_feed._core import options as _options
from tfos_feed._driver.ml import models as _models
from tfos_feed._driver.ml import persistence as _persistence
from tfos_feed._driver.ml.params import (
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
    _param,
)
from tfos_feed._driver.spark import sources as _sources
from tfos_feed._driver.storage import filesystems as _filesystems
from tfos_feed._driver.storage import publication as _publication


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


class TFParams(Params):
    """For a stage that has `args` beside its params."""

    args: Any = None

    def merge_args_params(self) -> Any:
        """A copy of `args` with every param on top, also those that are at their defaults."""
        merged = copy.copy(self.args)
        vars(merged).update(
            {param.name: self.getOrDefault(param) for param in self.params if self.isDefined(param)}
        )
        return merged


class _Saved(MLReadable[Any], MLWritable):
    def write(self) -> MLWriter:
        return _persistence.Writer(self)

    @classmethod
    def read(cls) -> MLReader[Any]:
        return _persistence.Reader(cls)


class TFEstimator(
    Estimator["TFModel"],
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
    _Saved,
):
    """`fit` runs `train_fn(args, ctx)` on a cluster, fed with the mapped columns in sorted order."""

    keep_input_cols, setKeepInputCols, getKeepInputCols = _param(
        "keep_input_cols", "whether the fitted model keeps the input columns", TypeConverters.toBoolean
    )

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

    def _fit(self, dataset: Any) -> "TFModel":
        sc, args = dataset.sparkSession.sparkContext, self.merge_args_params()
        _models.check_columns(dataset, args.input_mapping)
        for name in ("export_dir", "model_dir"):
            if getattr(args, name):
                _publication.check_writable(_filesystems.Storage(sc), getattr(args, name), name)
        names = sorted(args.input_mapping)
        rows = _sources.by_position(dataset, [dataset.columns.index(name) for name in names]).toDF(*names)
        roles = {"driver_ps_nodes": args.driver_ps_nodes, "master_node": args.master_node}
        with (
            _only_fit_for(sc, args.export_dir),
            TFCluster.run(
                sc,
                self.train_fn,
                self.args.argv or args,
                args.cluster_size,
                args.num_ps,
                args.tensorboard,
                **roles,
            ) as cluster,
        ):
            cluster.train(rows, args.epochs)
            cluster.shutdown(grace_secs=args.grace_secs)
        model = TFModel(self.args)
        model._trained_with = args.input_mapping
        _last_fitted[args.export_dir] = model._own_copy
        return self._copyValues(model)

    def _stored(self, sc: Any, path: str) -> dict[str, Any]:
        return {"args": vars(self.args), "train_fn": self.train_fn}

    @classmethod
    def _restored(cls, sc: Any, path: str, args: dict[str, Any], train_fn: Any) -> "TFEstimator":
        return cls(train_fn, args)


class TFModel(
    Model,
    TFParams,
    HasInputMapping,
    HasOutputMapping,
    HasBatchSize,
    HasModelDir,
    HasExportDir,
    HasSignatureDefKey,
    HasTagSet,
    _Saved,
):
    """`transform` scores with the SavedModel or `.keras` file in `export_dir`, or else in `model_dir`."""

    keep_input_cols, setKeepInputCols, getKeepInputCols = _param(
        "keep_input_cols", "whether the result has the input columns too", TypeConverters.toBoolean
    )

    def __init__(self, tf_args: Any) -> None:
        super().__init__()
        self.args = Namespace(tf_args)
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

    def _transform(self, dataset: Any) -> Any:
        place = self._place()
        if place is None:
            raise ValueError("TFModel has no model: call setExportDir with a SavedModel or a .keras file.")
        return _models.score(
            dataset,
            self._own_copy.get(place) or _models.ship(dataset.sparkSession.sparkContext, place),
            self.getSignatureDefKey(),
            self.getTagSet(),
            self.getInputMapping(),
            self.getOutputMapping(),
            _options.whole("batch_size", self.getBatchSize(), 1),
            self.getKeepInputCols(),
            self.getInputMapping() == self._trained_with,
        )

    def _place(self) -> str | None:
        return self.getExportDir() or self.getModelDir() or getattr(self.args, "export_dir", None)

    def _stored(self, sc: Any, path: str) -> dict[str, Any]:
        if place := self._place():
            _models.publish(sc, self._own_copy.get(place) or _models.ship(sc, place), f"{path}/model")
        return {"args": vars(self.args), "copy_of": place, "trained_with": self._trained_with}

    @classmethod
    def _restored(
        cls, sc: Any, path: str, args: dict[str, Any], copy_of: str | None, trained_with: Any
    ) -> "TFModel":
        model = cls(args)
        model._trained_with = trained_with
        # Read at once, so that the stage can be saved over the place that it came from.
        model._own_copy.update({copy_of: _models.ship(sc, f"{path}/model")} if copy_of else {})
        return model


class _OwnCopy(dict[str, _models.Shipped]):
    """The model of a stage that was loaded, or whose export a later fit has replaced, by the place it stands for."""


_last_fitted: "weakref.WeakValueDictionary[str, _OwnCopy]" = weakref.WeakValueDictionary()
_fitting: set[str] = set()
_fitting_lock = threading.Lock()


@contextlib.contextmanager
def _only_fit_for(sc: Any, export_dir: str | None) -> Iterator[None]:
    with _fitting_lock:
        if export_dir in _fitting:
            raise ValueError(
                f"Another fit is exporting to {export_dir}, and each would be scored with the other's model. "
                "Use parallelism=1, or give each its own export_dir."
            )
        _fitting.update([export_dir] if export_dir else [])
    try:
        if export_dir and (earlier := _last_fitted.pop(export_dir, None)) is not None:
            with contextlib.suppress(ValueError):  # That fit may have exported nothing.
                earlier[export_dir] = _models.ship(sc, export_dir)
        yield
    finally:
        _fitting.difference_update([export_dir])
