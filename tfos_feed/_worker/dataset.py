"""Passes as a `tf.data.Dataset`."""

import contextlib
import itertools
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.from_generator_op import _GeneratorDataset

from tfos_feed._core.steps import HEAD
from tfos_feed._wire import libc
from tfos_feed._worker import keras_calls
from tfos_feed._worker.link import Link
from tfos_feed._worker.reading import SupersededError
from tfos_feed._worker.request import Request
from tfos_feed._worker.shaping import Block, Shaper
from tfos_feed._worker.tensors import Layout
from tfos_feed.errors import DataError

Read = Callable[[Request, Shaper, bool], Any]

_KEEP_STEPS = ("map", "prefetch", "with_options", "shuffle", "enumerate")
_CHANGE_STEPS = (
    "apply", "batch", "concatenate", "filter", "flat_map", "ignore_errors", "interleave", "padded_batch",
    "ragged_batch", "rebatch", "repeat", "shard", "skip", "take", "take_while", "unbatch",
)  # fmt: skip
_UNEQUAL = (
    "on a feed's dataset can leave workers with unequal steps, and the report counts the rows before it. {}"
)
_WARNINGS = {
    "shuffle": ".shuffle() on a feed's dataset shuffles whole batches, and reads ahead of the report. Use "
    "feed.dataset(..., shuffle=rows).",
    "filter": ".filter() " + _UNEQUAL.format("Filter in Spark."),
    "ignore_errors": ".ignore_errors() " + _UNEQUAL.format("Drop the bad rows in Spark."),
    "unbatch": ".unbatch() " + _UNEQUAL.format("To change rows, use feed.dataset(..., map=...)."),
    "shard": ".shard() on a feed's dataset drops rows: each worker has its own share already.",
}


class FeedDataset(tf.data.Dataset):
    """Knows its number of steps once the rows are counted, and so do the datasets that are made from it."""

    def __init__(self, inner: Any, link: Link, steps: Callable[[], int | None] | None) -> None:
        self._inner, self._link, self._steps = inner, link, steps
        super().__init__(inner._variant_tensor)

    def _inputs(self) -> list[Any]:
        return [self._inner]

    @property
    def element_spec(self) -> Any:
        return self._inner.element_spec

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
        inner = getattr(tf.data.Dataset, name)(self, *args, **kwargs)
        return FeedDataset(inner, self._link, self._steps if name in _KEEP_STEPS else None)

    return method


for _name in (*_KEEP_STEPS, *_CHANGE_STEPS):
    setattr(FeedDataset, _name, _derive(_name))


def upstream(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in dataset._inputs():
        yield from upstream(source)


def is_from_a_feed(dataset: Any) -> bool:
    return isinstance(dataset, tf.data.Dataset) and any(isinstance(d, FeedDataset) for d in upstream(dataset))


class _Readers:
    """The Python end: a reader for each of tf.data's iterators."""

    def __init__(self, link: Link, request: Request, read: Read, on_training: Callable[[], None]) -> None:
        self._link, self._request, self._read, self._on_training = link, request, read, on_training
        self._open: dict[int, Generator[list[np.ndarray], None, None]] = {}
        self._numbers = itertools.count()
        self.shaper = shaper = Shaper(request)
        with contextlib.closing(read(request, shaper, True)) as look:
            first: Block | None = next(look, None)
        if first is None:
            raise DataError("The feed has been stopped, so there is no batch to take a dataset's types from.")
        self.layouts = [
            Layout.of(column, path, shaper.declared(path).ragged, pad)
            for column, path, pad in zip(first, shaper.paths, shaper.pads, strict=True)
        ]

    def start(self, _: Any) -> Any:
        libc.reuse_freed_memory()  # TensorFlow turns that off whenever it makes a generator dataset.
        number = next(self._numbers)
        self._open[number] = self._arrays(keras_calls.is_peeking())
        return np.int64(number)

    def next(self, number: Any) -> list[np.ndarray]:
        return next(self._open[int(number)])

    def finish(self, number: Any) -> Any:
        self._open.pop(int(number)).close()
        return np.int64(0)

    def _arrays(self, looking: bool) -> Generator[list[np.ndarray], None, None]:
        shaper, count = Shaper(self._request, like=self.shaper), 0
        try:
            with contextlib.closing(self._read(self._request, shaper, looking)) as blocks:
                for count, block in enumerate(blocks, 1):
                    if count == HEAD + 1:
                        self._on_training()
                    yield [
                        array
                        for layout, c in zip(self.layouts, block, strict=True)
                        for array in layout.arrays(c)
                    ]
            if 0 < count <= HEAD and not looking:
                self._on_training()
        except SupersededError:
            raise  # Harmless in the prefetch buffer of an iterator that was dropped.
        except Exception as error:
            self._link.fail(error)
            raise


def build(
    link: Link,
    request: Request,
    read: Read,
    steps: Callable[[Request], int | None],
    per_row: Callable[..., Any] | None,
    on_training: Callable[[], None],
) -> FeedDataset:
    readers = _Readers(link, request, read, on_training)
    types = [kind for layout in readers.layouts for kind in layout.types]

    def next_batch(number: Any) -> Any:
        arrays = iter(tf.numpy_function(readers.next, [number], types))
        return readers.shaper.build([layout.tensor(arrays) for layout in readers.layouts])

    # What `from_generator` builds on, without its checks of every element, which cost more than all the rest.
    plain = tf.autograph.experimental.do_not_convert
    dataset = _GeneratorDataset(
        tf.constant(0),
        plain(lambda nothing: tf.numpy_function(readers.start, [nothing], tf.int64)),
        plain(next_batch),
        plain(lambda number: tf.numpy_function(readers.finish, [number], tf.int64)),
        readers.shaper.build([layout.spec for layout in readers.layouts]),
    )
    if per_row:
        dataset = dataset.flat_map(plain(lambda *batch: _map_rows(per_row, batch, request.batch_size)))
    # Steps are counted as they leave us, so tf.data must not read ahead unless the user asks for it.
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_warm_start = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return FeedDataset(dataset.with_options(options), link, lambda: steps(request))


def _map_rows(function: Callable[..., Any], batch: tuple[Any, ...], batch_size: int) -> Any:
    threads = max(int(os.environ.get("TF_NUM_INTRAOP_THREADS") or os.cpu_count() or 1), 2)
    rows = tf.data.Dataset.from_tensor_slices(batch if len(batch) > 1 else batch[0])
    rows = rows.map(function, num_parallel_calls=threads, deterministic=True)
    ragged = any(isinstance(column, tf.RaggedTensor) for column in tf.nest.flatten(batch))
    return rows.ragged_batch(batch_size) if ragged else rows.batch(batch_size)
