"""A fitted model in Keras's own format, for `getModel`. That loses some things silently, so the copy is checked."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyspark import cloudpickle
from tensorflow import keras

from tfos_feed._ml import probe
from tfos_feed._ml.forward import Forward, raw_results
from tfos_feed._tensorflow.aliases import TensorNest
from tfos_feed._tensorflow.keras.local_model import own_objects


@dataclass
class Copy:
    file: bytes | None = None
    loading: bytes | None = None
    why_not: str | None = None  # There is no file.
    probe: dict[str, Any] | None = None
    row_bytes: int = 0


def checked(model: keras.Model, forward: Forward, x: TensorNest, scratch: str) -> Copy:
    """`x` is a batch of real rows. It raises nothing, as the fitted model scores without this copy."""
    copy = Copy()
    try:
        notes = probe.notes(model, lambda: forward.raw(x))
        if probe.scores_rows_alone(forward.raw, x):
            copy.row_bytes = max((note.row_bytes for note in notes), default=0)
        loading = {"custom_objects": own_objects(model), "safe_mode": False}
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            model.save(file := Path(folder, "model.keras"))
            loaded = keras.models.load_model(file, compile=False, **loading)
            content = file.read_bytes()
        differing = probe.differing_vocabulary(model, loaded)
        if differing := differing or probe.differing_layer(notes, loaded, lambda: raw_results(loaded, x)):
            copy.why_not = probe.DIFFERS.format(differing)
            return copy
        copy.loading, copy.file = cloudpickle.dumps(loading), content
    except Exception as error:
        layer = _layer_that_is_lost(model)
        copy.why_not = f"Keras cannot save and load its layer {layer!r}: {type(error).__name__}: {error}"
        return copy
    with contextlib.suppress(probe.LayerFailed):  # It may take no made-up rows.
        if shapes := probe.shapes_of(x):
            notes = probe.notes(model, lambda: forward.raw(probe.made_up(shapes)))
            copy.probe = {"shapes": shapes, "notes": list(map(list, notes))}
    return copy


def _layer_that_is_lost(model: keras.Model) -> str:
    """The innermost that cannot be made again by itself."""
    for layer in reversed(list(model._flatten_layers())):
        try:
            with keras.utils.custom_object_scope(own_objects(model)):
                config = keras.utils.serialize_keras_object(layer)
                again = keras.utils.deserialize_keras_object(config, safe_mode=False)
            if hasattr(layer, "get_vocabulary"):
                with tempfile.TemporaryDirectory() as folder:
                    layer.save_assets(folder)
                    again.load_assets(folder)
            elif isinstance(layer, keras.layers.Lambda):
                again(layer.input)
        except Exception:
            return str(layer.name)
    return str(model.name)
