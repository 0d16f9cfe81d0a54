"""Arrow arrays, as Spark sends them, as nests of columns."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from tfos_feed._columns import arrays, casts, nulls, vectors
from tfos_feed._columns.layouts import Column, Ragged, Text, buffers_of, offsets_for
from tfos_feed._core import nest
from tfos_feed._core.messages import Rules
from tfos_feed._core.nest import Nest, Path
from tfos_feed.errors import DataError

_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_STRINGS = pa.string(), pa.large_string()
TEXT = *_STRINGS, pa.binary(), pa.large_binary()


def _is_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and [field.name for field in kind] == _VECTOR_FIELDS


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def mended(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Spark 3.5 sends an array of no rows without its one offset, and Arrow's kernels then read past the buffer."""
    if not any(field.type.num_fields for field in batch.schema):
        return batch
    return pa.RecordBatch.from_arrays(list(map(_mended, batch.columns)), schema=batch.schema)


def _mended(array: pa.Array) -> pa.Array:
    kind = array.type
    if not len(array):
        return pa.array([], kind)
    if not kind.num_fields or array.offset:
        return array
    children = map(array.field, range(kind.num_fields)) if pa.types.is_struct(kind) else [array.values]
    own = array.buffers()[: kind.num_buffers]
    return pa.Array.from_buffers(kind, len(array), own, array.null_count, 0, list(map(_mended, children)))


def entries(maps: pa.Array) -> pa.Array:
    """Maps as lists of structs."""
    pairs = pa.StructArray.from_arrays(maps.values.flatten(), ["keys", "values"])
    return pa.Array.from_buffers(
        pa.list_(pairs.type), len(maps), maps.buffers()[:2], maps.null_count, maps.offset, [pairs]
    )


def lengths_of(lists: pa.Array) -> np.ndarray:
    if lists.null_count or not len(lists):
        return np.asarray(lists.value_lengths().fill_null(0).to_numpy(), np.int64)
    offsets = lists.offsets.to_numpy()
    return np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)


def row_bytes(array: pa.Array, dense: bool = False) -> np.ndarray:
    """About how large each row is, with its vectors as they are stored or `dense`. Rows may differ widely."""
    return np.diff(_bytes_before(array, np.arange(len(array) + 1), dense))


def whole_row_bytes(batch: pa.RecordBatch) -> np.ndarray:
    return sum(map(row_bytes, batch.columns), np.zeros(len(batch), np.int64))


def total_bytes(batch: pa.RecordBatch) -> int:
    """The sum of those, with no look at each row."""
    rows = np.array([0, len(batch)])
    return int(sum(stop - start for start, stop in (_bytes_before(c, rows, False) for c in batch.columns)))


def _bytes_before(array: pa.Array, rows: np.ndarray, dense: bool) -> Any:
    """Counted from any origin."""
    kind = array.type
    if kind.num_fields and len(array):
        if dense and _is_vector(kind):
            return 8 * (offsets_for(_vector_sizes(array))[rows] + rows)
        if pa.types.is_struct(kind):
            return sum(_bytes_before(array.field(n), rows, dense) for n in range(kind.num_fields))
        return _bytes_before(array.values, array.offsets.to_numpy()[rows].astype(np.int64), dense) + 8 * rows
    if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        return max(kind.bit_width // 8, 1) * rows
    return buffers_of(array)[0][rows] + 8 * rows if kind in TEXT else 16 * rows


def convert(array: pa.Array, path: Path, rules: Rules) -> Nest:
    kind = array.type
    if pa.types.is_struct(kind) and not _is_vector(kind):
        children = zip(kind, array.flatten(), strict=True)
        return {field.name: convert(child, (*path, field.name), rules) for field, child in children}
    if array.null_count:
        null = array.is_null().to_numpy(zero_copy_only=False)
        present = convert(array.drop_null(), path, rules)
        return nest.transform(lambda at, leaf: nulls.with_nulls(leaf, null, rules, at), present, path)
    if _is_vector(kind):
        return _vectors(array, path, bool(nest.option_for(rules.sparse, path)))
    if pa.types.is_map(kind):
        return nest.transform(lambda _, leaf: arrays.as_ragged(leaf), convert(entries(array), path, rules))
    if is_list(kind):
        return nulls.in_lists(convert(array.flatten(), path, rules), lengths_of(array), rules, path)
    if kind in TEXT:
        return _text(array, path)
    if pa.types.is_decimal(kind):
        exact = casts.objects(array.to_pylist())
        doubles = casts.exactly(exact, np.dtype(np.float64))
        return exact if doubles is None else doubles
    return array.to_numpy(zero_copy_only=False)


def _text(array: pa.Array, path: Path) -> Text:
    if array.type in _STRINGS and buffers_of(array)[1].max(initial=0) > 127:
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:
            raise DataError(
                f"{nest.label(path)} has a string that is not UTF-8. In Spark, cast it to binary, or read its "
                "file with the right encoding."
            ) from None
    return Text(array, (len(array),))


def _vector_sizes(array: pa.Array) -> np.ndarray:
    kind, size, _, values = array.flatten()
    return np.where(kind.fill_null(1).to_numpy() == 0, size.fill_null(0).to_numpy(), lengths_of(values))


def _vectors(array: pa.Array, path: Path, keep: bool) -> Column:
    kind, _, *lists = array.flatten()
    indices, values = (
        Ragged.of(each.flatten().to_numpy(zero_copy_only=False), lengths_of(each)) for each in lists
    )
    return vectors.column(_vector_sizes(array), kind.to_numpy() == 0, indices, values, keep, path)
