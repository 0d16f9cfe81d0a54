"""All replicas' rows of some tensors, on every replica, in one collective.

A tensor may be dense, ragged or sparse, and of any type. Where replicas have padded their rows to different lengths,
the shorter ones are filled up with zeros, as `pad=True` would have done in one process.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_feed._tensorflow import slicing
from tfos_feed._tensorflow.aliases import Gradient, Tensor, TensorNest
from tfos_feed._tensorflow.exchange import Exchange
from tfos_feed._tensorflow.keras import replica

_WORD = 8  # Bytes. Everything travels as int64, which a GPU can gather too.
_BYTES = np.array([bytes([number]) for number in range(256)], object)


@dataclass(frozen=True)
class _Dense:
    """One dense component of a tensor."""

    own: tf.Tensor
    whole: tf.Tensor
    start: tf.Tensor  # Where `own` lies in `whole`.

    def with_gradient(self, factor: tf.Tensor) -> tf.Tensor:
        if not self.own.dtype.is_floating:
            return self.whole

        @tf.custom_gradient
        def joined(own: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            def back(gradient: Gradient) -> tf.Tensor:
                corner = tf.one_hot(0, own.shape.rank, self.start, tf.constant(0, tf.int64))
                mine = tf.slice(tf.convert_to_tensor(gradient), corner, tf.shape(own, tf.int64))
                return tf.ensure_shape(mine * tf.cast(factor, own.dtype), own.shape)

            return tf.identity(self.whole), back

        return joined(self.own)


class Gatherer:
    """For one replica in one step. A tensor is sent once, however often it is asked for."""

    def __init__(self, exchange: Exchange, rows: tf.Tensor) -> None:
        self._exchange, self._rows = exchange, rows
        self._gathered: dict[
            int, tuple[Any, list[_Dense]]
        ] = {}  # By a tensor's id. It keeps the tensor alive.
        self._all_rows: tf.Tensor | None = None

    @property
    def all_rows(self) -> tf.Tensor:
        if self._all_rows is None:
            [self._all_rows], _ = self._exchange.sum([self._rows])
        return self._all_rows

    @property
    def to_own_share(self) -> tf.Tensor:
        """The factor for a gradient that is this replica's part of a sum, since gradients are averaged by rows."""
        return tf.math.divide_no_nan(self.all_rows, self._rows)

    def gather(self, nest: TensorNest) -> TensorNest:
        """Gradients flow back to this replica's own rows. Masks and logits that Keras has attached come along."""
        wanted = (each for leaf in tf.nest.flatten(nest) if has_rows(leaf) for each in _with_attached(leaf))
        new = {id(tensor): tensor for tensor in wanted if id(tensor) not in self._gathered}
        if new:
            self._send(list(new.values()))
        return tf.nest.map_structure(lambda leaf: self._whole(leaf) if has_rows(leaf) else leaf, nest)

    def _whole(self, tensor: Tensor) -> Tensor:
        if activation := _activation_of(tensor):
            whole = activation(self._whole(tensor.op.inputs[0]))
        else:
            parts = [each.with_gradient(self.to_own_share) for each in self._gathered[id(tensor)][1]]
            whole = _composed(tensor, parts)
        for name, attached in _attached(tensor):
            setattr(whole, name, self._whole(attached))
        return whole

    def _send(self, tensors: Sequence[Tensor]) -> None:
        components = [_components(tensor) for tensor in tensors]
        flat = [tf.reshape(self._rows, [1]), *(each for own in components for each in own)]
        rows, *gathered = _gather_dense(self._exchange, flat)
        self._all_rows, rest = tf.reduce_sum(rows.whole), iter(gathered)
        for tensor, own in zip(tensors, components, strict=True):
            self._gathered[id(tensor)] = tensor, [next(rest) for _ in own]


def has_rows(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor | tf.RaggedTensor | tf.SparseTensor) and leaf.shape.rank != 0


def can_gather(nest: TensorNest) -> bool:
    return all(leaf.shape.rank is not None for leaf in tf.nest.flatten(nest) if has_rows(leaf))


def _attached(tensor: Tensor) -> Iterator[tuple[str, Any]]:
    for name in "_keras_mask", "_keras_logits":
        if has_rows(attached := getattr(tensor, name, None)):
            yield name, attached


def _activation_of(tensor: tf.Tensor) -> Callable[[tf.Tensor], tf.Tensor] | None:
    """Keras's cross-entropies look for these ops, and take the logits before them."""
    kind = tensor.op.type if isinstance(tensor, tf.Tensor) else None
    return tf.sigmoid if kind == "Sigmoid" else tf.nn.softmax if kind == "Softmax" else None


def _with_attached(tensor: Tensor) -> Iterator[Tensor]:
    yield from _with_attached(tensor.op.inputs[0]) if _activation_of(tensor) else [tensor]
    for _, attached in _attached(tensor):
        yield from _with_attached(attached)


