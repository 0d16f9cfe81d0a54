"""The params of `TFEstimator` and `TFModel`, under TensorFlowOnSpark's names."""

from typing import Any

from pyspark.ml.param import Params, TypeConverters

from tfos_feed._core.options import InputMode
from tfos_feed._ml.stages.params import _mapping, _param


def _spark_mode(value: Any) -> int:
    if value != InputMode.SPARK:
        raise ValueError("A pipeline feeds a DataFrame, so its input mode is InputMode.SPARK.")
    return InputMode.SPARK


def _path(value: Any) -> str:
    return TypeConverters.toString(value.__fspath__() if hasattr(value, "__fspath__") else value)


_int, _text, _flag = TypeConverters.toInt, TypeConverters.toString, TypeConverters.toBoolean


class HasBatchSize(Params):
    batch_size, setBatchSize, getBatchSize = _param("batch_size", "the rows in a batch", _int)


class HasClusterSize(Params):
    cluster_size, setClusterSize, getClusterSize = _param("cluster_size", "the number of nodes", _int)


class HasEpochs(Params):
    epochs, setEpochs, getEpochs = _param("epochs", "the number of epochs to feed", _int)


class HasExportDir(Params):
    export_dir, setExportDir, getExportDir = _param("export_dir", "the exported model's place", _path)


class HasGraceSecs(Params):
    grace_secs, setGraceSecs, getGraceSecs = _param("grace_secs", "shutdown's grace_secs", _int)


class HasInputMapping(Params):
    input_mapping, setInputMapping, getInputMapping = _param(
        "input_mapping", "each input column's tensor", _mapping
    )


class HasInputMode(Params):
    input_mode, setInputMode, getInputMode = _param("input_mode", "the input mode, always SPARK", _spark_mode)


class HasMasterNode(Params):
    master_node, setMasterNode, getMasterNode = _param("master_node", "the chief's job name", _text)


class HasModelDir(Params):
    model_dir, setModelDir, getModelDir = _param("model_dir", "the place for the model's own files", _path)


class HasNumPS(Params):
    num_ps, setNumPS, getNumPS = _param("num_ps", "how many of the nodes are parameter servers", _int)
    driver_ps_nodes, setDriverPSNodes, getDriverPSNodes = _param(
        "driver_ps_nodes", "whether parameter servers run on the driver's host", _flag
    )


class HasOutputMapping(Params):
    output_mapping, setOutputMapping, getOutputMapping = _param(
        "output_mapping", "each output tensor's column", _mapping
    )


class HasProtocol(Params):
    protocol, setProtocol, getProtocol = _param("protocol", "args.protocol, for train_fn alone", _text)


class HasReaders(Params):
    readers, setReaders, getReaders = _param("readers", "args.readers, for train_fn alone", _int)


class HasSignatureDefKey(Params):
    signature_def_key, setSignatureDefKey, getSignatureDefKey = _param(
        "signature_def_key", "the SavedModel's signature to score with", _text
    )


class HasSteps(Params):
    steps, setSteps, getSteps = _param("steps", "args.steps, for train_fn alone", _int)


class HasTagSet(Params):
    tag_set, setTagSet, getTagSet = _param("tag_set", "the SavedModel's tags, with commas between", _text)


class HasTensorboard(Params):
    tensorboard, setTensorboard, getTensorboard = _param("tensorboard", "whether to start TensorBoard", _flag)


class HasTFRecordDir(Params):
    tfrecord_dir, setTFRecordDir, getTFRecordDir = _param(
        "tfrecord_dir", "args.tfrecord_dir, for train_fn alone", _path
    )


def _as_given(value: Any) -> Any:
    return value


class ScoringParams(Params):
    """What an estimator hands on to its model."""

    fill_null, setFillNull, getFillNull = _param("fill_null", "what stands for a null", _as_given)
    pad, setPad, getPad = _param("pad", "the length that arrays are filled up to", _as_given)
    truncate, setTruncate, getTruncate = _param("truncate", "how many items of an array are kept", _as_given)
    dtypes, setDtypes, getDtypes = _param("dtypes", "the columns' types", _as_given)
    vector_outputs, setVectorOutputs, getVectorOutputs = _param(
        "vector_outputs", "the tensors that come back as ML vectors", TypeConverters.toListString
    )
    scalar_outputs, setScalarOutputs, getScalarOutputs = _param(
        "scalar_outputs", "the tensors that come back as one double", TypeConverters.toListString
    )
    binary_outputs, setBinaryOutputs, getBinaryOutputs = _param(
        "binary_outputs", "the string tensors that come back as binary", TypeConverters.toListString
    )
