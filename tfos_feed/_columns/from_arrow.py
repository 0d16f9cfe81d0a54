"""Arrow arrays, as Spark sends them, as nests of columns."""

from typing import Any

import numpy as np
import pyarrow as pa

from tfos_feed._columns import arrays, packing
from tfos_feed._core import nest
from tfos_feed._core.messages import Nulls
from tfos_feed._core.nest import Path
from tfos_feed.errors import DataError

_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_UNKNOWN_BYTES = 1024


def _is_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == _VECTOR_FIELDS


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def is_plain_binary(array: pa.Array) -> bool:
    return array.type in (pa.binary(), pa.large_binary()) and not array.null_count


def row_bytes(array: pa.Array) -> np.ndarray | int:
    """About how large each row is once converted. A sparse vector grows, and rows may differ widely."""
    sizes = _stored_bytes(array)
    if isinstance(sizes, int) or not (array.null_count and (_is_list(array.type) or _is_vector(array.type))):
        return sizes
    # A null may be filled up to the size of its neighbours.
    null = array.is_null().to_numpy(zero_copy_only=False)
    return np.where(null, _UNKNOWN_BYTES if null.all() else int(sizes[~null].mean()), sizes)


def _stored_bytes(array: pa.Array) -> np.ndarray | int:
    kind = array.type
    if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        return max(int(kind.bit_width) // 8, 1)
    if _is_vector(kind):
        return 8 * _vector_sizes(array)
    if pa.types.is_struct(kind):
        return sum(map(row_bytes, array.flatten()))
    if _is_list(kind):
        lengths, inner = _lengths(array), row_bytes(array.flatten())
        if isinstance(inner, int):
            return lengths * inner + 8
        ends = np.concatenate([[0], np.cumsum(inner)])[np.cumsum(lengths)]
        return np.diff(ends, prepend=0) + 8
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()) and len(array):
        return np.diff(packing.offsets_of(array)).astype(np.int64) + 8
    return 16


def convert(array: pa.Array, path: Path, nulls: Nulls) -> Any:
    kind = array.type
    if pa.types.is_struct(kind) and not _is_vector(kind):
        children = zip(kind, array.flatten(), strict=True)
        return {field.name: convert(child, (*path, field.name), nulls) for field, child in children}
    if array.null_count:
        null = array.is_null().to_numpy(zero_copy_only=False)
        present = convert(array.drop_null(), path, nulls)
        shapeless = null.all() and (_is_list(kind) or _is_vector(kind))
        return nest.transform(
            lambda at, leaf: arrays.with_nulls(None if shapeless else leaf, null, nulls, at), present, path
        )
    if _is_vector(kind):
        return _vectors(array, path)
    if _is_list(kind):
        lengths = _lengths(array)
        return nest.transform(
            lambda _, leaf: arrays.renest(leaf, lengths), convert(array.flatten(), path, nulls)
        )
    if pa.types.is_decimal(kind):
        exact = arrays.objects(array.to_pylist())
        doubles = arrays.exactly(exact, np.dtype(np.float64))
        return exact if doubles is None else doubles
    return array.to_numpy(zero_copy_only=False)


def _lengths(lists: pa.Array) -> np.ndarray:
    lengths = lists.value_lengths()
    return np.asarray((lengths.fill_null(0) if lists.null_count else lengths).to_numpy(), np.int64)


def _vector_sizes(vectors: pa.Array) -> np.ndarray:
    _, size, _, values = vectors.flatten()
    return np.maximum(size.fill_null(0).to_numpy(), _lengths(values))


def _vectors(vectors: pa.Array, path: Path) -> np.ndarray:
    """Spark ML vectors, dense or sparse, as dense rows."""
    kind, _, indices, values = vectors.flatten()
    sizes, stored = _vector_sizes(vectors), _lengths(values)
    numbers = values.flatten().to_numpy(zero_copy_only=False)
    sparse = kind.to_numpy(zero_copy_only=False) == 0
    if sparse.any():
        places = np.arange(len(numbers)) - np.repeat(np.cumsum(stored) - stored, stored)
        places[np.repeat(sparse, stored)] = indices.filter(pa.array(sparse)).flatten().to_numpy()
        if ((places < 0) | (places >= np.repeat(sizes, stored))).any():
            raise DataError(f"{nest.label(path)} has a sparse vector with an index beyond its size.")
        dense = np.zeros(int(sizes.sum()))
        dense[places + np.repeat(np.cumsum(sizes) - sizes, stored)] = numbers
        numbers = dense
    return arrays.renest(numbers, sizes)