def _components(tensor: Tensor) -> list[tf.Tensor]:
    """Dense tensors that can each be joined with another replica's along their first axis."""
    if isinstance(tensor, tf.RaggedTensor):
        return [*tensor.nested_row_lengths(), tensor.flat_values]
    if isinstance(tensor, tf.SparseTensor):
        ordered = tf.sparse.reorder(tensor)
        lengths = tf.ragged.segment_ids_to_row_splits(ordered.indices[:, 0], ordered.dense_shape[0])
        inner = tf.ensure_shape(ordered.dense_shape[None, 1:], [1, tensor.shape.rank - 1])
        return [lengths[1:] - lengths[:-1], ordered.indices[:, 1:], inner, ordered.values]
    return [tensor]


def _composed(like: Tensor, parts: list[tf.Tensor]) -> Tensor:
    *outer, whole = parts
    if isinstance(like, tf.SparseTensor):
        lengths, columns, inner = outer
        rows = tf.size(lengths, tf.int64)
        indices = tf.concat([tf.repeat(tf.range(rows), lengths)[:, None], columns], 1)
        whole = tf.SparseTensor(indices, whole, tf.concat([[rows], tf.reduce_max(inner, 0)], 0))
        whole.set_shape([None, *like.shape[1:]])
        return whole
    for axis, lengths in reversed(list(enumerate(outer, 1))):
        if like.shape[axis] is None:
            whole = tf.RaggedTensor.from_row_lengths(whole, lengths, validate=False)
        else:
            length = tf.constant(like.shape[axis], lengths.dtype)
            whole = tf.RaggedTensor.from_uniform_row_length(whole, length, validate=False)
    return whole


def _gather_dense(exchange: Exchange, tensors: Sequence[tf.Tensor]) -> list[_Dense]:
    """A replica's message has each tensor's number of words, then their shapes, and then the words."""
    if not can_gather(tensors):
        raise ValueError(
            "A batch has a tensor whose number of axes is unknown, as after tf.numpy_function, so the workers "
            "cannot exchange it. Give it a shape with tf.ensure_shape."
        )
    words = [_as_words(tf.stop_gradient(tensor)) for tensor in tensors]
    header = [*tf.shape_n(words, tf.int64), *(tf.shape(tensor, tf.int64) for tensor in tensors)]
    ranks, count = [tensor.shape.rank for tensor in tensors], len(tensors)
    kind = tuple((tensor.dtype, *tensor.shape[1:]) for tensor in tensors)
    shapes, pieces = [], []  # By replica, then by tensor.
    for message in exchange.gather(tf.concat([*header, *words], 0), kind):
        sizes, *own_shapes, body = tf.split(message, [count, *ranks, -1])
        shapes.append(own_shapes)
        pieces.append(tf.split(body, sizes, num=count))
    found = []
    for at, tensor in enumerate(tensors):
        parts = [
            _from_words(piece[at], shape[at], tensor) for piece, shape in zip(pieces, shapes, strict=True)
        ]
        if not tensor.shape[1:].is_fully_defined():
            widest = tf.reduce_max([shape[at][1:] for shape in shapes], 0)
            parts = [slicing.widened(part, widest) for part in parts]
        start = sum((shape[at][0] for shape in shapes[: replica.number()]), tf.constant(0, tf.int64))
        found.append(_Dense(tensor, tf.ensure_shape(tf.concat(parts, 0), [None, *tensor.shape[1:]]), start))
    return found


def _as_words(tensor: tf.Tensor) -> tf.Tensor:
    flat = tf.reshape(tensor, [-1])
    if flat.dtype == tf.string:
        text = tf.io.decode_raw(tf.strings.reduce_join(flat), tf.uint8)
        return tf.concat([tf.cast(tf.strings.length(flat), tf.int64), _as_words(text)], 0)
    if flat.dtype == tf.bool:
        flat = tf.cast(flat, tf.uint8)
    if flat.dtype.size < _WORD:
        in_a_word = _WORD // flat.dtype.size
        flat = tf.reshape(tf.pad(flat, [[0, -tf.size(flat) % in_a_word]]), [-1, in_a_word])
    return tf.reshape(tf.bitcast(flat, tf.int64), [-1])


def _from_words(words: tf.Tensor, shape: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    count = tf.reduce_prod(shape)
    if like.dtype == tf.string:
        lengths, text = words[:count], tf.reshape(tf.bitcast(words[count:], tf.uint8), [-1])
        joined = tf.strings.reduce_join(tf.gather(_BYTES, tf.cast(text, tf.int32)))
        flat = tf.strings.substr(joined[None], tf.cumsum(lengths, exclusive=True), lengths)
    elif like.dtype == tf.bool:
        flat = tf.cast(tf.reshape(tf.bitcast(words, tf.uint8), [-1])[:count], tf.bool)
    else:
        flat = tf.reshape(tf.bitcast(words, like.dtype), [-1])[:count]
    return tf.ensure_shape(tf.reshape(flat, shape), [None] * like.shape.rank)
