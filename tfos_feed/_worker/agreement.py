"""Stops a `fit` whose preprocessing layers were adapted to each worker's own rows."""

import gc
import hashlib
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_feed._worker import keras_calls
from tfos_feed._worker.dataset import upstream
from tfos_feed._worker.link import Link
from tfos_feed.errors import DataError


def check_before_fit(link: Link, dataset: Any) -> None:
    model = keras_calls.model_starting_to_fit()
    if model is None:
        return
    # By position in the model, since generated names may differ between workers.
    states = [(layer.name, _digest(layer)) for layer in model._flatten_layers()]
    states += sorted((layer.name, _digest(layer)) for layer in _lookups_in(dataset))
    states = [(name, digest) for name, digest in states if digest]
    if not states:
        return
    for others in link.gather("layers", states):
        differing = [
            name for (name, mine), (_, theirs) in zip(states, others, strict=False) if mine != theirs
        ]
        if differing:
            raise DataError(
                f"The state of the layer {differing[0]!r} differs between workers, so they would train one model "
                "on inputs that mean different things. layer.adapt(dataset) sees only one worker's rows: use "
                "feed.adapt({column: layer})."
            )


def _digest(layer: Any) -> str | None:
    if hasattr(layer, "get_vocabulary"):
        state = repr(list(map(str, layer.get_vocabulary()))).encode()
    elif hasattr(layer, "adapt") and getattr(layer, "mean", None) is not None:
        state = np.asarray(layer.mean).tobytes() + np.asarray(layer.variance).tobytes()
    elif getattr(layer, "bin_boundaries", None) is not None:
        state = repr(list(layer.bin_boundaries)).encode()
    else:
        return None
    return hashlib.sha256(state).hexdigest()


def _lookups_in(dataset: Any) -> list[Any]:
    """The layers whose tables the dataset's `map` functions hold on to."""
    if not isinstance(dataset, tf.data.Dataset):
        return []
    functions = [wrapper.function for each in upstream(dataset) for wrapper in each._functions()]
    handles = {id(tensor) for function in functions for tensor in function.captured_inputs}
    if not handles:
        return []
    layers = [
        each
        for each in gc.get_objects()
        if hasattr(type(each), "get_vocabulary") and not isinstance(each, type)
    ]
    tables = ((layer, getattr(layer, "lookup_table", None)) for layer in layers)
    return [layer for layer, table in tables if id(getattr(table, "resource_handle", None)) in handles]
