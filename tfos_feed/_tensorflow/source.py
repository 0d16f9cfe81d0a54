"""Passes into `tf.data`: one call into Python for each batch, so that steps are counted as they leave us."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.from_generator_op import _GeneratorDataset
from tensorflow.python.data.ops.map_op import _MapDataset
from tensorflow.python.eager import context
from tensorflow.python.ops import script_ops

from tfos_feed._columns.arrays import own
from tfos_feed._columns.layouts import owned
from tfos_feed._columns.request import Request
from tfos_feed._columns.shaping import Block, Shaper
from tfos_feed._core import options
from tfos_feed._core.epochs import HEAD
from tfos_feed._host import libc
from tfos_feed._tensorflow import slicing, threads
from tfos_feed._tensorflow.aliases import TensorNest
from tfos_feed._tensorflow.dataset import FeedDataset, Lineage, Reading, own_noise
from tfos_feed._tensorflow.tensors import BatchLayout
from tfos_feed._worker.batches.batching import Batch
from tfos_feed._worker.framework import FedRows, Read
from tfos_feed._worker.link import Link
from tfos_feed._worker.passes.as_batches import SupersededError
from tfos_feed.errors import DataError

_plain = tf.autograph.experimental.do_not_convert
_STREAM_BUFFER_BATCHES = 8  # It is emptied at the end of each micro-batch.


class _ArrayFunction(script_ops.EagerFunc):
    """`tf.numpy_function` parses NumPy's version number for each array it returns. This class is spared that."""

    def __init__(self, function: Callable[[Any], list[np.ndarray]]) -> None:
        self._function = function
        self._token = script_ops._py_funcs.insert(self)  # A weak reference.

    def __call__(self, device: Any, token: Any, arguments: Any) -> list[np.ndarray]:
        # TensorFlow may use these as they are, so they must lie in no slot.
        return [owned(np.ascontiguousarray(array)) for array in self._function(*arguments)]

    def tensors(self, argument: Any, types: list[tf.DType]) -> Any:
        with tf.device(context.context().host_address_space()):
            return tf.raw_ops.PyFunc(input=[argument], token=self._token, Tout=types)


