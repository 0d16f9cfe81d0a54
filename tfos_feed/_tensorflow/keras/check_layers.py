"""Stops a `fit` whose preprocessing layers were adapted to each worker's own rows."""

from __future__ import annotations

import hashlib
import weakref

import keras
import numpy as np
import tensorflow as tf

from tfos_feed._tensorflow.dataset import upstream
from tfos_feed._tensorflow.keras import internals
from tfos_feed._tensorflow.keras.team import Team
from tfos_feed.errors import DataError

ADAPTABLE = (
    keras.layers.Discretization,
    keras.layers.IntegerLookup,
    keras.layers.Normalization,
    keras.layers.StringLookup,
    keras.layers.TextVectorization,
)
called: weakref.WeakSet[keras.Layer] = weakref.WeakSet()  # Every such layer that has been called.


def check_before_fit(team: Team, model: keras.Model, dataset: tf.data.Dataset) -> None:
    if team.workers == 1:
        return
    # By position, since generated names may differ between workers.
    layers = *internals.layers_of(model), *_layers_in(dataset)
    states = [(layer.name, digest) for layer in layers if (digest := _digest(layer))]
    for theirs in team.gather("layers", [digest for _, digest in states]):
        if differing := [name for at, (name, digest) in enumerate(states) if theirs[at : at + 1] != [digest]]:
            raise DataError(
                f"The state of the layer {differing[0]!r} differs between workers, so they would train one model "
                "on inputs that mean different things. layer.adapt(dataset) sees only one worker's rows: use "
                "feed.adapt({column: layer})."
            )


def _digest(layer: keras.Layer) -> str | None:
    if hasattr(layer, "get_vocabulary"):
        state = repr(list(map(str, layer.get_vocabulary()))).encode()
    elif hasattr(layer, "adapt") and getattr(layer, "mean", None) is not None:
        state = np.asarray(layer.mean).tobytes() + np.asarray(layer.variance).tobytes()
    elif getattr(layer, "bin_boundaries", None) is not None:
        state = repr(list(layer.bin_boundaries)).encode()
    else:
        return None
    return hashlib.sha256(state).hexdigest()


def _layers_in(dataset: tf.data.Dataset) -> list[keras.Layer]:
    """The adaptable layers whose tables, means or boundaries the dataset's `map` functions hold on to, in order."""
    if not isinstance(dataset, tf.data.Dataset):
        return []
    functions = [wrapper.function for each in upstream(dataset) for wrapper in each._functions()]
    held: list[object] = [id(tensor) for function in functions for tensor in function.captured_inputs]
    held += [
        np.float32(op.get_attr("boundaries")).tobytes()
        for function in functions
        for op in function.graph.get_operations()
        if op.type == "Bucketize"
    ]
    marked = {_mark(each): each for each in called}
    return [marked[mark] for mark in held if mark in marked]


def _mark(layer: keras.Layer) -> object:
    """What a traced function holds if it calls the layer."""
    if getattr(layer, "bin_boundaries", None) is not None:
        return np.float32(layer.bin_boundaries).tobytes()
    table = getattr(layer, "lookup_table", None)
    return id(getattr(table, "resource_handle", None) if table is not None else getattr(layer, "mean", None))
