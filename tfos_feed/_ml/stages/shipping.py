"""A model's files on the driver, and their way to the executors."""

import contextlib
import hashlib
import io
import json
import sys
import threading
import weakref
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pyspark import cloudpickle

from tfos_feed._driver.storage.publication import Publication
from tfos_feed._spark.engine import Engine


@dataclass
class Shipped:
    """A model's files as they were at one time."""

    place: str
    version: str
    files: dict[str, bytes] = field(repr=False)
    loading: bytes | None = None  # What Keras needs to load them, pickled.
    signatures: dict[Any, Any] = field(default_factory=dict)
    _broadcasts: "weakref.WeakKeyDictionary[Any, Any]" = field(default_factory=weakref.WeakKeyDictionary)

    @property
    def is_keras(self) -> bool:
        return "saved_model.pb" not in self.files

    def broadcast(self, engine: Engine) -> Any:
        with _shipping:
            if engine.application not in self._broadcasts:
                self._broadcasts[engine.application] = engine.broadcast(self.files)
            return self._broadcasts[engine.application]


_shipped: "weakref.WeakKeyDictionary[Any, dict[str, Shipped]]" = weakref.WeakKeyDictionary()
_shipping = threading.Lock()


def ship(engine: Engine, uri: str, loading: bytes | None = None) -> Shipped:
    """The model that is at `uri` now. It is read again only when a name, size or time there has changed."""
    storage = engine.storage
    try:
        fs, root = storage.resolve(uri)
        found = [(relative, entry) for relative, entry in storage.walk(uri) if not entry.is_folder]
    except OSError as error:
        raise ValueError(f"TFModel cannot read its model: {error}") from None
    names = [relative for relative, _ in found]
    if "/saved_model.pb" in names:
        found = [
            (r, e)
            for r, e in found
            if r.split("/")[1].split(".")[0] in ("saved_model", "variables", "assets", "fingerprint")
        ]
    else:
        beside = [(r, e) for r, e in found if r.count("/") < 2 and not e.name.endswith(".weights.h5")]
        found = [(r, e) for r, e in beside if e.name.endswith(".keras")]
        found = found or [(r, e) for r, e in beside if e.name.endswith((".h5", ".hdf5"))]
        if len(found) != 1:
            raise ValueError(
                f"{root} is neither a SavedModel, a .keras, .h5 or .hdf5 file of a model, nor a folder with one such "
                f"file: it holds {names[:10]}."
            )
    version = hashlib.sha256(repr((root, found)).encode()).hexdigest()
    with _shipping:
        known = _shipped.setdefault(engine.application, {})
        if root not in known or known[root].version != version:
            files = {
                (relative[1:] or entry.name): b"".join(fs.read(root + relative)) for relative, entry in found
            }
            known[root] = Shipped(root, version, files)
        model = known[root]
    return replace(model, loading=loading or _programs_own(model)) if model.is_keras else model


def _programs_own(model: Shipped) -> bytes | None:
    """The classes and functions that a file of Keras's names, and that only this program knows."""
    if (keras := sys.modules.get("keras")) is None:
        return None
    try:
        config = _config_of(*next(iter(model.files.items())))
    except (zipfile.BadZipFile, KeyError, ValueError, OSError):
        return None  # Keras says what is wrong with it.
    config.pop("compile_config", None)  # Scoring needs no loss, and executors may not have it.
    registered = keras.saving.get_custom_objects()
    own = {text: registered[text] for text in _texts(config, None) if text in registered}
    # A file has only the bare name of a class that was not registered when it was saved.
    bare = {name.rpartition(">")[2]: each for name, each in registered.items()} | vars(
        sys.modules["__main__"]
    )
    for name in _texts(config, "registered_name" if "module" in config else "class_name"):
        if name not in own and callable(bare.get(name)) and not bare[name].__module__.startswith("keras."):
            own[name] = bare[name]
    unsafe = sys.modules["keras.src.saving.serialization_lib"].in_safe_mode() is False
    return cloudpickle.dumps({"custom_objects": own, "safe_mode": not unsafe}) if own or unsafe else None


def _config_of(name: str, content: bytes) -> Any:
    if name.endswith(".keras"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return json.loads(archive.read("config.json"))
    import h5py

    with h5py.File(io.BytesIO(content)) as file:
        return json.loads(file.attrs["model_config"])


def _texts(config: Any, under: str | None, key: str | None = None) -> Iterator[str]:
    if isinstance(config, dict | list):
        for name, child in config.items() if isinstance(config, dict) else ((key, each) for each in config):
            yield from _texts(child, under, name)
    elif isinstance(config, str) and under in (None, key):
        yield config


def publish(engine: Engine, model: Shipped, uri: str) -> None:
    with contextlib.closing(Publication(engine.storage, uri)) as publication:
        for relative, content in model.files.items():
            publication.add(relative.rpartition("/")[0], is_folder=True)
            publication.add(relative, is_folder=False)
            publication.write(content)
        publication.commit()
