"""The Spark ML params of our pipeline stages, under TensorFlowOnSpark's names."""

from collections.abc import Callable, Mapping
from typing import Any

from pyspark.ml import Estimator
from pyspark.ml.param import Param, Params, TypeConverters

from tfos_feed._core.options import InputMode


def _param(name: str, doc: str, convert: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
    """A param, its setter and its getter."""

    def setter(self: Params, value: Any) -> Params:
        return self._set(**{name: value})

    def getter(self: Params) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    setter.__doc__, getter.__doc__ = f"Sets {doc}.", f"Gets {doc}."
    return Param(Params._dummy(), name, doc, convert), setter, getter


def add_param(stage: Params, name: str, convert: Callable[[Any], Any] | None = None) -> None:
    """Gives one stage a param that its class does not have."""
    if hasattr(stage, name) or name.startswith("_"):
        raise TypeError(f"A param named {name!r} would hide {type(stage).__name__}'s own {name}. Rename it.")
    setattr(stage, name, Param(stage, name, "a hyperparameter", convert))


class Stage(Params):
    """Spark drops the params that a stage's class does not have, and every point of a grid then trains alike."""

    @property
    def params(self) -> list[Param[Any]]:
        return [value for _, value in sorted(vars(self).items()) if isinstance(value, Param)]

    def set(self, param: Param[Any], value: Any) -> None:
        super().set(self._adopted(param), value)

    def copy(self, extra: Any = None) -> Any:
        for param in self.params:
            self._adopted(param)
        if isinstance(extra, dict):
            extra = {self._adopted(param): value for param, value in extra.items()}
        return super().copy(extra)

    def _adopted(self, param: Any) -> Any:
        if not (
            isinstance(param, Param)
            and param.parent in (self.uid, "undefined")
            and isinstance(self, Estimator)
        ):
            return param
        if self.hasParam(param.name) and self.getParam(param.name).parent != self.uid:
            delattr(self, param.name)
        if not self.hasParam(param.name):
            add_param(self, param.name, param.typeConverter)
        return self.getParam(param.name)


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{value!r} is not a dict")
    return dict(value)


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
