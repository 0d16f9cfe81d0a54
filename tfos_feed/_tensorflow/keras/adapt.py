"""`feed.adapt`: each worker sums up its rows, all exchange their summaries, and each merges them alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfos_feed._columns import arrays
from tfos_feed._columns.layouts import Column
from tfos_feed._columns.request import PerColumn, Request
from tfos_feed._columns.shaping import Shaper
from tfos_feed._core import nest
from tfos_feed._core.nest import Path
from tfos_feed._tensorflow import tensors
from tfos_feed._tensorflow.keras import internals
from tfos_feed._worker.checkpoints.folder import Folder
from tfos_feed._worker.passes import as_batches
from tfos_feed._worker.passes.position import Position
from tfos_feed.errors import DataError

if TYPE_CHECKING:
    import keras

_BATCH = 2048
_SKETCH = 100_000  # Up to twice this many values a worker, bin boundaries are those of one process exactly.


def adapt(
    position: Position,
    folder: Folder,
    layers: Mapping[Any, keras.Layer],
    fill_null: PerColumn,
    truncate: PerColumn,
) -> None:
    if not isinstance(layers, Mapping) or not layers:
        raise TypeError("feed.adapt takes a dict from a column, or a tuple of columns, to a layer.")
    pairs = [pair for key, layer in layers.items() for pair in _columns_and_layers(key, layer)]
    if pairs:
        _adapt_together(position, folder, pairs, fill_null, truncate)
    for layer in layers.values():
        if _is_a_feature_space(layer):
            internals.finish_feature_space(layer)


def _is_a_feature_space(layer: keras.Layer) -> bool:
    return any(kind.__name__ == "FeatureSpace" for kind in type(layer).__mro__)


def _columns_and_layers(key: Any, layer: keras.Layer) -> list[tuple[Any, Any]]:
    """A `FeatureSpace` has a layer for each feature, which reads the column of that name, or at that position."""
    if not _is_a_feature_space(layer):
        return [(list(key) if isinstance(key, tuple) else key, layer)]
    columns, features = key if isinstance(key, tuple) else (key,), list(layer.features)
    by_position = len(columns) == len(features) and all(isinstance(column, int) for column in columns)
    column_of = dict(zip(features if by_position else columns, columns, strict=True))
    if lacking := [name for name in internals.features_to_adapt(layer) if name not in column_of]:
        raise ValueError(
            f"The FeatureSpace has the features {lacking}, which are not among its columns {list(columns)}. Each "
            "feature reads the column of its name."
        )
    return [(column_of[name], layer.preprocessors[name]) for name in internals.features_to_adapt(layer)]


def _adapt_together(
    position: Position,
    folder: Folder,
    pairs: list[tuple[Any, Any]],
    fill_null: PerColumn,
    truncate: PerColumn,
) -> None:
    """A resumed run takes the summaries from its checkpoint, as the weights fit only what came of those."""
    # A layer that stands under several columns learns from them all.
    learners = {id(layer): _learner(layer) for _, layer in pairs}
    name = repr([(column, type(layer).__name__) for column, layer in pairs])
    times_before = sum(each["layers"] == name for each in folder.adapted)
    stored = [each for each in folder.carried_over["adapted"] if each["layers"] == name][times_before:]
    if stored:
        summaries = stored[0]["summaries"]
    else:
        _read(position, pairs, learners, fill_null, truncate)
        summaries = [position.link.gather("adapt", learner.summary()) for learner in learners.values()]
    for learner, everyones in zip(learners.values(), summaries, strict=True):
        learner.finish(everyones)
        position.link.tick()
    if folder.found:
        folder.adapted.append({"layers": name, "summaries": summaries})


def _read(
    position: Position,
    pairs: list[tuple[Any, Any]],
    learners: dict[int, Any],
    fill_null: PerColumn,
    truncate: PerColumn,
) -> None:
    wanted, layers = zip(*pairs, strict=True)
    request = Request(_BATCH, wanted, fill_null=fill_null, truncate=truncate)
    shaper = Shaper(request)
    for batch in as_batches.training(position, request, shaper, purpose="adapt"):
        block = list(map(arrays.own, batch.block()))
        if len(block) != len(layers):
            raise DataError(
                "feed.adapt cannot adapt a layer to a whole struct or map: name a field or a key, as in 'a.b'."
            )
        for layer, column, path in zip(layers, block, shaper.paths, strict=True):
            learners[id(layer)].add(column, path)


def _learner(layer: keras.Layer) -> Any:
    kinds = {kind.__name__ for kind in type(layer).__mro__}
    for name, learner in _LEARNERS.items():
        if name in kinds:
            return learner(layer)
    raise TypeError(
        f"feed.adapt knows {', '.join(_LEARNERS)} and FeatureSpace; {type(layer).__name__} is none of them."
    )


def _numbers(column: Column, path: Path) -> np.ndarray:
    column = arrays.regular(arrays.dense(column))
    if not isinstance(column, np.ndarray) or arrays.is_text(column):
        raise DataError(f"{nest.label(path)} has to hold numbers, or arrays of one length, for this layer.")
    return column.astype(np.float64)


class _Vocabulary:
    def __init__(self, layer: keras.Layer) -> None:
        self._layer = layer
        self._lookup = getattr(layer, "_lookup_layer", layer)
        layer.reset_state()

    def add(self, column: Column, path: Path) -> None:
        values, wanted = tensors.as_tensor(column, path), tf.as_dtype(self._lookup.vocabulary_dtype)
        if values.dtype != wanted and not (values.dtype.is_integer and wanted.is_integer):
            raise DataError(
                f"{nest.label(path)} is {values.dtype.name}, and {self._layer.name!r} looks up {wanted.name}."
            )
        values = tf.cast(values, wanted)
        if (
            self._lookup is not self._layer
            and values.shape.rank == 2
            and values.shape[1] != 1
            and self._layer._split
        ):
            values = tf.reshape(values, [-1])  # Texts from several columns.
        self._layer.update_state(values[:, None] if values.shape.rank == 1 else values)

    def summary(self) -> Any:
        documents = int(self._lookup.num_documents.numpy()) if len(self._tables()) > 1 else 0
        return documents, [[part.numpy() for part in table.export()] for table in self._tables()]

    def finish(self, summaries: list[Any]) -> None:
        self._layer.reset_state()
        for documents, exported in summaries:
            for table, (tokens, counts) in zip(self._tables(), exported, strict=True):
                keys = tf.constant(tokens, table.key_dtype)
                table.insert(keys, table.lookup(keys) + counts)
            if documents:
                self._lookup.num_documents.assign(self._lookup.num_documents + documents)
        self._layer.finalize_state()

    def _tables(self) -> list[Any]:
        with_idf = self._lookup.output_mode == "tf_idf"
        return [self._lookup.token_counts, *([self._lookup.token_document_counts] if with_idf else [])]


class _Moments:
    def __init__(self, layer: keras.Layer) -> None:
        self._layer = layer
        # The count, the mean, and the sum of squared deviations.
        self._moments: tuple[int, Any, Any] = 0, 0.0, 0.0
        self._shape: tuple[int, ...] = ()  # Of a row.

    def add(self, column: Column, path: Path) -> None:
        values = _numbers(column, path)
        if values.ndim == 1 and self._layer.axis:
            values = values[:, None]
        self._shape = values.shape[1:]
        kept = {axis % values.ndim for axis in self._layer.axis}
        axes = tuple(axis for axis in range(values.ndim) if axis not in kept)
        count = int(np.prod([values.shape[axis] for axis in axes]))
        self._merge(count, values.mean(axes), values.var(axes) * count)

    def _merge(self, more: int, their_mean: Any, their_squares: Any) -> None:
        count, mean, squares = self._moments
        total, gap = count + more, their_mean - mean
        self._moments = (
            total,
            mean + gap * more / total,
            squares + their_squares + gap**2 * count * more / total,
        )

    def summary(self) -> Any:
        return self._shape, self._moments

    def finish(self, summaries: list[Any]) -> None:
        self._moments = 0, 0.0, 0.0
        for shape, moments in summaries:
            if not self._layer.built:
                self._layer.build((None, *shape))
            self._merge(*moments)
        count, mean, squares = self._moments
        for variable, value in (self._layer.adapt_mean, mean), (self._layer.adapt_variance, squares / count):
            variable.assign(np.reshape(value, variable.shape).astype(np.float32))
        self._layer.finalize_state()


class _Quantiles:
    def __init__(self, layer: keras.Layer) -> None:
        self._layer = layer
        self._values, self._weights = np.empty(0), np.empty(0)

    def add(self, column: Column, path: Path) -> None:
        values = _numbers(column, path).ravel()
        self._merge([self.summary(), (values, np.ones(len(values)))])
        if len(self._values) > 2 * _SKETCH:
            self._thin()

    def _merge(self, summaries: list[Any]) -> None:
        self._values, self._weights = map(np.concatenate, zip(*summaries, strict=True))

    def _thin(self) -> None:
        """Keeps evenly spaced quantiles, of equal weight."""
        order = np.argsort(self._values)
        ranks = np.cumsum(self._weights[order])
        places = np.searchsorted(ranks, (np.arange(_SKETCH) + 0.5) * ranks[-1] / _SKETCH)
        self._values, self._weights = self._values[order[places]], np.full(_SKETCH, ranks[-1] / _SKETCH)

    def summary(self) -> Any:
        return self._values, self._weights

    def finish(self, summaries: list[Any]) -> None:
        self._merge(summaries)
        if (self._weights != 1).any():
            self._thin()
        self._layer.adapt(self._values)


_LEARNERS = {
    "StringLookup": _Vocabulary,
    "IntegerLookup": _Vocabulary,
    "TextVectorization": _Vocabulary,
    "Normalization": _Moments,
    "Discretization": _Quantiles,
}
