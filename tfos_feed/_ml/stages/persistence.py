"""How pipeline stages are saved.

metadata/   Spark's own, with an entry "tfosFeed": {"format": 1, and what `_stored` gives}. Its "params" has those
            that Spark's JSON cannot hold, and "own_params" names those that the stage's class does not have.
model/      a fitted stage's copy of its model, so that the saved stage is whole by itself; see fitted.py
keras/      the Keras file beside that, for `getModel`
"""

import base64
import contextlib
import io
import json
import pickle
from typing import Any

import pyspark
from pyspark import cloudpickle
from pyspark.ml.param import Param, Params
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)

from tfos_feed._core import listing
from tfos_feed._ml.stages.params import add_param
from tfos_feed._spark.engine import Engine
from tfos_feed._spark.engines import engine_for
from tfos_feed._tfrecords.example_pb2 import Example

FORMAT = 2  # The newest. Only a fitted model of `tfos_feed.ml` needs it.
_PARTS = "metadata", "model", "keras"
# A pickled `train_fn` names the private modules that defined our public names in the release that saved it.
_MOVED = {
    "tfos_feed._driver.params": "tfos_feed._tfos.params",
    "tfos_feed._driver.ml.params": "tfos_feed._tfos.params",
    "tfos_feed._feeder.examples": "tfos_feed._tfrecords.examples",
    "tfos_feed._tasks.examples": "tfos_feed._tfrecords.examples",
}
_REPLACED: dict[tuple[str, str], object] = {
    # These two did nothing but raise an error, so a function that names one has never called it.
    ("tfos_feed.TFNode", "start_cluster_server"): None,
    ("tfos_feed.TFNode", "export_saved_model"): None,
    ("tfos_feed._feeder.examples", "_example_class"): lambda: Example,  # In a function from `toTFExample`.
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _REPLACED:
            return _REPLACED[module, name]
        return super().find_class(_MOVED.get(module, module), name)


def _is_json(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return bool(json.loads(json.dumps(value, allow_nan=False)) == value)
    return False


def _encode(value: Any) -> dict[str, Any]:
    """JSON where that loses nothing, since a pickle may not outlast a Python version."""
    if _is_json(value):
        return {"json": value}
    return {"pickle": base64.b64encode(cloudpickle.dumps(value)).decode()}


def _decode(stored: dict[str, Any]) -> Any:
    return (
        stored["json"]
        if "json" in stored
        else _Unpickler(io.BytesIO(base64.b64decode(stored["pickle"]))).load()
    )


class Saved(MLReadable[Any], MLWritable):
    """A stage with `_stored(engine, path)`, and `_restored(engine, path, **stored)` to undo that."""

    _format = 1

    def write(self) -> MLWriter:
        return _Writer(self)

    @classmethod
    def read(cls) -> MLReader[Any]:
        return _Reader(cls)


def _check_that_spark_can_load(engine: Engine, path: str) -> None:
    """A Pipeline or a tuner saves its stages below its own metadata, and Spark reads all those as globs."""
    files, full = engine.storage.resolve(path)
    around = (full.rsplit("/", levels)[0] for levels in (1, 2))
    special = "[]{}*?\\," if pyspark.__version__.startswith("3.") else "[]{}*?\\"
    if set(special) & set(full) and any(files.stat(f"{each}/metadata/_SUCCESS") for each in around):
        raise ValueError(
            f"Spark would read {full} as a pattern when it loads the pipeline, and might load another one. Choose a "
            f"path with none of the characters {' '.join(special)}"
        )


def _metadata(engine: Engine, path: str) -> dict[str, Any]:
    """Not by Spark's reader, which takes the path for a glob."""
    storage = engine.storage
    files, folder = storage.resolve(f"{path}/metadata")
    for relative, entry in storage.walk(folder):
        if entry.size and not (entry.is_folder or listing.is_hidden(entry.name)):
            return dict(json.loads(b"".join(files.read(folder + relative))))
    raise FileNotFoundError(f"There is no saved stage in {path}: its metadata is empty.")


class _Writer(MLWriter):
    def __init__(self, stage: Any) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        stage, engine = self._stage, engine_for(self.sparkSession)
        files, full = engine.storage.resolve(path)
        if self.shouldOverwrite:  # Spark's own way needs a JVM in this process.
            files.delete(full)
        elif taken := [part for part in _PARTS if files.stat(f"{full}/{part}")]:
            # Spark would say so only when it comes to the metadata, after the model has been replaced.
            raise FileExistsError(
                f"{full}/{taken[0]} already exists. Choose another path, or replace all that is in this one with "
                "write().overwrite().save(path)."
            )
        _check_that_spark_can_load(engine, path)
        given = {param.name: stage.getOrDefault(param) for param in stage.params if stage.isSet(param)}
        plain = {name: value for name, value in given.items() if value is not None and _is_json(value)}
        more = {
            "params": {name: value for name, value in given.items() if name not in plain},
            "own_params": [
                p.name for p in stage.params if not isinstance(getattr(type(stage), p.name, None), Param)
            ],
        }
        fields = stage._stored(engine, path) | {name: value for name, value in more.items() if value}
        stored = {name: _encode(value) for name, value in fields.items()}
        spark: Any = self.sc if pyspark.__version__.startswith("3.") else self.sparkSession
        DefaultParamsWriter.saveMetadata(
            stage, path, spark, {"tfosFeed": {"format": stage._format, **stored}}, plain
        )


class _Reader(MLReader[Any]):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Params:
        kind, engine = self._kind, engine_for(self.sparkSession)
        metadata = _metadata(engine, path)
        if metadata["class"] != (name := f"{kind.__module__}.{kind.__name__}"):
            raise ValueError(f"The stage in {path} is a {metadata['class']}, and no {name}.")
        if (version := metadata["tfosFeed"].pop("format")) > FORMAT:
            raise ValueError(
                f"The stage in {path} has format {version}, and this tfos_feed reads up to {FORMAT}."
            )
        stored = {name: _decode(value) for name, value in metadata["tfosFeed"].items()}
        params, own = stored.pop("params", {}), stored.pop("own_params", [])
        stage = kind._restored(engine, path, **stored)
        stage._resetUid(metadata["uid"])
        for name in own:
            add_param(stage, name)
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage._set(**params)
