"""When `patches.py` is applied. This module imports no Keras until it is called."""

import contextlib
import functools
import importlib
from types import ModuleType

import wrapt

from tfos_feed._host import keras_setup


def patch_keras() -> None:
    """Raises RuntimeError for a Keras that we cannot train with."""
    importlib.import_module("keras")
    keras_setup.check()
    from tfos_feed._tensorflow.keras import patches

    patches.install()


@functools.cache
def patch_keras_on_import() -> None:
    """In `model.fit(feed.dataset(64))`, Python looks `fit` up before any code of ours has run."""

    def imported(_: ModuleType) -> None:
        with contextlib.suppress(
            RuntimeError
        ):  # It is raised again if the program turns to a dataset or a strategy.
            patch_keras()

    for name in "keras", "tf_keras":
        wrapt.register_post_import_hook(imported, name)
