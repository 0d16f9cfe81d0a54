"""A feed's `tf.data.Dataset`, as its user holds it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.data.ops.zip_op import _ZipDataset

from tfos_feed._tensorflow import noise
from tfos_feed._tensorflow.aliases import SpecNest, TensorNest
from tfos_feed._worker.link import Link

# Methods whose dataset has the same batches, or as many, and all others that give a dataset.
_ONE_FOR_ONE = ("enumerate", "map", "prefetch", "with_options")
_KEEP_BATCHES = (*_ONE_FOR_ONE, "repeat", "take")
_REGROUP = (
    "apply", "batch", "bucket_by_sequence_length", "concatenate", "filter", "flat_map", "group_by_window",
    "ignore_errors", "interleave", "padded_batch", "ragged_batch", "rebatch", "rejection_resample", "scan", "skip",
    "sparse_batch", "take_while", "unbatch", "unique", "window",
)  # fmt: skip
_GO_BY_ORDER = ("scan", "skip", "take_while", "window", "zip")


@dataclass(frozen=True)
class Reading:
    """How Keras's `fit` or `evaluate` wants a feed's rows."""

    shuffles: bool = False
    seed: int | None = None
    omits_padding: bool = False  # A batch that only evens out the steps comes without its row.


class Source(Protocol):
    """Where a feed's rows enter tf.data."""

    link: Link
    has_own_order: bool  # It was given a shuffle, or told to have none.

    def read_as(self, reading: Reading) -> contextlib.AbstractContextManager[None]:
        """For the passes that are opened meanwhile."""

    def first_batch(self) -> TensorNest:
        """The one that the dataset's types were taken from."""

    def peeked_at(self) -> contextlib.AbstractContextManager[None]:
        """Around Keras's peek at a first batch, which is no epoch even if it is prefetched to the end."""


@dataclass(frozen=True)
class Lineage:
    """What still holds of a feed's batches, after the methods that a dataset has come through."""

    steps: Callable[[], int | None] | None = None  # Their number, once the rows are counted.
    shuffled: Callable[[int | None], FeedDataset] | None = None  # From a seed, the same over shuffled rows.
    pads_to_longest: bool = False  # An axis of unknown length comes from `pad=True`.
    is_for_steps: bool = False  # It has been given to `fit` or `evaluate`, under our strategy.
    method: str = ""  # The last.
    has_its_own_end: bool = False  # By `take`, or by `repeat` with a count.


class FeedDataset(tf.data.Dataset):
    """Knows its number of steps once the rows are counted, and so do the datasets that are made from it."""

    def __init__(
        self,
        inner: tf.data.Dataset,
        link: Link,
        lineage: Lineage,
        source: Source | None = None,
        nested: Sequence[tf.data.Dataset] = (),
        direct: Callable[[], Iterator[TensorNest]] | None = None,
    ) -> None:
        """`nested` are datasets that `inner` makes inside its functions.

        `direct` gives the same batches with no tf.data in between, which `fit` has no use for.
        """
        self._inner, self._link, self._lineage, self._source = inner, link, lineage, source
        self._nested, self._direct = tuple(nested), direct
        super().__init__(inner._variant_tensor)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._inner]

    @property
    def element_spec(self) -> SpecNest:
        return self._inner.element_spec

    def cardinality(self) -> tf.Tensor:
        steps = self._lineage.steps() if self._lineage.steps else None
        return super().cardinality() if steps is None else tf.constant(steps, tf.int64)

    def cache(self, filename: str = "", name: str | None = None) -> FeedDataset:
        self._link.warn(
            ".cache() on a feed's dataset is ignored, as epochs from it would pass the feed by, unreported and "
            "untimed. Use train(..., cache=True)."
        )
        return self

    def shard(self, num_shards: int, index: int, name: str | None = None) -> FeedDataset:
        """Each worker has its own share of the rows already."""
        if num_shards not in (1, self._link.briefing.workers):
            raise ValueError(
                f".shard({num_shards}, ...) on a feed's dataset would drop rows: each of the "
                f"{self._link.briefing.workers} workers has its own share already. Leave it out, and to use a part "
                "of the rows, choose them in Spark."
            )
        return self

    def shuffle(self, buffer_size: int, seed: int | None = None, *args: Any, **kwargs: Any) -> FeedDataset:
        """On the feed's batches it shuffles all rows, where tf.data would only change the batches' order."""
        if self._lineage.shuffled:
            return self._lineage.shuffled(seed)
        return _derived(self, "shuffle", (buffer_size, seed, *args), kwargs)


