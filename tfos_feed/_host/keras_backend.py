"""Keras takes its back end from `KERAS_BACKEND`, or else from a `keras.json` that was left on the host."""

import os
import sys

_VARIABLE = "KERAS_BACKEND"


def choose_tensorflow() -> None:
    """Call it before Keras is imported, which importing TensorFlow may do."""
    os.environ[_VARIABLE] = os.environ.get(_VARIABLE) or "tensorflow"
    check()


def check() -> None:
    config = getattr(sys.modules.get("keras"), "config", None)
    backend = config.backend() if config else os.environ.get(_VARIABLE) or "tensorflow"
    if backend != "tensorflow":
        raise RuntimeError(
            f"Keras is set to its {backend!r} back end, and tfos_feed needs TensorFlow's. Unset {_VARIABLE}, or set "
            f"it to 'tensorflow' before Keras is imported: in env=, or as spark.executorEnv.{_VARIABLE}."
        )
