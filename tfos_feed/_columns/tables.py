"""A DataFrame's rows on their way to be scored. The worker reads them as columns, or as Spark's own rows."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfos_feed._columns import from_arrow, schema
from tfos_feed._columns.layouts import offsets_for
from tfos_feed._core.messages import ColumnSpec

if TYPE_CHECKING:
    from pyspark.sql.types import StructField


@dataclass(frozen=True)
class Heading:
    fields: list[StructField]  # Spark's. A column that we cannot read comes with each value pickled.
    binary: type  # What this Spark makes of a binary value.


class Table:
    def __init__(self, heading: Heading, batch: pa.RecordBatch) -> None:
        self._heading, self._batch = heading, batch

    @staticmethod
    def from_stream(heading: Heading, stream: Any) -> Table:
        return Table(heading, pa.ipc.open_stream(pa.py_buffer(stream)).read_next_batch())

    @staticmethod
    def stream(batch: pa.RecordBatch) -> pickle.PickleBuffer:
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
            writer.write_batch(batch)
        # Not a memoryview: in older Pythons, collecting a cycle that has the buffer of one crashes.
        data: pa.Table = np.frombuffer(sink.getvalue(), np.uint8)
        return pickle.PickleBuffer(data)

    def __len__(self) -> int:
        return len(self._batch)

    def __getitem__(self, rows: slice) -> list[Any]:
        return self._rows[rows]

    def columns(self, form: ColumnSpec, start: int) -> dict[Any, Any]:
        """From that row on, as a feeder makes them for training."""
        return {
            pick.name: from_arrow.convert(
                inside(self._batch.column(pick.position).slice(start), pick.steps), (pick.name,), form.rules
            )
            for pick in schema.picks(schema.Schema(self._heading.fields), form)
        }

    @cached_property
    def _rows(self) -> list[Any]:
        """Those of `DataFrame.rdd`."""
        from pyspark.sql.types import NullType, StructField, StructType

        columns = []
        for field, array in zip(self._heading.fields, self._batch.columns, strict=True):
            values = self._internal(array)
            if schema.unsupported(field.dataType):
                values = list(map(pickle.loads, values))
            elif field.needConversion():
                values = list(map(field.fromInternal, values))
            columns.append(values)
        names = StructType([StructField(field.name, NullType()) for field in self._heading.fields])
        return list(map(names.fromInternal, zip(*columns, strict=True)))

    def _internal(self, array: pa.Array) -> list[Any]:
        """The values as Spark's JVM hands them to Python."""
        kind = array.type
        if array.null_count:
            present = iter(self._internal(array.drop_null()))
            return [None if null else next(present) for null in self._internal(array.is_null())]
        if pa.types.is_map(kind):
            return list(map(dict, self._internal(from_arrow.entries(array))))
        if from_arrow.is_list(kind):
            items, ends = self._internal(array.flatten()), offsets_for(from_arrow.lengths_of(array)).tolist()
            return [items[start:end] for start, end in pairwise(ends)]
        if pa.types.is_struct(kind):
            return list(zip(*map(self._internal, array.flatten()), strict=True))
        if pa.types.is_temporal(kind):
            array = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        elif kind in (pa.string(), pa.large_string()):
            raw = array.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
            return [value.decode(errors="replace") for value in raw]
        values = (
            array.to_pylist() if pa.types.is_decimal(kind) else array.to_numpy(zero_copy_only=False).tolist()
        )
        return list(map(self._heading.binary, values)) if kind in (pa.binary(), pa.large_binary()) else values


def rows_of(heading: Heading, batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    """Spark's own rows."""
    for batch in batches:
        yield from Table(heading, from_arrow.mended(batch))[:]


def inside(array: pa.Array, steps: tuple[schema.Step, ...]) -> pa.Array:
    if not steps:
        return array
    (way, name), rest = steps[0], steps[1:]
    if way == "field":
        return inside(array.flatten()[array.type.get_field_index(name)], rest)
    if way == "key":
        return inside(pc.map_lookup(array, pa.scalar(name, array.type.key_type), "first"), rest)
    offsets = pa.array(offsets_for(from_arrow.lengths_of(array)))
    return pa.LargeListArray.from_arrays(offsets, inside(array.flatten(), rest), mask=array.is_null())
