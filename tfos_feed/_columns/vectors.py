"""Spark ML's vectors, dense and sparse, as one column."""

import numpy as np

from tfos_feed._columns import arrays
from tfos_feed._columns.layouts import Column, Ragged, Sparse, offsets_for, runs
from tfos_feed._core import nest
from tfos_feed._core.nest import Path
from tfos_feed.errors import DataError


def column(
    sizes: np.ndarray, sparse: np.ndarray, indices: Ragged, values: Ragged, keep: bool, path: Path
) -> Column:
    """Only the `sparse` rows have indices. Unless it is to `keep` that form, a column of dense rows is dense."""
    lengths = values.lengths
    if not (keep or sparse.any()):
        return arrays.renest(values.items, lengths)
    if (indices.lengths != lengths * sparse).any():
        raise DataError(f"{nest.label(path)} has a sparse vector whose indices and values differ in number.")
    places = indices.items
    if not sparse.all():
        places = runs(np.zeros(len(sizes), np.int64), values.offsets).astype(np.int32)
        places[np.repeat(sparse, lengths)] = indices.items
    one_size = len(sizes) and (sizes == sizes[0]).all()
    if places.min(initial=0) < 0 or (places >= (sizes[0] if one_size else np.repeat(sizes, lengths))).any():
        raise DataError(f"{nest.label(path)} has a sparse vector with an index beyond its size.")
    if keep:
        may_fall = np.zeros(len(places) + 1, bool)
        may_fall[values.offsets] = True
        if ((places[1:] <= places[:-1]) & ~may_fall[1:-1]).any():
            raise DataError(f"{nest.label(path)} has a sparse vector whose indices do not rise.")
        if not (stored := values.items != 0).all():
            values = Ragged(offsets_for(stored)[values.offsets], values.items[stored])
            places = places[stored]
    return Sparse(sizes.astype(np.int32), Ragged(values.offsets, places.astype(np.int32, copy=False)), values)


def of_dense(matrix: np.ndarray) -> Sparse:
    rows, places = np.nonzero(matrix)
    offsets = offsets_for(np.bincount(rows, minlength=len(matrix)))
    sizes = np.full(len(matrix), matrix.shape[1], np.int32)
    return Sparse(sizes, Ragged(offsets, places.astype(np.int32)), Ragged(offsets, matrix[rows, places]))


def coordinates(column: Sparse) -> np.ndarray:
    """The row and the index of each value."""
    pairs = np.empty((len(column.indices.items), 2), np.int64)
    pairs[:, 0] = np.repeat(np.arange(len(column)), column.indices.lengths)
    pairs[:, 1] = column.indices.items
    return pairs