class _Readers:
    """The Python end: a reader for each of tf.data's iterators."""

    def __init__(
        self, link: Link, request: Request, shaper: Shaper, first: Block, read: Read, rows: FedRows | None
    ) -> None:
        self.link, self._request, self._read, self._rows = link, request, read, rows
        self.has_own_order = rows is None or request.shuffle is not options.NO_SHUFFLE
        self._reading: Reading | None = None
        self._own_shuffle: Reading | None = None  # That of `.shuffle()`.
        self._is_peeked_at = False
        self._open: dict[int, Generator[Block, None, None]] = {}
        self._numbers = itertools.count()
        self.shaper, self._first = shaper, first
        self.layout = BatchLayout.of(first, shaper)
        self.next = _ArrayFunction(self._next_arrays)

    @contextlib.contextmanager
    def read_as(self, reading: Reading) -> Iterator[None]:
        before, self._reading = self._reading, reading
        try:
            yield
        finally:
            self._reading = before

    @contextlib.contextmanager
    def peeked_at(self) -> Iterator[None]:
        self._is_peeked_at = True
        try:
            yield
        finally:
            self._is_peeked_at = False

    def first_batch(self) -> TensorNest:
        return self._tensors(self._first)

    def _tensors(self, block: Block) -> TensorNest:
        with self._reporting_errors():
            return self.shaper.build(self.layout.at_once(block))

    def batches(self) -> Iterator[TensorNest]:
        return map(self._tensors, self._blocks(self._is_peeked_at, self._reading))

    def open(self) -> int:
        number = next(self._numbers)
        self._open[number] = self._blocks(self._is_peeked_at, self._reading)
        return number

    def _next_arrays(self, number: np.ndarray) -> list[np.ndarray]:
        block = next(self._open[int(number)])
        with self._reporting_errors():
            return self.layout.arrays(block)

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Before TensorFlow wraps or swallows them."""
        try:
            yield
        except SupersededError:
            raise  # Harmless in the prefetch buffer of an iterator that was dropped.
        except Exception as error:
            self.link.fail(error)
            raise

    def batches_of(self, reader: Any) -> Any:
        def next_batch(number: Any) -> Any:
            return self.shaper.build(self.layout.tensors(self.next.tensors(number, self.layout.types)))

        # In the caller's thread, as waking another costs more than the batch. StopIteration ends this map.
        numbers = tf.data.Dataset.from_tensors(reader).repeat()
        return _MapDataset(
            numbers, _plain(next_batch), use_inter_op_parallelism=False, preserve_cardinality=False
        )

    def finish(self, number: Any) -> Any:
        self._open.pop(int(number)).close()
        return np.int64(0)

    def shuffle_always(self, seed: int | None) -> None:
        self._own_shuffle, self.has_own_order = Reading(shuffles=True, seed=seed), True

    def _request_for(self, reading: Reading | None) -> Request:
        request, reading = self._request, self._own_shuffle or reading
        if not (self._rows and reading and reading.shuffles):
            return request
        shuffle = _STREAM_BUFFER_BATCHES * request.batch_size if self._rows.is_stream() else True
        seed = None if reading.seed is None else reading.seed % 2**32
        return replace(request, shuffle=shuffle, seed=seed if request.seed is None else request.seed)

    def _blocks(self, looking: bool, reading: Reading | None) -> Generator[Block, None, None]:
        """One pass, with a block for each batch."""
        # TensorFlow turns this off whenever it makes a generator dataset. Without it, a step took 40% longer.
        libc.reuse_freed_memory()
        shaper, count = Shaper(self._request, self.shaper.warn, self.shaper), 0
        # `fit` has made sure by itself that the workers train one model.
        on_training = self._rows.on_training if self._rows and not reading else lambda: None
        with self._reporting_errors():
            with contextlib.closing(self._read(self._request_for(reading), shaper, looking)) as batches:
                for count, batch in enumerate(batches, 1):
                    if count == HEAD + 1:
                        on_training()
                    is_left_out = batch.is_padding and reading and reading.omits_padding
                    yield [column[:0] for column in batch.block()] if is_left_out else batch.block()
            if 0 < count <= HEAD and not looking:
                on_training()


def build(
    link: Link,
    request: Request,
    shaper: Shaper,
    read: Read,
    per_row: Callable[..., Any] | None,
    rows: FedRows | None = None,
) -> FeedDataset:
    with contextlib.closing(read(request, shaper, True)) as look:
        first: Batch | None = next(look, None)
    if first is None:
        if rows:
            raise DataError("The feed has been stopped, so there is no batch to take a dataset's types from.")
        return FeedDataset(tf.data.Dataset.range(0), link, Lineage())  # The others have had all rows.
    block = list(map(own, first.block()))

    def dataset(shuffles: bool = False, seed: int | None = None) -> FeedDataset:
        readers = _Readers(link, request, shaper, block, read, rows)
        if shuffles and not readers.has_own_order:
            readers.shuffle_always(seed)
        lineage = Lineage(
            steps=lambda: rows.steps(request) if rows else None,
            shuffled=lambda seed: dataset(True, seed),
            pads_to_longest=per_row is None,
        )
        return _dataset_of(readers, request, per_row, lineage)

    return dataset()


def _dataset_of(
    readers: _Readers, request: Request, per_row: Callable[..., Any] | None, lineage: Lineage
) -> FeedDataset:
    # A reader's number. This is the one kind of dataset that says when its iterator is dropped.
    opened = _GeneratorDataset(
        tf.constant(0),
        _plain(lambda nothing: tf.numpy_function(lambda _: np.int64(readers.open()), [nothing], tf.int64)),
        _plain(lambda number: number),
        _plain(lambda number: tf.numpy_function(readers.finish, [number], tf.int64)),
        tf.TensorSpec(None, tf.int64),
    )
    dataset = opened.take(1).flat_map(_plain(lambda reader: readers.batches_of(reader)))
    nested: list[tf.data.Dataset] = []

    def map_rows(*batch: Any) -> TensorNest:
        assert per_row
        nested.append(_map_rows(per_row, batch, request.batch_size))
        return nested[-1]

    if per_row:
        with own_noise(readers.link):
            dataset = dataset.flat_map(_plain(map_rows))
    direct = None if per_row else readers.batches
    readers.link.pipelines.may_read_ahead |= per_row is not None
    return FeedDataset(dataset.with_options(_options()), readers.link, lineage, readers, nested, direct)


def _options() -> tf.data.Options:
    # tf.data must not read ahead of the count, unless the user asks for it.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_warm_start = False
    # The tuner's thread can miss the word to stop, and the end of a pass then waits for it, for up to a minute.
    options.autotune.enabled = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return options


def _map_rows(function: Callable[..., Any], batch: tuple[TensorNest, ...], batch_size: int) -> TensorNest:
    rows = tf.data.Dataset.from_tensor_slices(batch if len(batch) > 1 else batch[0])
    rows = rows.map(function, num_parallel_calls=max(threads.for_an_op(), 2), deterministic=True)
    ragged = any(isinstance(column, tf.RaggedTensor) for column in tf.nest.flatten(batch))
    batches = rows.ragged_batch(batch_size) if ragged else rows.batch(batch_size)
    if batch_size > 1:
        return batches
    # In place of a row that only evens out the steps, `fit` gets a batch without rows.
    return batches.concatenate(tf.data.Dataset.from_tensors(slicing.empty(batches.element_spec))).take(1)
