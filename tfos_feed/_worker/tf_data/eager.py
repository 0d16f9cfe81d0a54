"""Tensors from arrays, and batches from those, where there is no graph."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from tfos_feed._columns.layouts import OBJECT, offsets_for, runs

_ALIGN = 64


def joined(parts: Sequence[np.ndarray], kind: Any) -> Any:
    """`tf.constant` copies an array, and TensorFlow copies it again unless it is aligned. This is one copy in all."""
    dtype, shape = parts[0].dtype, (sum(map(len, parts)), *parts[0].shape[1:])
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGN, np.uint8)
    own = np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGN)
    np.concatenate(parts, out=own)
    return next(tensors([own], kind))


def tensors(arrays: Iterable[np.ndarray], kind: Any) -> Iterator[Any]:
    """Each is made when its turn comes, on the device that is current now."""
    context.ensure_initialized()
    device = context.context().device_name
    return map(tf.__internal__.EagerTensor, arrays, repeat(device), repeat(kind.as_datatype_enum))


def constants(made: Iterable[np.ndarray], types: Iterable[Any]) -> Iterator[Any]:
    for array, kind in zip(made, types, strict=False):
        yield next(tensors([array], kind)) if array.dtype == OBJECT else joined([array], kind)


def split(tensor: Any, bounds: np.ndarray) -> list[Any]:
    """The rows between each bound and the next."""
    if len(bounds) == 2:
        return [tensor]
    sizes = joined([bounds[1:] - bounds[:-1]], tf.int64)
    return list(tf.raw_ops.SplitV(value=tensor, size_splits=sizes, axis=0, num_split=len(bounds) - 1))


def split_offsets(offsets: np.ndarray, bounds: np.ndarray) -> list[Any]:
    """Those of the rows between each bound and the next, from 0."""
    counts = np.diff(bounds) + 1
    places = offsets_for(counts)
    own = offsets[runs(bounds[:-1], places)] - np.repeat(offsets[bounds[:-1]], counts)
    return split(joined([own], tf.int64), places)
