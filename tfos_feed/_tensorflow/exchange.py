"""Sums a step's tensors over all replicas, or gathers them, in one of TensorFlow's collectives.

    | dense gradients, metrics, rows | replica 0's sparse rows | replica 1's sparse rows | ...

The first part is summed. Each replica fills only its own *place* in the second, so the rows of an embedding
arrive as they were sent, repeated ids and all. Places have one size, their *capacity*, which every replica
works out alike from the sizes that it has seen. A step whose rows do not fit sends them again.

A collective's key is the size of its buffer. TensorFlow then has to look it up at the chief only once, and
workers agree on it however often each of them has traced.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfos_feed._tensorflow.aliases import Gradient
from tfos_feed._tensorflow.keras import internals, replica

_FIRST_GROUP = 1 << 24  # Above the group keys that TensorFlow counts up to.
_SUM_TYPES = (tf.float32, tf.float64)
_WIRE_TYPES = (*_SUM_TYPES, tf.int64)
# Two replicas need one hop to gather, and two to reduce. Above this many values the copies cost more.
_GATHER_MOST = 1 << 20
_HALF_BITS = 20  # An id travels as two floats, each of which holds this many bits exactly.
_ALIGNED = 16  # TensorFlow cuts a buffer without copying it where every part is a multiple of 64 bytes.
_CAPACITIES = _ALIGNED * np.unique(np.ceil(2 ** (np.arange(8 * 27) / 8)).astype(np.int64))
_FADE = 64  # The largest size seen loses this part of itself in each step.

_Send = Callable[[tf.Tensor], list[tf.Tensor]]  # From this replica's place to those of all.


class Exchange:
    def __init__(
        self, strategy: tf.distribute.Strategy, options: tf.distribute.experimental.CommunicationOptions
    ) -> None:
        self._strategy, self._options = strategy, options
        self._replicas = strategy.num_replicas_in_sync
        self._peaks: dict[object, Any] = {}
        self.made = 0  # Calls of `sum` and `gather`, by all of this worker's replicas.

    def sum(
        self, values: Sequence[tf.Tensor], gradients: Sequence[Gradient] = (), rows: tf.Tensor | None = None
    ) -> tuple[list[tf.Tensor], list[Gradient]]:
        """In a replica. Shapes have to be known. With `rows`, gradients are not summed but averaged by those."""
        if self._replicas == 1:
            return list(values), list(gradients)
        self.made += 1
        tensors = [*gradients, *values, *([] if rows is None else [rows])]
        summed: dict[int, tf.Tensor] = {}
        parcels = [
            _Parcel({at: tensors[at] for at in pack}, len(gradients), rows)
            for pack in _packs(tensors, len(gradients), self._options.bytes_per_pack)
        ]
        arrived = list(map(self._send, parcels))
        for parcel, (total, _) in zip(parcels, arrived, strict=True):
            summed |= parcel.values(total)
        scale = None if rows is None else tf.math.reciprocal_no_nan(summed[len(tensors) - 1])
        for parcel, (total, places) in zip(parcels, arrived, strict=True):
            summed |= parcel.gradients(total, places, scale)
        ordered = [summed[at] for at in range(len(gradients) + len(values))]
        return ordered[len(gradients) :], ordered[: len(gradients)]

    def gather(self, message: tf.Tensor, kind: Hashable) -> list[tf.Tensor]:
        """Each replica's vector of int64, in a graph. Those of one `kind` are expected to be of like lengths."""
        self.made += 1
        place = tf.concat([[tf.size(message, tf.int64) + 1], message], 0)

        def send(fitted: tf.Tensor) -> list[tf.Tensor]:
            return tf.split(self._collective(tf.raw_ops.CollectiveGatherV2, 0, fitted), self._replicas)

        def needed(places: list[tf.Tensor]) -> tf.Tensor:
            return tf.reduce_max([each[0] for each in places])

        return [each[1 : each[0]] for each in self._in_places(kind, place, 1, send, send, needed)]

    def _send(self, parcel: _Parcel) -> tuple[tf.Tensor, tf.Tensor]:
        """The sum of its dense part, and each replica's place."""
        if parcel.place is None:
            return self._swap(parcel.dense)

        def send_place(fitted: tf.Tensor) -> list[tf.Tensor]:
            return self._swap(parcel.dense[:0], fitted)[1]

        if tf.executing_eagerly():
            total, headers = self._swap(parcel.dense, parcel.place[: parcel.header])
            return total, send_place(_fitted(parcel.place, parcel.needed(headers)))
        totals = []

        def send_all(fitted: tf.Tensor) -> list[tf.Tensor]:
            total, places = self._swap(parcel.dense, fitted)
            totals.append(total)
            return places

        kind = parcel.dense.dtype, parcel.dense.shape[0], *parcel.widths
        places = self._in_places(kind, parcel.place, parcel.header, send_all, send_place, parcel.needed)
        return totals[0], places

    def _in_places(
        self,
        kind: Hashable,
        place: tf.Tensor,
        header: int,
        send: _Send,
        send_again: _Send,
        needed: Callable[..., Any],
    ) -> list[tf.Tensor]:
        """`needed` reads, from the first `header` values of each place, how large the largest is."""
        handle = self._peak((replica.local_number(), kind))
        peak = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)
        capacity = _capacity(tf.maximum(peak, header))
        places = send(_fitted(place, capacity))
        largest = needed(places)
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.maximum(largest, peak - peak // _FADE))
        return tf.cond(
            largest <= capacity, lambda: places, lambda: send_again(_fitted(place, _capacity(largest)))
        )

    def _peak(self, key: object) -> tf.Tensor:
        """A bare variable: the strategy would mirror a `tf.Variable`, with a collective of its own."""
        if key not in self._peaks:
            with tf.init_scope(), tf.device("CPU:0"):
                name = f"tfos_feed_peak_{id(self)}_{len(self._peaks)}"
                self._peaks[key] = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=name)
                tf.raw_ops.AssignVariableOp(resource=self._peaks[key], value=tf.constant(0, tf.int64))
        return self._peaks[key]

    def _swap(self, dense: tf.Tensor, place: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        size, replicas = dense.shape[0], self._replicas
        if not tf.executing_eagerly() and replicas == 2 and size <= _GATHER_MOST:
            buffer = dense if place is None else tf.concat([dense, place], 0)
            both = self._collective(tf.raw_ops.CollectiveGatherV2, 0, buffer)
            parts = tf.split(both, tf.stack([size, tf.size(buffer) - size] * 2), num=4)
            return tf.ensure_shape(parts[0] + parts[2], [size]), None if place is None else parts[1::2]
        buffer = dense
        if place is not None:
            around = tf.size(place) * tf.constant([[replica.number(), replicas - 1 - replica.number()]])
            buffer = tf.concat([dense, tf.pad(place, around)], 0)
        if tf.executing_eagerly():  # A worker's replicas take turns then, so one cannot wait for another.
            with replica.together() as context:
                total = context.all_reduce("SUM", buffer, self._options)
        else:
            total = self._collective(tf.raw_ops.CollectiveReduceV2, 1, buffer, merge_op="Add", final_op="Id")
        places = None if place is None else tf.split(total[size:], replicas)
        return tf.ensure_shape(total[:size], [size]), places

    def _collective(self, op: Any, kind: int, buffer: tf.Tensor, **attributes: str) -> tf.Tensor:
        return op(
            input=buffer,
            group_size=self._replicas,
            group_key=_FIRST_GROUP + 2 * _WIRE_TYPES.index(buffer.dtype) + kind,
            instance_key=tf.size(buffer),
            ordering_token=[internals.ordering_token(self._strategy, replica.local_number())],
            communication_hint=self._options.implementation.value.lower(),
            timeout_seconds=self._options.timeout_seconds or 0,
            **attributes,
        )


def _wire_type(tensor: tf.Tensor) -> tf.DType:
    return tf.float32 if tensor.dtype.is_floating and tensor.dtype.size <= 4 else tf.float64


def _packs(tensors: list[tf.Tensor], gradients: int, most_bytes: int | None) -> Iterator[list[int]]:
    """The tensors of each collective. The last layers' gradients are ready first, and so go first."""
    for wire in _SUM_TYPES:
        pack: list[int] = []
        nbytes = 0
        own = [at for at, tensor in enumerate(tensors) if _wire_type(tensor) == wire]
        dense = [at for at in own if at < gradients and not isinstance(tensors[at], tf.IndexedSlices)]
        for at in reversed(dense):
            if most_bytes and nbytes >= most_bytes:
                yield pack
                pack, nbytes = [], 0
            pack.append(at)
            nbytes += tensors[at].shape.num_elements() * wire.size
        if own:
            yield pack + sorted(set(own) - set(dense))


class _Parcel:
    """The tensors of one collective, by their numbers, as flat buffers.

    A place holds how many rows each table has, then all the rows, and then their ids.
    """

    def __init__(self, tensors: dict[int, tf.Tensor], gradients: int, rows: tf.Tensor) -> None:
        self._wire = _wire_type(next(iter(tensors.values())))
        self._tables = {
            at: _unless_weightless(each, rows)
            for at, each in tensors.items()
            if isinstance(each, tf.IndexedSlices)
        }
        self._gradients = {
            at: each for at, each in tensors.items() if at < gradients and at not in self._tables
        }
        self._values = {at: each for at, each in tensors.items() if at >= gradients}
        self._split_at = sum(_aligned(each.shape.num_elements()) for each in self._gradients.values())
        weighed = [self._weighed(each, rows) for each in self._gradients.values()]
        self.dense = self._flat(self._padded([*weighed, *self._values.values()]))
        self.widths = [table.values.shape[1:].num_elements() for table in self._tables.values()]
        self.header = _aligned(2 * len(self._tables))
        self.place = None
        if self._tables:
            ids = [tf.cast(table.indices, tf.int64) for table in self._tables.values()]
            counts = tf.concat(tf.shape_n(ids, tf.int64), 0)
            touched = self._weighed(self._flat([table.values for table in self._tables.values()]), rows)
            header = self._padded([tf.ensure_shape(_halves(counts), [2, len(ids)])])
            self.place = self._flat([*header, touched, _halves(tf.concat(ids, 0))])

    def needed(self, places: tf.Tensor) -> tf.Tensor:
        """The size of the largest place, had none been cut off."""
        sizes = self._counts(places) * (np.array(self.widths, np.int64) + 2)
        return self.header + tf.reduce_max(tf.reduce_sum(sizes, 1))

    def values(self, total: tf.Tensor) -> dict[int, tf.Tensor]:
        return _unflattened(total[self._split_at :], self._values)

    def gradients(self, total: tf.Tensor, places: tf.Tensor, scale: tf.Tensor) -> dict[int, Gradient]:
        def scaled(flat: tf.Tensor) -> tf.Tensor:
            return flat if scale is None else flat * tf.cast(scale, self._wire)

        found = _unflattened(scaled(total[: self._split_at]), self._gradients)
        if not self._tables:
            return found
        all_rows, all_ids = [], []
        for place, counts in zip(places, tf.unstack(self._counts(places), len(places)), strict=True):
            sizes = counts * np.array(self.widths, np.int64)
            parts = [self.header, tf.reduce_sum(sizes), 2 * tf.reduce_sum(counts), -1]
            _, rows, ids, _ = tf.split(place, tf.stack(parts), num=4)
            all_rows.append(tf.split(scaled(rows), sizes, num=len(self._tables)))
            all_ids.append(tf.split(_whole(tf.reshape(ids, [2, -1])), counts, num=len(self._tables)))
        for number, (at, like) in enumerate(self._tables.items()):
            rows, ids = (tf.concat([each[number] for each in parts], 0) for parts in (all_rows, all_ids))
            rows = tf.cast(tf.reshape(rows, [-1, *like.values.shape[1:]]), like.dtype)
            found[at] = tf.IndexedSlices(rows, ids, like.dense_shape)
        return found

    def _counts(self, places: tf.Tensor) -> tf.Tensor:
        headers = tf.stack([place[: 2 * len(self._tables)] for place in places])
        return _whole(tf.reshape(headers, [len(places), 2, -1]))

    def _padded(self, tensors: Iterable[tf.Tensor]) -> Iterator[tf.Tensor]:
        for tensor in tensors:
            yield tensor
            size = tensor.shape.num_elements()
            if lacking := _aligned(size) - size:
                yield tf.zeros([lacking], self._wire)

    def _flat(self, tensors: tf.Tensor) -> tf.Tensor:
        parts = [tf.reshape(tf.cast(each, self._wire), [-1]) for each in tensors]
        return tf.concat(parts, 0) if parts else tf.zeros([0], self._wire)

    def _weighed(self, tensor: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """A replica without rows adds nothing, not even a NaN."""
        if rows is None:
            return tensor
        return tf.math.multiply_no_nan(tf.cast(tensor, self._wire), tf.cast(rows, self._wire))


def _unless_weightless(table: tf.IndexedSlices, rows: tf.Tensor) -> tf.IndexedSlices:
    """Keras's optimizers do not take a row of zeros as they take none."""
    if rows is None or tf.get_static_value(rows) != 0:
        return table
    return tf.IndexedSlices(table.values[:0], table.indices[:0], table.dense_shape)


def _unflattened(flat: tf.Tensor, likes: dict[int, tf.Tensor]) -> dict[int, tf.Tensor]:
    sizes = [like.shape.num_elements() for like in likes.values()]
    parts = tf.split(flat, list(map(_aligned, sizes))) if likes else []
    return {
        at: tf.cast(tf.reshape(part[:size] if size % _ALIGNED else part, like.shape), like.dtype)
        for (at, like), part, size in zip(likes.items(), parts, sizes, strict=True)
    }


def _aligned(size: int) -> int:
    return size + -size % _ALIGNED


def _halves(numbers: tf.Tensor) -> tf.Tensor:
    return tf.stack([tf.bitwise.right_shift(numbers, _HALF_BITS), numbers & ((1 << _HALF_BITS) - 1)])


def _whole(halves: tf.Tensor) -> tf.Tensor:
    high, low = tf.unstack(tf.cast(halves, tf.int64), 2, axis=-2)
    return tf.bitwise.left_shift(high, _HALF_BITS) + low


def _capacity(size: tf.Tensor) -> tf.Tensor:
    """One of few sizes, as TensorFlow remembers each key for ever."""
    return tf.gather(_CAPACITIES, tf.searchsorted(_CAPACITIES, [size])[0])


def _fitted(place: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    return tf.pad(place[:size], [[0, tf.maximum(size - tf.size(place, tf.int64), 0)]])
