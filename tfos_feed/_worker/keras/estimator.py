"""The `map_fun` behind `tfos_feed.ml`. The driver imports it too, so Keras is imported late."""

import contextlib
import gc
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tfos_feed.errors import DataError

# Keras imports these if it can, for folders of audio and for its scikit-learn wrappers. A fit uses neither.
_NOT_FOR_A_FIT = ("scipy.signal", "sklearn")


@dataclass(frozen=True)
class Training:
    build: Callable[..., Any]
    hyperparameters: dict[str, Any]
    callbacks: Callable[[], list[Any]] | None
    batch_size: int
    columns: tuple[Any, ...]
    feed_options: dict[str, Any]
    seed: int | None
    validates: bool
    checkpoints: bool
    largest_label: int | None  # None for a regressor.
    strategy_options: Mapping[str, Any] | Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class Fitted:
    file: bytes
    loading: bytes
    history: dict[str, list[Any]]
    logits: bool
    units: int


@contextlib.contextmanager
def _importing_quickly() -> Iterator[None]:
    """Keras's import is most of a small fit. The objects that it makes last, so none is searched for garbage."""
    hidden = [name for name in _NOT_FOR_A_FIT if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden, None))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]


def train(job: Training, ctx: Any) -> Fitted | None:
    if ctx.rank is None:
        return None
    with _importing_quickly():
        from pyspark import cloudpickle
        from tensorflow import keras

        from tfos_feed._worker.keras.local_model import check_it_can_be_saved, own_objects

    feed = ctx.get_data_feed()
    options = job.strategy_options
    with ctx.strategy(**(options() if callable(options) else options)).scope():
        if job.seed is not None:
            keras.utils.set_random_seed(job.seed)
        takes_feed = "feed" in inspect.signature(job.build).parameters
        model = job.build(**job.hyperparameters, **({"feed": feed} if takes_feed else {}))
    if getattr(model, "optimizer", None) is None:
        raise TypeError(f"build has to return a compiled Keras model, and it gave {model!r}.")
    check_it_can_be_saved(model)
    # A loss of the user's own would broadcast labels of one axis against outputs of two.
    features, label, *weight = job.columns
    as_matrix = (job.largest_label or 0) < 2
    columns = features, [label] if as_matrix else label, *weight
    unshuffled = job.feed_options | {"shuffle": 0, "drop_remainder": False}
    datasets = [feed.dataset(job.batch_size, columns=columns, **job.feed_options)]
    if job.validates:
        datasets.append(feed.validation.dataset(job.batch_size, columns=columns, **unshuffled))
    specs = datasets[0].element_spec[0]
    with ctx.strategy().scope():
        shape = _output_shape(model, specs, job.largest_label)
    units, loss = math.prod(shape), next(iter(keras.tree.flatten(model.loss)), None)

    def flat(x: Any, y: Any, *weight: Any) -> Any:
        y = keras.ops.reshape(y, [-1])
        return x, keras.ops.one_hot(y, units) if _takes_one_hot(loss) else y, *weight

    if _takes_one_hot(loss) or (as_matrix and shape != (1,)):
        datasets = [each.map(flat) for each in datasets]
    callbacks = [*(job.callbacks() if job.callbacks else ()), ctx.report_callback()]
    if job.checkpoints:
        callbacks.append(ctx.checkpoint_callback())
    validation = datasets[1] if job.validates else None
    history = model.fit(
        datasets[0],
        validation_data=validation,
        epochs=feed.num_epochs,
        callbacks=callbacks,
        verbose=0,
    )
    model.save(path := os.path.join(ctx._link.setup.folder, "model.keras"))
    if not ctx.is_chief:
        return None
    loading = cloudpickle.dumps({"custom_objects": own_objects(model), "safe_mode": False})
    logs = {name: [_plain(value) for value in values] for name, values in history.history.items()}
    logits = _from_logits(loss) and not _ends_in_probabilities(model, specs)
    return Fitted(Path(path).read_bytes(), loading, logs, logits, units)


def _output_shape(model: Any, features: Any, largest_label: int | None) -> tuple[int, ...]:
    from tensorflow import keras

    if getattr(model, "outputs", None):
        outputs = model.outputs
    else:
        symbols = keras.tree.map_structure(
            lambda spec: keras.Input(batch_shape=spec.shape, dtype=spec.dtype.name), features
        )
        outputs = keras.tree.flatten(model(symbols))
    shapes = [tuple(each.shape[1:]) for each in outputs]
    units = shapes[0][0] if shapes[0] else 1
    if len(shapes) > 1 or len(shapes[0]) > 1 or (largest_label is None and units != 1):
        wanted = "one number" if largest_label is None else "one vector, or one number,"
        raise ValueError(
            f"The model has to give {wanted} for each row, and its outputs have the shapes {shapes}. For other "
            "models, use TFEstimator."
        )
    if largest_label is not None and largest_label >= max(units, 2):
        raise DataError(
            f"The labels go up to {largest_label}, and the model's {units} output units stand for the classes 0 to "
            f"{max(units, 2) - 1}. Give it a unit for each class, or number the classes from 0 with StringIndexer."
        )
    return shapes[0]


def _takes_one_hot(loss: Any) -> bool:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return name.lower().startswith("categorical")


def _from_logits(loss: Any) -> bool:
    config = loss.get_config() if hasattr(loss, "get_config") else getattr(loss, "keywords", {})
    return bool(getattr(loss, "from_logits", config.get("from_logits")))


def _ends_in_probabilities(model: Any, features: Any) -> bool:
    """After a sigmoid or a softmax, Keras's losses take the logits before it, whatever `from_logits` says."""
    import tensorflow as tf

    found: list[bool] = []

    def look(x: Any) -> None:
        found.extend(hasattr(each, "_keras_logits") for each in tf.nest.flatten(model(x, training=False)))

    tf.function(look).get_concrete_function(features)
    return any(found)


def _plain(value: Any) -> Any:
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.tolist() if hasattr(value, "tolist") else value
