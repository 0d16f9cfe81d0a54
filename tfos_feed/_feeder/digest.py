"""A checksum of a partition's rows that depends on their values alone. Checkpoints hold it, so it must never change.

Each column is taken apart into *planes*: its numbers, the lengths of its arrays, its strings' bytes, the places of its
nulls. A plane is one run of bytes through all rows, so its CRC-32C is the same wherever they are cut into batches.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import google_crc32c
import numpy as np

from tfos_feed._columns.layouts import Column, Gaps, Ragged, Sparse, Text, buffers_of
from tfos_feed._core import nest
from tfos_feed._core.nest import Nest

if TYPE_CHECKING:
    import pyarrow as pa


class Digest:
    def __init__(self) -> None:
        self.nbytes = 0
        self._planes: dict[str, int] = {}
        self._seen: dict[str, int] = {}  # How many values each place in a row has had.

    @property
    def checksum(self) -> int:
        ordered = [self._planes[name] for name in sorted(self._planes)]
        return int(google_crc32c.value(np.array(ordered, "<u4").tobytes()))

    def add_arrow(self, batch: pa.RecordBatch) -> None:
        for number, array in enumerate(batch.columns):
            self._add_array(str(number), array)

    def add_columns(self, columns: Nest) -> None:
        for path, column in nest.leaves(columns):
            self._add_column(nest.dotted(path), column)

    def _add(self, plane: str, values: np.ndarray) -> None:
        if values.size:
            little = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
            self._planes[plane] = google_crc32c.extend(self._planes.get(plane, 0), little)
            self.nbytes += len(little)

    def _add_lengths(self, name: str, lengths: np.ndarray) -> None:
        self._add(f"{name}/lengths", lengths.astype(np.int64, copy=False))

    def _add_nulls(self, name: str, count: int, is_null: np.ndarray | None) -> None:
        before = self._seen.get(name, 0)
        self._seen[name] = before + count
        if is_null is not None:
            self._add(f"{name}/nulls", before + np.flatnonzero(is_null).astype(np.int64))

    def _add_text(self, name: str, array: pa.Array) -> None:
        offsets, data = buffers_of(array)
        self._add_lengths(name, np.diff(offsets))
        self._add(f"{name}/bytes", data)

    def _add_array(self, name: str, array: pa.Array) -> None:
        import pyarrow as pa

        from tfos_feed._columns import from_arrow

        is_null = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
        self._add_nulls(name, len(array), is_null)
        array, kind = array if is_null is None else array.drop_null(), array.type
        if not len(array):
            return
        if pa.types.is_struct(kind):
            for number, field in enumerate(array.flatten()):
                self._add_array(f"{name}.{number}", field)
        elif pa.types.is_map(kind):
            self._add_array(f"{name}/entries", from_arrow.entries(array))
        elif from_arrow.is_list(kind):
            self._add_lengths(name, from_arrow.lengths_of(array))
            self._add_array(f"{name}/items", array.flatten())
        elif kind in from_arrow.TEXT:
            self._add_text(name, array)
        elif pa.types.is_boolean(kind):
            self._add(name, array.to_numpy(zero_copy_only=False))
        else:
            width = kind.bit_width // 8
            self._add(
                name, np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)
            )

    def _add_column(self, name: str, column: Column) -> None:
        if isinstance(column, Gaps):
            self._add_nulls(name, len(column), column.places < 0)
            if column.present is not None:
                self._add_column(f"{name}/present", column.present[column.places[column.places >= 0]])
            return
        self._add_nulls(name, len(column), None)
        if isinstance(column, Sparse):
            self._add_lengths(name, column.sizes)
            self._add_column(f"{name}/indices", column.indices)
            self._add_column(f"{name}/values", column.values)
        elif isinstance(column, Ragged):
            self._add_lengths(name, column.lengths)
            self._add_column(f"{name}/items", column.items)
        elif column.ndim > 1:  # As the ragged column of the same values.
            rows, length, *inner = column.shape
            self._add_lengths(name, np.full(rows, length))
            self._add_column(f"{name}/items", column.reshape(rows * length, *inner))
        elif isinstance(column, Text):
            self._add_text(name, column.array)
        elif column.dtype.hasobject:
            self._add_text(
                name, Text.of_objects("binary", np.array([_text(v) for v in column], object)).array
            )
        else:
            self._add(name, column)


def _text(value: object) -> bytes:
    """Of what no array can hold, such as a Decimal, a huge integer or a string that is not UTF-8."""
    return bytes(value) if isinstance(value, bytes | bytearray) else str(value).encode(errors="surrogatepass")
