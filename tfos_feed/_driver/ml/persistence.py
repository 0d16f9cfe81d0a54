"""How pipeline stages are saved.

metadata/   Spark's own, with an entry "tfosFeed": {"format": 1, and what `_stored` gives}
model/      a TFModel's copy of its model, so that the saved stage is whole by itself
"""

import base64
import contextlib
import io
import json
import pickle
from typing import Any

from pyspark import cloudpickle
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter

FORMAT = 1
# A pickled `train_fn` names the private modules that defined our public names in the release that saved it.
_MOVED = {
    "tfos_feed._driver.params": "tfos_feed._driver.ml.params",
    "tfos_feed._feeder.examples": "tfos_feed._tasks.tfrecords",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(module, module), name)


def _encode(value: Any) -> dict[str, Any]:
    """JSON where that loses nothing, since a pickle may not outlast a Python version."""
    with contextlib.suppress(TypeError, ValueError):
        if json.loads(json.dumps(value, allow_nan=False)) == value:
            return {"json": value}
    return {"pickle": base64.b64encode(cloudpickle.dumps(value)).decode()}


def _decode(stored: dict[str, Any]) -> Any:
    return (
        stored["json"]
        if "json" in stored
        else _Unpickler(io.BytesIO(base64.b64decode(stored["pickle"]))).load()
    )


class Writer(MLWriter):
    def __init__(self, stage: Any) -> None:
        super().__init__()
        self._stage = stage

    def saveImpl(self, path: str) -> None:
        stored = {name: _encode(value) for name, value in self._stage._stored(self.sc, path).items()}
        DefaultParamsWriter.saveMetadata(
            self._stage, path, self.sc, {"tfosFeed": {"format": FORMAT, **stored}}
        )


class Reader(MLReader[Any]):
    def __init__(self, kind: Any) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        metadata = DefaultParamsReader.loadMetadata(
            path, self.sc, f"tfos_feed.pipeline.{self._kind.__name__}"
        )
        stored = dict(metadata["tfosFeed"])
        if (version := stored.pop("format")) > FORMAT:
            raise ValueError(
                f"The stage in {path} has format {version}, and this tfos_feed reads up to {FORMAT}."
            )
        stage = self._kind._restored(
            self.sc, path, **{name: _decode(value) for name, value in stored.items()}
        )
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        return stage