def _derived(dataset: FeedDataset, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FeedDataset:
    link, lineage = dataset._link, dataset._lineage
    link.pipelines.regroup |= name not in _KEEP_BATCHES
    link.pipelines.repeat |= name == "repeat"
    link.pipelines.may_read_ahead |= name not in ("enumerate", "repeat", "take")
    count = args[0] if args else kwargs.get("count")
    with own_noise(link):
        inner = getattr(tf.data.Dataset, name)(dataset, *args, **kwargs)

    def shuffled(seed: int | None) -> FeedDataset:
        assert lineage.shuffled
        return _derived(lineage.shuffled(seed), name, args, kwargs)

    after = replace(
        lineage,
        steps=lineage.steps if name in _ONE_FOR_ONE else None,
        shuffled=shuffled if lineage.shuffled and name in (*_ONE_FOR_ONE, "repeat") else None,
        # Once it is `fit`'s, only Keras maps it, to add class weights.
        pads_to_longest=lineage.pads_to_longest
        and (lineage.is_for_steps or name in set(_KEEP_BATCHES) - {"map"}),
        method=name,
        has_its_own_end=name == "take" or (name == "repeat" and count is not None and bool(count != -1)),
    )
    return FeedDataset(inner, link, after)


def _method(name: str) -> Callable[..., FeedDataset]:
    return lambda dataset, *args, **kwargs: _derived(dataset, name, args, kwargs)


for _name in (*_KEEP_BATCHES, *_REGROUP):
    setattr(FeedDataset, _name, _method(_name))


def own_noise(link: Link) -> contextlib.AbstractContextManager[None]:
    """Around the tracing of a function that is applied to this worker's rows."""
    return noise.stream(link.rank or 0)


def upstream(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for source in (*dataset._inputs(), *(dataset._nested if isinstance(dataset, FeedDataset) else ())):
        yield from upstream(source)


def _of_feeds(data: Any) -> list[FeedDataset]:
    datasets = upstream(data) if isinstance(data, tf.data.Dataset) else ()
    return [each for each in datasets if isinstance(each, FeedDataset)]


def is_from_a_feed(data: Any) -> bool:
    return bool(_of_feeds(data))


def sources_of(data: Any) -> list[Source]:
    return list({id(each._source): each._source for each in _of_feeds(data) if each._source}.values())


def lineage_of(data: Any) -> Lineage:
    return data._lineage if isinstance(data, FeedDataset) else Lineage()


def for_steps(dataset: tf.data.Dataset) -> FeedDataset:
    lineage = replace(lineage_of(dataset), is_for_steps=True, method="")
    direct = dataset._direct if isinstance(dataset, FeedDataset) else None
    return FeedDataset(dataset, _of_feeds(dataset)[0]._link, lineage, direct=direct)


def batches_of(dataset: FeedDataset) -> Iterator[TensorNest]:
    """For a loop in Python."""
    return dataset._direct() if dataset._direct else iter(dataset)


def first_batch(dataset: FeedDataset) -> TensorNest:
    """Of a dataset that comes straight from the feed. It opens no pass."""
    assert dataset._source
    return dataset._source.first_batch()


def with_other_labels(dataset: FeedDataset, change: Callable[..., Any]) -> FeedDataset:
    """A `map` that leaves the features, and so their padding, as they are."""
    mapped = dataset.map(change)
    mapped._lineage = replace(mapped._lineage, pads_to_longest=dataset._lineage.pads_to_longest)
    return mapped


def method_that_goes_by_order(data: Any, sources: Sequence[Source]) -> str | None:
    """The name of one that the rows of those sources pass through."""
    for each in upstream(data) if isinstance(data, tf.data.Dataset) else ():
        method = "zip" if isinstance(each, _ZipDataset) else lineage_of(each).method
        if method in _GO_BY_ORDER and any(source in sources for source in sources_of(each)):
            return f".{method}()"
    return None


def may_vary_in_steps(data: Any) -> bool:
    return is_from_a_feed(data) and lineage_of(data).steps is None


def repeats(data: Any) -> bool:
    return any(each._lineage.method == "repeat" for each in _of_feeds(data))


def has_its_own_end(data: Any) -> bool:
    """Whether it may end elsewhere than with its first pass."""
    return any(each._lineage.has_its_own_end for each in _of_feeds(data))


def is_regrouped(data: Any) -> bool:
    """Whether its batches are not the feed's, one for one."""
    return any(each._lineage.method not in ("", *_KEEP_BATCHES) for each in _of_feeds(data))
