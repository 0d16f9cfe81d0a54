"""The parts of Keras that are known to treat each row by itself. They only choose the fast way to the same result."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tfos_feed._tensorflow.aliases import TensorNest
from tfos_feed._tensorflow.keras import internals

_FUNCTIONS = {
    "binary_accuracy", "binary_crossentropy", "binary_focal_crossentropy", "categorical_accuracy",
    "categorical_crossentropy", "categorical_focal_crossentropy", "categorical_generalized_cross_entropy",
    "categorical_hinge", "cosine_similarity", "hinge", "huber", "kl_divergence", "log_cosh", "mean_absolute_error",
    "mean_absolute_percentage_error", "mean_squared_error", "mean_squared_logarithmic_error", "poisson",
    "sparse_categorical_accuracy", "sparse_categorical_crossentropy", "sparse_categorical_focal_crossentropy",
    "sparse_top_k_categorical_accuracy", "squared_hinge", "top_k_categorical_accuracy", "accuracy",
}  # fmt: skip
_COUNTING_METRICS = {
    "AUC", "BinaryIoU", "FalseNegatives", "FalsePositives", "IoU", "MeanIoU", "OneHotIoU", "OneHotMeanIoU",
    "Precision", "PrecisionAtRecall", "Recall", "RecallAtPrecision", "RootMeanSquaredError",
    "SensitivityAtSpecificity", "SpecificityAtSensitivity", "TrueNegatives", "TruePositives",
}  # fmt: skip
# These run the user's code, or give a row a shape that depends on the other rows.
_OPEN_LAYERS = {"FlaxLayer", "JaxLayer", "Lambda", "TFSMLayer", "TextVectorization", "TorchModuleWrapper"}
_STEP_METHODS = ("compute_loss", "compute_metrics", "get_metrics_result")


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def has_stock_step(model: keras.Model, step: str) -> bool:
    """`step` is "train_step" or "test_step"."""
    return not any(overrides(model, method) for method in (step, *_STEP_METHODS))


def has_stock_layers(model: keras.Model) -> bool:
    def is_stock(layer: keras.Layer) -> bool:
        activations = [value for name, value in vars(layer).items() if name.endswith("activation") and value]
        return (
            all(map(_is_from_keras, (layer, *activations)))
            and type(layer).__name__ not in _OPEN_LAYERS
            and all(isinstance(each, keras.Layer) for each in getattr(layer, "operations", ()))
            and not _has_axis_0(layer)
        )

    return all(map(is_stock, internals.layers_of(model)))


def is_loss_by_row(loss: keras.Loss, y_pred: TensorNest) -> bool:
    return _is_from_keras(loss) and _is_known(getattr(loss, "fn", None)) and _works_inside_rows(loss, y_pred)


def is_metric_by_row(metric: keras.Metric, arguments: dict[str, Any]) -> bool:
    """Whether `update_state`, with these arguments, adds a sum over the rows to its state."""
    if type(metric) in (keras.metrics.Mean, keras.metrics.Sum):
        return isinstance(values := arguments["values"], tf.Tensor) and bool(values.shape.rank)
    y_pred, is_built = arguments.get("y_pred"), bool(metric.variables)
    if not (_is_from_keras(metric) and is_built and _works_inside_rows(metric, y_pred)):
        return False
    if type(metric).__name__ in _COUNTING_METRICS:
        return True
    # A mean weighs a row by the share of it that counts, so the length that it was padded to matters.
    weights = (getattr(y_pred, "_keras_mask", None), arguments.get("sample_weight"))
    weighs_positions = any(len(getattr(each, "shape", ())) > 1 for each in weights)
    may_differ_in_length = not arguments["y_pred"].shape[1:].is_fully_defined()
    return _is_known(internals.function_of(metric)) and not (weighs_positions and may_differ_in_length)


def _is_from_keras(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("keras.")


def _is_known(function: Any) -> bool:
    return _is_from_keras(function) and getattr(function, "__name__", "") in _FUNCTIONS


def _works_inside_rows(owner: Any, y_pred: TensorNest) -> bool:
    """Keras reduces along the last axis, which is the batch's if there is no other."""
    if not (isinstance(y_pred, tf.Tensor) and (y_pred.shape.rank or 0) > 1):
        return False
    axis = internals.options_of(owner).get("axis", -1)
    return isinstance(axis, int) and axis % y_pred.shape.rank != 0


def _has_axis_0(layer: keras.Layer) -> bool:
    """Such as `Softmax(axis=0)`, or `axis=None` for all axes. A `Normalization` only names what it has adapted to."""
    axes = keras.tree.flatten(getattr(layer, "axis", -1))
    return not isinstance(layer, keras.layers.Normalization) and any(axis in (0, None) for axis in axes)
