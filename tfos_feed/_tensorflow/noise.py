"""Random numbers of a replica's own.

All replicas hold the same seeds and the same random state, so one checkpoint serves them all. What differs is the
*stream* that is mixed into a seed as it is drawn. Stream 0 changes nothing.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator

import tensorflow as tf

_thread = threading.local()
_SPREAD = (
    0x9E3779B1  # 2**32 over the golden ratio, so that seeds 1, 2, 3 of one stream meet none of the next.
)


@contextlib.contextmanager
def stream(number: int) -> Iterator[None]:
    """For what this thread draws, or traces."""
    before, _thread.mask = _mask(), number * _SPREAD % 2**30
    try:
        yield
    finally:
        _thread.mask = before


@contextlib.contextmanager
def seeding(seed: int | None) -> Iterator[None]:
    """With a `seed`, TensorFlow's random ops that have none get it, so that all replicas draw alike."""
    _thread.seeds = None if seed is None else zip(itertools.repeat(seed), itertools.count(1))
    try:
        yield
    finally:
        _thread.seeds = None


def keras_seed(seed: tf.Tensor) -> tf.Tensor:
    """What a `SeedGenerator` has given, in this thread's stream."""
    return tf.bitwise.bitwise_xor(seed, tf.constant([_mask(), 0], seed.dtype)) if _mask() else seed


def op_seeds(seeds: tuple[int | None, int | None]) -> tuple[int | None, int | None]:
    """The same for one of TensorFlow's random ops. Without a seed, it has numbers of its own already."""
    first, second = seeds
    if first is None:
        return next(_thread.seeds) if getattr(_thread, "seeds", None) else seeds
    return first ^ _mask(), second


def _mask() -> int:
    return getattr(_thread, "mask", 0)
