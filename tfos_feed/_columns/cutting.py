"""A column of several whole batches, as what `batches` hands out.

What is the same for all of them is done once. Objects are made a batch at a time, so that they stay in the cache.
"""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from tfos_feed._columns import arrays, compiled
from tfos_feed._columns.layouts import Column, Ragged, Sparse, Text, as_array, owned
from tfos_feed._core.nest import Path


def batches(column: Column, count: int, pad: int | bool | None, path: Path) -> Iterator[Any]:
    size = len(column) // count
    starts = range(0, len(column), size)
    match column:
        case Ragged(items=np.ndarray()) if type(pad) is int and column.lengths.max() <= pad:
            return batches(arrays.pad(column, pad, path), count, None, path)
        case _ if pad:  # To each batch's longest row; or a row is too long, and its own batch has the error.
            return (arrays.plain(arrays.pad(column[at : at + size], pad, path)) for at in starts)
        case np.ndarray():
            return iter(owned(column).reshape(count, size, *column.shape[1:]))
        case Ragged(items=np.ndarray()) if compiled.speedups:
            items = owned(as_array(column.items))
            return (compiled.speedups.views(items, column.offsets[at : at + size + 1]) for at in starts)
        case Sparse():
            return _matrices(column, size)
    column = column if isinstance(arrays.innermost(column), Text) else arrays.own(column)
    return (arrays.plain(column[at : at + size]) for at in starts)


def is_binary(column: Column) -> bool:
    return isinstance(column, Text) and column.ndim == 1 and column.kind == "binary"


def _matrices(column: Sparse, size: int) -> Iterator[Any]:
    """SciPy's constructor would check again what the feeder has, at more than the cost of a batch."""
    from scipy.sparse import csr_array

    values, indices, offsets = owned(column.values.items), owned(column.indices.items), column.indices.offsets
    empty = csr_array((size, int(column.sizes[0])), dtype=values.dtype)
    for number, (start, stop) in enumerate(pairwise(offsets[::size].tolist())):
        matrix = copy.copy(empty)
        matrix.data, matrix.indices = values[start:stop], indices[start:stop]
        matrix.indptr = (offsets[number * size :][: size + 1] - start).astype(indices.dtype)
        yield matrix
