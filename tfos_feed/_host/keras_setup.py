"""Whether the host's Keras is one that we can train with: its version, and its back end.

Keras takes its back end from `KERAS_BACKEND`, or else from a `keras.json` that was left on the host.
"""

import os
import sys

_VARIABLE = "KERAS_BACKEND"
_OLDEST, _TOO_NEW = (3, 12), (3, 17)  # Both ends are tested. pyproject.toml says the same.


def choose_tensorflow() -> None:
    """Call it before Keras is imported, which importing TensorFlow may do."""
    os.environ[_VARIABLE] = os.environ.get(_VARIABLE) or "tensorflow"
    _check_backend()


def check() -> None:
    """Once Keras has been imported."""
    _check_backend()
    version = sys.modules["keras"].__version__
    if not _OLDEST <= tuple(map(int, version.split(".")[:2])) < _TOO_NEW:
        raise RuntimeError(
            f"This worker has Keras {version}, with which tfos_feed has not been tested and may train wrongly. On "
            "the executors, run `pip install 'keras>={}.{},<{}.{}'`.".format(*_OLDEST, *_TOO_NEW)
        )


def _check_backend() -> None:
    config = getattr(sys.modules.get("keras"), "config", None)
    backend = config.backend() if config else os.environ.get(_VARIABLE) or "tensorflow"
    if backend != "tensorflow":
        raise RuntimeError(
            f"Keras is set to its {backend!r} back end, and tfos_feed needs TensorFlow's. Unset {_VARIABLE}, or set "
            f"it to 'tensorflow' before Keras is imported: in env=, or as spark.executorEnv.{_VARIABLE}."
        )
