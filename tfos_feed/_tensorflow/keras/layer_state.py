"""What Keras's layers have learnt, and keep in no variable: vocabularies, bins, and given means and variances.

A program may work these out again when it resumes, from a table that has grown or comes in another order. The weights
fit only the ones that they were trained with.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from tfos_feed._worker.checkpoints.holdings import Mismatch
from tfos_feed._worker.checkpoints.items import Items

if TYPE_CHECKING:
    import keras


def of(layers: Iterable[keras.Layer]) -> list[Items]:
    return [_state(kind, layer) for kind, layer in _learners(layers)]


def put_back(layers: Sequence[keras.Layer], states: list[Items]) -> None:
    """After the variables."""
    learners = list(_learners(layers))
    if len(learners) != len(states):
        raise Mismatch(f"it has {len(states)} preprocessing layers, and this one has {len(learners)}")
    has_changed = False
    for (kind, layer), state in zip(learners, states, strict=True):
        now = _state(kind, layer)
        if now.keys() != state.keys() or not all(np.array_equal(now[name], state[name]) for name in state):
            _set(kind, layer, state)
            has_changed = True
    # What has been traced so far has the other values.
    for model in (each for each in layers if has_changed and hasattr(each, "make_train_function")):
        model.test_function = model.predict_function = None
        if model.train_function is not None:
            model.make_train_function(force=True)


def _learners(layers: Iterable[keras.Layer]) -> Iterator[tuple[str, keras.Layer]]:
    for layer in layers:
        kinds = {
            kind.__name__
            for kind in type(layer).__mro__
            if kind.__module__.startswith(("keras.", "tf_keras."))
        }
        yield from ((kind, layer) for kind in kinds & {"IndexLookup", "Discretization", "Normalization"})


def _state(kind: str, layer: keras.Layer) -> Items:
    if kind == "Discretization":
        return {"boundaries": np.asarray(layer.bin_boundaries or [], np.float64)}
    if kind == "Normalization":
        return {name: np.asarray(getattr(layer, name)) for name in ("mean", "variance") if layer.built}
    if not int(layer.lookup_table.size()):
        return {}
    keys, values = (each.numpy() for each in layer.lookup_table.export())
    tokens, indices = (values, keys) if layer.invert else (keys, values)
    state = {"tokens": tokens[np.argsort(indices)]}
    if layer.output_mode == "tf_idf":
        state["idf"] = layer.idf_weights.numpy()[layer.num_oov_indices :][: len(tokens)]
    return state


def _set(kind: str, layer: keras.Layer, state: Items) -> None:
    """The `input_` attributes are what Keras saves with a model."""
    if kind == "Discretization":
        layer.bin_boundaries = state["boundaries"].tolist()
    elif kind == "Normalization" and state:
        layer.mean, layer.variance = (tf.constant(state[name], layer.compute_dtype) for name in state)
        if layer.input_mean is not None:
            shape = np.shape(layer.input_mean)
            flat = (state[name].ravel() for name in state)
            layer.input_mean, layer.input_variance = (
                each.reshape(shape) if each.size == np.prod(shape) else each for each in flat
            )
    elif state:
        tokens = [each.decode() if isinstance(each, bytes) else each for each in state["tokens"].tolist()]
        layer.set_vocabulary(tokens, state.get("idf"))
        if layer.input_vocabulary is not None:
            layer.input_vocabulary, layer.input_idf_weights = tokens, state.get("idf")
