"""A feed's `tf.data.Dataset`, as its user holds it."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.eager import context

from tfos_feed._core import nest
from tfos_feed._worker.link import Link

_KEEP_STEPS = ("map", "prefetch", "with_options", "shuffle", "enumerate")
_KEEP_BATCHES = ("map", "prefetch", "with_options", "enumerate", "repeat", "take")
_CHANGE_STEPS = (
    "apply", "batch", "concatenate", "filter", "flat_map", "ignore_errors", "interleave", "padded_batch",
    "ragged_batch", "rebatch", "repeat", "shard", "skip", "take", "take_while", "unbatch",
)  # fmt: skip
_UNEQUAL = (
    "on a feed's dataset can leave workers with unequal steps, and the report counts the rows before it. {}"
)
_WARNINGS = {
    "shuffle": ".shuffle() on a feed's dataset shuffles whole batches, and reads ahead of the report. Use "
    "feed.dataset(..., shuffle=True).",
    "filter": ".filter() " + _UNEQUAL.format("Filter in Spark."),
    "ignore_errors": ".ignore_errors() " + _UNEQUAL.format("Drop the bad rows in Spark."),
    "unbatch": ".unbatch() " + _UNEQUAL.format("To change rows, use feed.dataset(..., map=...)."),
    "shard": ".shard() on a feed's dataset drops rows: each worker has its own share already.",
}


class _DenseIterator(OwnedIterator):
    """TensorFlow works out the nest's structure anew for each batch, which costs more than fetching it."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        types = [kind.as_datatype_enum for kind in self._flat_output_types]
        self._attributes = {"output_types": types, "output_shapes": [None] * len(types)}
        self._build = nest.builder(tf.nest.pack_sequence_as(self.element_spec, range(len(types))))

    def __next__(self) -> Any:
        if not tf.executing_eagerly() or context.is_async():
            return super().__next__()
        try:
            tensors = tf.raw_ops.IteratorGetNext(iterator=self._iterator_resource, **self._attributes)
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        return self._build(tensors)


class Direct(Protocol):
    """A feed's batches, with no tf.data in between."""

    def open(self) -> int: ...

    def batch(self, reader: int) -> Any: ...

    def rest(self, reader: int) -> Any:
        """A dataset of the batches that the reader has left."""

    def finish(self, reader: int) -> object: ...


class _DirectIterator(OwnedIterator):
    """A trip through tf.data costs more than the feed spends on a batch, and a loop in Python needs none.

    It becomes TensorFlow's own iterator when a graph asks for that, and goes on from where it is.
    """

    def __init__(self, dataset: Any, direct: Direct) -> None:
        self._feed_dataset, self._direct, self._element_spec = dataset, direct, dataset.element_spec
        self._reader: int | None = None
        self._is_direct, self._turn = True, threading.Lock()

    def __getattr__(self, name: str) -> Any:
        if (
            name not in ("_iterator_resource", "_flat_output_types", "_flat_output_shapes")
            or not self._is_direct
        ):
            raise AttributeError(name)
        self._is_direct = False
        with tf.init_scope():
            dataset = self._feed_dataset if self._reader is None else self._direct.rest(self._reader)
            with tf.device(dataset._variant_tensor.device):
                super().__init__(dataset)
        return getattr(self, name)

    def __next__(self) -> Any:
        if not (self._is_direct and tf.executing_eagerly()):
            return super().__next__()
        with self._turn:
            if self._reader is None:
                self._reader = self._direct.open()
                weakref.finalize(self, self._direct.finish, self._reader).atexit = False
            return self._direct.batch(self._reader)


def _is_dense(spec: Any) -> bool:
    if type(spec) in (dict, tuple):
        return all(map(_is_dense, spec.values() if type(spec) is dict else spec))
    return type(spec) is tf.TensorSpec


class FeedDataset(tf.data.Dataset):
    """Knows its number of steps once the rows are counted, and so do the datasets that are made from it."""

    def __init__(
        self,
        inner: Any,
        link: Link,
        steps: Callable[[], int | None] | None,
        nested: Sequence[Any] = (),
        direct: Direct | None = None,
    ) -> None:
        """`nested` are datasets that `inner` makes inside its functions."""
        self._inner, self._link, self._steps, self._nested = inner, link, steps, tuple(nested)
        self._direct = direct
        super().__init__(inner._variant_tensor)

    def _inputs(self) -> list[Any]:
        return [self._inner]

    @property
    def element_spec(self) -> Any:
        return self._inner.element_spec

    def __iter__(self) -> Any:
        if self._direct and tf.executing_eagerly():
            return _DirectIterator(self, self._direct)
        if not (_is_dense(self.element_spec) and tf.executing_eagerly()):
            return super().__iter__()
        with tf.device(self._variant_tensor.device):
            return _DenseIterator(self)

    def cardinality(self) -> Any:
        steps = self._steps() if self._steps else None
        return super().cardinality() if steps is None else tf.constant(steps, tf.int64)

    def cache(self, filename: str = "", name: str | None = None) -> "FeedDataset":
        self._link.warn(
            ".cache() on a feed's dataset is ignored, as epochs from it would pass the feed by, unreported and "
            "untimed. Use train(..., cache=True)."
        )
        return self


def _derive(name: str) -> Callable[..., FeedDataset]:
    def method(self: FeedDataset, *args: Any, **kwargs: Any) -> FeedDataset:
        if name in _WARNINGS:
            self._link.warn(_WARNINGS[name])
        self._link.regroups |= name not in _KEEP_BATCHES
        inner = getattr(tf.data.Dataset, name)(self, *args, **kwargs)
        return FeedDataset(inner, self._link, self._steps if name in _KEEP_STEPS else None)

    return method


for _name in (*_KEEP_STEPS, *_CHANGE_STEPS):
    setattr(FeedDataset, _name, _derive(_name))


def upstream(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in (*dataset._inputs(), *(dataset._nested if isinstance(dataset, FeedDataset) else ())):
        yield from upstream(source)


def is_from_a_feed(dataset: Any) -> bool:
    return isinstance(dataset, tf.data.Dataset) and any(isinstance(d, FeedDataset) for d in upstream(dataset))
