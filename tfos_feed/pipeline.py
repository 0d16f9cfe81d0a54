"""TensorFlowOnSpark's Spark ML stages: `TFEstimator` trains on a cluster, and `TFModel` scores without one."""

from tfos_feed._tfos import stages as _stages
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
)
from tfos_feed._tfos.stages import Namespace, TFParams

__all__ = [
    "HasBatchSize",
    "HasClusterSize",
    "HasEpochs",
    "HasExportDir",
    "HasGraceSecs",
    "HasInputMapping",
    "HasInputMode",
    "HasMasterNode",
    "HasModelDir",
    "HasNumPS",
    "HasOutputMapping",
    "HasProtocol",
    "HasReaders",
    "HasSignatureDefKey",
    "HasSteps",
    "HasTFRecordDir",
    "HasTagSet",
    "HasTensorboard",
    "Namespace",
    "TFEstimator",
    "TFModel",
    "TFParams",
]


class TFModel(_stages.ModelStage):
    """Scores a DataFrame with the SavedModel or the Keras file in `export_dir`, or else in `model_dir`.

    Args:
        tf_args: A dict or a namespace of params' values, or None. A param that is set comes first.

    Example:
        model = TFModel(None).setExportDir("hdfs:///model").setInputMapping({"pixels": "image"})
        model.setOutputMapping({"output_0": "scores"}).transform(df)
    """


class TFEstimator(_stages.EstimatorStage):
    """Runs `train_fn(args, ctx)` on a cluster, fed with the mapped columns in sorted order, and gives a `TFModel`.

    Args:
        train_fn: As `map_fun` of `TFCluster.run`. It has to export its model to `args.export_dir`.
        tf_args: A dict or a namespace, which `train_fn` gets with every param added; or a command line.
        export_fn: Has to be None. Call `compat.export_saved_model` in `train_fn`.

    Example:
        estimator = TFEstimator(train_fn, {"rate": 0.1}).setInputMapping({"pixels": "image", "label": "label"})
        model = estimator.setClusterSize(2).setEpochs(3).setExportDir("hdfs:///model").fit(df)
    """

    _fits = TFModel
