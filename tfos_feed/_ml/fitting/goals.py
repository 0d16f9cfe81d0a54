"""Whether a model gives what its estimator needs, and how the labels are to reach it. Found on a first batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow import keras

from tfos_feed._core import labels as label_rules
from tfos_feed._ml.forward import Forward, Tensors
from tfos_feed._ml.job import Training, WrongParam
from tfos_feed.errors import DataError


@dataclass(frozen=True)
class Findings:
    label_columns: Any
    encode: Callable[[Any], Any] | None = None  # For a batch of labels.
    logits: bool = False
    units: int = 1
    outputs: list[str] = field(default_factory=list)


def check(job: Training, model: keras.Model, forward: Forward, results: Tensors, labels: Any) -> Findings:
    """`results` and `labels` are those of one batch."""
    if job.goal.kind == "outputs":
        return _for_outputs(job, forward, results, labels)
    shapes = [tuple(each.shape[1:]) for each in results.values()]
    units = math.prod(shapes[0])
    if len(shapes) > 1 or len(shapes[0]) > 1 or (job.goal.kind == "number" and units != 1):
        wanted = "one number" if job.goal.kind == "number" else "one vector, or one number,"
        raise ValueError(
            f"The model has to give {wanted} for each row, and its outputs have the shapes {shapes}. For other "
            "models, use KerasEstimator."
        )
    check_columns(results)
    columns = _shaped_like(job.labels, labels, shapes[0])
    if job.goal.kind == "number":
        return Findings(columns)
    if job.goal.largest_label >= max(units, 2):
        raise DataError(
            f"The labels go up to {job.goal.largest_label}, and the model's {units} output units stand for the classes "
            f"0 to {max(units, 2) - 1}. Give it a unit for each class, or number the classes from 0 with StringIndexer."
        )
    loss, [output] = next(iter(tf.nest.flatten(model.loss)), None), results.values()
    try:
        one_hot = label_rules.is_one_hot(job.goal.encoding, units, _function_in_keras(loss))
    except ValueError as error:
        raise WrongParam(str(error)) from None
    # After a sigmoid or a softmax, Keras's losses take the logits before it, whatever `from_logits` says.
    logits = _from_logits(loss) and not hasattr(output, "_keras_logits")
    if not logits:
        label_rules.check_probabilities(np.asarray(output, np.float64))
    encode = (lambda y: tf.one_hot(tf.cast(y, tf.int32), units)) if one_hot else None
    return Findings(columns, encode, logits, units)


def check_columns(results: Tensors) -> None:
    for name, tensor in results.items():
        if not isinstance(tensor, tf.Tensor) or not tensor.shape.rank or tensor.dtype.is_complex:
            raise WrongParam(
                f"The output {name!r} is not a value for each row that Spark can hold. Name the others in outputCols."
            )


def _for_outputs(job: Training, forward: Forward, results: Tensors, labels: Any) -> Findings:
    own_name = {name: alias for alias, name in forward.output_aliases.items()}
    by_own_name = {own_name.get(name, name): tensor for name, tensor in results.items()}
    if not job.goal.outputs:
        check_columns(by_own_name)
    shapes = {name: tuple(getattr(each, "shape", ())[1:]) for name, each in (results | by_own_name).items()}
    if isinstance(job.labels, Mapping):
        columns = {
            name: _shaped_like(each, labels[name], shapes.get(name)) for name, each in job.labels.items()
        }
    else:
        columns = _shaped_like(job.labels, labels, next(iter(shapes.values())) if len(results) == 1 else None)
    leaves_a_gap = job.labels is None and job.weight is not None
    return Findings(columns, (lambda y: y) if leaves_a_gap else None, outputs=list(by_own_name))


def _shaped_like(column: Any, labels: Any, row_shape: tuple[int, ...] | None) -> Any:
    """A loss of the user's own would broadcast labels of one axis against outputs of two."""
    is_single = isinstance(column, str) and isinstance(labels, tf.Tensor) and labels.shape.rank == 1
    return [column] if is_single and row_shape == (1,) and labels.dtype != tf.string else column


def _function_in_keras(loss: Any) -> str | None:
    """The name of a loss's function, if the loss is Keras's own."""
    if isinstance(loss, str) and loss.lower() in (
        "crossentropy",
        "ce",
    ):  # Keras chooses by the labels' shape.
        return "sparse_categorical_crossentropy"
    function = keras.losses.get(loss) if isinstance(loss, str) else loss
    while isinstance(function, functools.partial):
        function = function.func
    is_from_keras = str(getattr(function, "__module__", "")).partition(".")[0] in ("keras", "tf_keras")
    return getattr(getattr(function, "fn", function), "__name__", None) if is_from_keras else None


def _from_logits(loss: Any) -> bool:
    config = loss.get_config() if hasattr(loss, "get_config") else getattr(loss, "keywords", {})
    return bool(getattr(loss, "from_logits", config.get("from_logits")))
