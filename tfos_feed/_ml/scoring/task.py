"""`transform` in a Spark task: Arrow's columns go through the feed's column code, and then through the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tfos_feed._columns import vectors
from tfos_feed._columns.layouts import Column, Gaps, Sparse
from tfos_feed._columns.request import Request
from tfos_feed._columns.shaping import Shaper
from tfos_feed._core import advice, nest
from tfos_feed._core.messages import Name
from tfos_feed._core.nest import Path
from tfos_feed._core.signature import Output, Spec
from tfos_feed._ml.scoring import loading, outputs
from tfos_feed._ml.scoring.inputs import Input
from tfos_feed._ml.scoring.loading import ModelRef
from tfos_feed.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa

_SLICE_BYTES = 32 << 20
_BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class Plan:
    model: ModelRef
    request: Request  # Its `columns` are by tensor.
    names: list[Name]  # Of the columns that come.
    inputs: dict[Path, tuple[str, Spec]]
    outputs: list[Output]
    finish: Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]] | None
    caller: advice.Caller
    # If given, a batch's size follows from its rows'. It is the bytes of a row's widest output of a layer, or 0.
    inner_row_bytes: int | None = None


def score_batches(plan: Plan, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """For `mapInArrow`. Columns before the inputs are handed through."""
    import pyarrow as pa

    from tfos_feed._columns.from_arrow import mended

    scorer = _Scorer(plan)
    for batch in map(mended, filter(len, batches)):
        kept = batch.num_columns - len(plan.names)
        results = scorer.results(batch.columns[kept:])
        yield pa.RecordBatch.from_arrays(
            [*batch.columns[:kept], results], [*batch.schema.names[:kept], "out"]
        )


def score_structs(plan: Plan, structs: Iterable[pa.Array]) -> Iterator[pa.Array]:
    """For `arrow_udf`."""
    scorer = _Scorer(plan)
    return (scorer.results(each.flatten()) for each in structs if len(each))


class _Scorer:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._shaper = plan, Shaper(plan.request)
        self._rules = plan.request.form("train").rules
        assert isinstance(plan.request.columns, Mapping)
        alone = {column: tensor for tensor, column in plan.request.columns.items() if isinstance(column, str)}
        self._specs = {name: plan.inputs[(t,)][1] for name, t in alone.items() if (t,) in plan.inputs}

    def results(self, columns: list[pa.Array]) -> pa.Array:
        import pyarrow as pa

        from tfos_feed._columns import from_arrow

        plan, size = self._plan, self._plan.request.batch_size
        named = dict(zip(plan.names, columns, strict=True))
        dense = {name: not nest.option_for(self._rules.sparse, (name,)) for name in named}
        widest = int(np.max(sum(from_arrow.row_bytes(array, dense[name]) for name, array in named.items())))
        if plan.inner_row_bytes is not None:
            size = batch_size_for(widest, plan.inner_row_bytes)
        rows, parts = max(_SLICE_BYTES // widest // size, 1) * size, []
        try:
            for start in range(0, len(columns[0]), rows):
                stripe = {
                    name: self._with_example(
                        name, from_arrow.convert(array.slice(start, rows), (name,), self._rules), array.type
                    )
                    for name, array in named.items()
                }
                parts.append(self._predict(self._shaper.shape(stripe), size))
        except DataError as error:
            raise error._worded_for(plan.caller) from None
        return pa.concat_arrays(parts)

    def _with_example(self, name: Name, column: pa.Array, kind: pa.DataType) -> pa.Array:
        """A null is filled to the shape of its neighbours. Where it has none, the signature tells."""
        from tfos_feed._columns.from_arrow import is_list

        spec = self._specs.get(str(name))
        if not (isinstance(column, Gaps) and column.present is not None and not len(column.present)):
            return column
        if not (spec and spec.shape and all(spec.shape[1:])):
            return column
        shape: Any = spec.shape[1:]
        is_nested = is_list(kind) and is_list(kind.value_type)
        example = np.zeros(
            (1, *(shape if is_nested else [math.prod(shape)])), spec.dtype.replace("string", "O")
        )
        if spec.dtype == "string":
            example[...] = ""
        return Gaps(
            column.places, vectors.of_dense(example) if isinstance(column.present, Sparse) else example
        )

    def _predict(self, block: list[Column], size: int) -> Any:
        import pyarrow as pa

        plan, shaper, function = self._plan, self._shaper, loading.load(self._plan.model).function
        given = []
        for path, place in nest.leaves(shaper.build(range(len(block)))):
            each = Input(*plan.inputs[path], shaper.paths[place], shaper.pads[place])
            given.append((each, each.cast(block[place])))
        shapes = [numbers for each, column in given for numbers in each.row_shapes(column)]
        order, batches = batches_of_like_rows(shapes, len(block[0]), size)
        if order is not None:
            given = [(each, column[order]) for each, column in given]
        results = []
        for rows in batches:
            result = function(
                **{n: t for each, column in given for n, t in each.tensors(column[rows]).items()}
            )
            wanted = result if plan.finish else [output.tensor for output in plan.outputs]
            results.append({name: result[name].numpy() for name in wanted})
            for name, values in results[-1].items():
                if len(values) != rows.stop - rows.start:
                    raise DataError(
                        f"The output {name!r} has {len(values)} results for {rows.stop - rows.start} rows."
                    )
        if plan.finish:
            results = [
                dict(plan.finish({name: np.concatenate([r[name] for r in results]) for name in results[0]}))
            ]
        made = [
            outputs.to_arrow([result[output.tensor] for result in results], output) for output in plan.outputs
        ]
        struct = pa.StructArray.from_arrays(made, [f"out{number}" for number in range(len(made))])
        return struct if order is None else struct.take(np.argsort(order))


def batch_size_for(row_bytes: int, inner_row_bytes: int) -> int:
    """Large enough to spread a call's cost, and small enough that a layer's output stays in the processor's cache."""
    return min(max(_BATCH_BYTES // max(4 * row_bytes, inner_row_bytes), 8), 4096)


def batches_of_like_rows(
    shapes: list[np.ndarray], rows: int, size: int
) -> tuple[np.ndarray | None, list[slice]]:
    """An order in which rows of one shape follow one another, and batches that have only one shape each."""
    order, ends = None, [rows]
    if shapes:
        order = np.lexsort(shapes)
        ends = [*(np.flatnonzero(np.diff(np.array(shapes)[:, order]).any(0)) + 1).tolist(), rows]
    groups = zip([0, *ends], ends, strict=False)
    return order, [
        slice(start, min(start + size, end)) for first, end in groups for start in range(first, end, size)
    ]
