"""A model by way of a file, for `ctx.local_model` and for `tfos_feed.ml`."""

from __future__ import annotations

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tensorflow import keras


def own_objects(model: keras.Model) -> dict[str, Any]:
    """The program's own classes and functions in a model, as `load_model` takes them."""
    compiled = [
        getattr(model, "loss", None),
        getattr(getattr(model, "_compile_metrics", None), "_user_metrics", None),
    ]
    optimizer = getattr(model, "optimizer", None)
    parts = [
        *model._flatten_layers(),
        *keras.tree.flatten(compiled),
        optimizer,
        getattr(optimizer, "_learning_rate", None),
    ]
    parts += [
        value
        for layer in model._flatten_layers()
        for name, value in vars(layer).items()
        if name in ("function", "_function")
        or name.endswith(("activation", "regularizer", "constraint", "initializer"))
    ]
    named: Any = (part if hasattr(part, "__name__") else type(part) for part in parts)
    return {
        name: each
        for each in named
        if (each.__module__ or "").partition(".")[0] not in ("keras", "tf_keras", "tensorflow", "builtins")
        for name in (each.__name__, keras.utils.get_registered_name(each))
    }


def copy_outside_strategy(model: keras.Model, scratch: str) -> keras.Model:
    """By way of a file, which unlike a clone has the vocabularies and the compiled losses and metrics too."""
    own = own_objects(model)
    # A strategy's scope belongs to its thread. Inside one, even saving would wait for the other workers.
    with tempfile.TemporaryDirectory(dir=scratch) as folder, ThreadPoolExecutor(1) as thread:
        path = os.path.join(folder, "model.keras")
        thread.submit(model.save, path).result()
        return thread.submit(keras.models.load_model, path, custom_objects=own, safe_mode=False).result()
