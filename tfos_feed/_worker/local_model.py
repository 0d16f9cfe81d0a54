"""`ctx.local_model`."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tensorflow import keras


def copy_outside_strategy(model: Any, scratch: str) -> Any:
    """By way of a file, which unlike a clone has the vocabularies and the compiled losses and metrics too."""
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
        getattr(layer, name, None)
        for layer in model._flatten_layers()
        for name in ("activation", "function", "_function")
    ]
    named = (part if hasattr(part, "__name__") else type(part) for part in parts)
    own = {
        each.__name__: each
        for each in named
        if each.__module__.partition(".")[0] not in ("keras", "builtins")
    }
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = os.path.join(folder, "model.keras")
        model.save(path)
        # A strategy's scope belongs to its thread, so a new thread is outside any.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(keras.models.load_model, path, custom_objects=own, safe_mode=False).result()
