"""A model's results as Arrow arrays, and as a classifier's three columns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfos_feed._core import labels
from tfos_feed._core.signature import Output
from tfos_feed.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa


def to_arrow(parts: list[np.ndarray], output: Output) -> pa.Array:
    import pyarrow as pa

    alike = len({part.shape[1:] for part in parts}) == 1
    return pa.concat_arrays(
        [_array(values, output) for values in ([np.concatenate(parts)] if alike else parts)]
    )


def _array(values: np.ndarray, output: Output) -> pa.Array:
    import pyarrow as pa

    if output.form in ("vector", "scalar"):
        if values.dtype.kind in "iu" and ((values > 2**53) | (values < -(2**53))).any():
            raise DataError(
                f"The output {output.tensor!r} has a whole number that would lose digits as a double. "
                "Have the model give it as a string."
            )
        values = values.reshape(len(values), math.prod(values.shape[1:])).astype(np.float64)
    if output.form == "scalar":
        if values.shape[1] != 1:
            raise DataError(
                f"The output {output.tensor!r} has {values.shape[1]} values for a row, and is no scalar."
            )
        values = values[:, 0]
    flat = values.reshape(-1)
    if flat.dtype == object:
        array = pa.array(flat, pa.binary())
        try:
            array = array if output.form == "binary" else array.cast(pa.string())
        except pa.ArrowInvalid:
            raise DataError(
                f"The output {output.tensor!r} has bytes that are not UTF-8. Call "
                f"setBinaryOutputs([{output.tensor!r}])."
            ) from None
    elif flat.dtype.kind == "u":  # Spark has no unsigned types, and no halves.
        array = pa.array(flat.astype(f"int{16 * flat.itemsize}"))
    else:
        array = pa.array(flat.astype(np.float32) if "float16" in flat.dtype.name else flat)
    for axis in range(values.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(values.shape[:axis]) + 1, dtype=np.int32) * values.shape[axis]
        array = pa.ListArray.from_arrays(pa.array(offsets), array)
    return array


def predicted(results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    [values] = results.values()
    return {"prediction": values}


def classified(
    logits: bool, thresholds: Sequence[float] | None, results: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """One output unit is two classes. Thresholds work as in Spark: the largest probability over threshold wins."""
    from scipy.special import expit, softmax

    [values] = results.values()
    values = values.reshape(len(values), -1).astype(np.float64)
    binary = values.shape[1] == 1
    with np.errstate(divide="ignore", invalid="ignore"):
        if logits:
            raw = np.hstack([-values, values]) if binary else values
            probability = expit(raw) if binary else softmax(raw, axis=1)
        else:
            labels.check_probabilities(values)
            values = values.clip(0, 1)
            probability = np.hstack([1 - values, values]) if binary else values
            raw = np.log(probability)
        scaled = raw if thresholds is None else np.where(probability == 0, 0, probability / thresholds)
    prediction = np.where(np.isnan(raw).any(1), np.nan, scaled.argmax(1))
    return {"rawPrediction": raw, "probability": probability, "prediction": prediction}
