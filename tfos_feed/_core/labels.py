"""In which form a classifier's loss wants its labels, and what its outputs may be."""

from typing import Literal

import numpy as np

from tfos_feed.errors import DataError

Encoding = Literal["index", "one_hot", "auto"]
ENCODINGS = "index", "one_hot", "auto"
_ROUNDING = 1e-3

# Keras's losses that take a class's number. Its others compare the labels with the outputs, value by value.
_BY_INDEX = {
    "categorical_generalized_cross_entropy",
    "circle",
    "ctc",
    "sparse_categorical_crossentropy",
    "sparse_categorical_focal_crossentropy",
}


def is_one_hot(encoding: Encoding, units: int, keras_loss: str | None) -> bool:
    """`keras_loss` names the function of a loss of Keras's own. Raises ValueError where it cannot be known."""
    if encoding == "one_hot" and units == 1:
        raise ValueError(
            "labelEncoding='one_hot' needs an output unit for each class, and the model has just one."
        )
    if encoding != "auto" or units == 1:
        return encoding == "one_hot"
    if keras_loss is None:
        raise ValueError(
            f"The model has {units} output units and a loss of your own, so there is no telling whether it takes "
            "one-hot labels or class numbers. Give labelEncoding='one_hot' or labelEncoding='index'."
        )
    return keras_loss not in _BY_INDEX


def check_probabilities(values: np.ndarray) -> None:
    if len(wrong := values[(values < -_ROUNDING) | (values > 1 + _ROUNDING)]):
        raise DataError(
            f"The model gives {wrong[0]:g}, which is no probability. End it with a sigmoid or a softmax, or give its "
            "loss from_logits=True."
        )
