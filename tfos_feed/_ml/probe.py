"""Is a model still the same once Keras has saved and loaded it? Each layer's output on some rows is compared."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfos_feed._core import nest
from tfos_feed._tensorflow.aliases import TensorNest

if TYPE_CHECKING:
    import keras

_TOLERANCE = 2e-3  # Of an output's length as a vector. Another processor may round another way.
DIFFERS = "Once Keras has saved and loaded it, its layer {!r} no longer gives what it gave."


class Note(NamedTuple):
    layer: str
    # Its output's length as a vector, and some projections. None for a layer that draws random numbers.
    numbers: list[float] | None
    row_bytes: int


class LayerFailed(Exception):
    """Its argument is the layer's name."""


def notes(model: keras.Model, run: Callable[[], object]) -> list[Note]:
    """In the order in which the layers return, so the first that differs is the cause."""
    first, again = (_notes(model, run) for _ in range(2))
    return [one if one == two else one._replace(numbers=None) for one, two in zip(first, again, strict=False)]


def differing_layer(expected: list[Note], model: keras.Model, run: Callable[[], object]) -> str | None:
    try:
        _notes(model, run)  # A first call may add layers.
        found = _notes(model, run)
    except LayerFailed as failure:
        return str(failure)
    for (name, numbers, _), theirs in zip(expected, [*found, *[None] * len(expected)], strict=False):
        if numbers is not None and not (
            theirs and theirs.numbers is not None and _agree(numbers, theirs.numbers)
        ):
            return name
    return None


def differing_vocabulary(trained: keras.Model, loaded: keras.Model) -> str | None:
    """A few rows need not have the one word that is lost."""

    def vocabularies(model: keras.Model) -> list[tuple[str, list[str]]]:
        having = (layer for layer in model._flatten_layers() if hasattr(layer, "get_vocabulary"))
        return [(layer.name, list(map(str, layer.get_vocabulary()))) for layer in having]

    pairs = zip(vocabularies(trained), vocabularies(loaded), strict=False)
    return next((name for (name, words), (_, theirs) in pairs if words != theirs), None)


def scores_rows_alone(run: Callable[[TensorNest], TensorNest], x: TensorNest) -> bool:
    """Whether each of a batch's first rows gets by itself what it gets in the batch."""

    def row(batch: TensorNest, number: int) -> TensorNest:
        return tf.nest.map_structure(lambda each: tf.gather(each, [number]), batch)

    try:
        together = run(x)
        for number in range(min(tf.nest.flatten(x)[0].shape[0], 8)):
            pairs = map(tf.nest.flatten, (row(together, number), run(row(x, number))))
            if not all(_agree(_numbers(one), _numbers(two)) for one, two in zip(*pairs, strict=True)):
                return False
    except Exception:  # It takes or gives what cannot be cut into rows.
        return False
    return True


def _numbers(output: TensorNest) -> list[float]:
    return _note("", output).numbers or []


def shapes_of(x: TensorNest) -> list[Any] | None:
    """The path, shape and type of each of a batch's tensors, for `made_up`. None unless all are dense."""
    leaves = list(nest.leaves(x))
    if not all(isinstance(tensor, tf.Tensor) for _, tensor in leaves):
        return None
    return [[list(path), [min(len(each), 4), *each.shape[1:]], each.dtype.name] for path, each in leaves]


def made_up(shapes: list[Any]) -> TensorNest:
    """Rows for a check where the model is loaded. A saved model must not hold real ones."""
    root: dict[Any, Any] = {}
    for number, (path, shape, dtype) in enumerate(shapes):
        waves = np.sin(number + np.arange(np.prod(shape)).reshape(shape)) ** 2
        values = (
            np.where(waves > 0.5, "a", "b")
            if dtype == "string"
            else waves
            if "float" in dtype
            else waves > 0.5
        )
        *above, key = ["x", *list(path)]
        parent = root
        for name in above:
            parent = parent.setdefault(name, {})
        parent[key] = tf.constant(values) if dtype == "string" else tf.cast(values, dtype)
    return root["x"]


def _agree(expected: list[float], found: list[float]) -> bool:
    if len(expected) != len(found):
        return False
    return bool(
        np.allclose(found, expected, rtol=0, atol=_TOLERANCE * max(expected[:1], default=0), equal_nan=True)
    )


def _notes(model: keras.Model, run: Callable[[], object]) -> list[Note]:
    found: list[Note] = []
    failed: list[str] = []

    def noting(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            try:
                output = call(*args, **kwargs)
            except Exception:
                failed.append(name)
                raise
            if tf.executing_eagerly():
                found.extend(_note(name, each) for each in tf.nest.flatten(output) if tf.is_tensor(each))
            return output

        return noted

    with contextlib.ExitStack() as stack:
        for layer in model._flatten_layers():
            stack.enter_context(replaced(vars(layer), "call", noting(layer.name, layer.call)))
        try:
            noting(model.name, run)()  # A `predict_step` may do more than its layers.
        except Exception as error:
            raise LayerFailed(failed[0]) from error
    return found


@contextlib.contextmanager
def replaced(attributes: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    before, attributes[name] = attributes.get(name), value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update({} if before is None else {name: before})


def _note(name: str, output: TensorNest) -> Note:
    rows = max(int(output.shape[0] or 1), 1) if output.shape.rank else 1
    values = np.ravel(np.asarray(getattr(output, "flat_values", getattr(output, "values", output))))
    if values.dtype == object:
        values = np.array([zlib.crc32(each) for each in values])
    nbytes = values.nbytes
    values = np.nan_to_num(values.real.astype(np.float64), posinf=0, neginf=0)
    waves = np.sin(np.outer([1.0, 2.3, 5.1], np.arange(1, 4097)))
    folded = np.pad(values, (0, -len(values) % 4096)).reshape(-1, 4096)
    folded = np.cos(np.arange(len(folded))) @ folded
    return Note(name, [float(np.linalg.norm(values)), *(waves @ folded).tolist()], nbytes // rows)
