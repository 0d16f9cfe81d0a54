"""`transform` on the driver: checks the names against the model, and plans the scoring."""

from __future__ import annotations

import contextlib
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions, types

from tfos_feed._columns import schema
from tfos_feed._columns.request import ColumnChoice, Request
from tfos_feed._core import advice, nest
from tfos_feed._core.nest import Path
from tfos_feed._core.signature import ONLY_INPUT, Output, Signature, Spec, bind, composed
from tfos_feed._ml.scoring import loading, task
from tfos_feed._ml.stages.shipping import Shipped
from tfos_feed._spark.columns import inside, picked
from tfos_feed._spark.engines import engine_of
from tfos_feed.errors import DataError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import DataType

COLUMN_OPTIONS = "fill_null", "dtypes", "pad", "truncate"

_TYPES = {
    "float16": types.FloatType(), "bfloat16": types.FloatType(), "float32": types.FloatType(),
    "float64": types.DoubleType(), "int8": types.ByteType(), "int16": types.ShortType(),
    "uint8": types.ShortType(), "int32": types.IntegerType(), "uint16": types.IntegerType(),
    "int64": types.LongType(), "uint32": types.LongType(), "bool": types.BooleanType(),
    "string": types.StringType(),
}  # fmt: skip
_AS_PREDICT_TAKES = {
    "string": "string",
    "binary": "string",
    "long": "int64",
    "integer": "int32",
    "boolean": "bool",
}


@dataclass(frozen=True)
class Transform:
    model: Shipped
    inputs: Mapping[str, Any]  # For each tensor a column, or a list of them to stack.
    batch_size: int | None  # None: by the rows' size, and `inner_row_bytes`.
    options: Mapping[str, Any]
    keep_inputs: bool
    # Then the inputs and options may also name what only training needs, such as the label.
    from_training: bool
    caller: advice.Caller = "TFModel"
    key: str | None = None
    tags: str | None = None
    outputs: Mapping[str, str] = field(default_factory=dict)  # For each tensor its column; empty for all.
    forms: Mapping[str, Any] = field(default_factory=dict)
    finish: Callable[..., Any] | None = None  # Makes the `outputs` of the model's own.
    fitted_outputs: tuple[str, ...] | None = None  # See `ModelRef`. Of these, one number a row is a double.
    inner_row_bytes: int = 0


@contextlib.contextmanager
def as_value_error(caller: advice.Caller) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise ValueError(str(error._worded_for(caller))) from None


def picks_of(
    frame: DataFrame | schema.Schema, columns: ColumnChoice, caller: advice.Caller, **options: Any
) -> list[schema.Pick]:
    """`frame` is a DataFrame, or for many calls its `Schema`."""
    fields = frame if isinstance(frame, schema.Schema) else schema.Schema(frame.schema.fields)
    with as_value_error(caller):
        return schema.picks(fields, Request(1, columns, **options).form("train"))


def score(frame: DataFrame, scoring: Transform) -> DataFrame:
    kinds = _kinds(frame, scoring)
    reference, signature = _describe(frame, scoring, kinds)
    columns, inputs = _bind(scoring, signature, kinds)
    options = _options(scoring, columns, inputs, kinds)
    picks = picks_of(frame, columns, scoring.caller, **options)
    names = list(frame.columns) if scoring.keep_inputs else []
    binary = {name for path, (name, _) in inputs.items() if _item(kinds[str(path[0])][path[1:]]) == "binary"}
    outputs = _outputs(scoring, signature, binary, names)
    kind = types.StructType()
    for number, output in enumerate(outputs.values()):
        kind.add(
            f"out{number}", _spark_type(output, None if scoring.finish else signature.outputs[output.tensor])
        )
    request = Request(scoring.batch_size or 1, columns, **options)
    plan = task.Plan(
        reference,
        request,
        [pick.name for pick in picks],
        inputs,
        list(outputs.values()),
        scoring.finish,
        scoring.caller,
        None if scoring.batch_size else scoring.inner_row_bytes,
    )
    struct = f"scores_{secrets.token_hex(8)}"
    scored = _with_results(frame, picks, scoring.keep_inputs, plan, types.StructField(struct, kind))
    results = []
    for number, (name, output) in enumerate(outputs.items()):
        column = functions.col(f"{struct}.out{number}")
        results.append((array_to_vector(column) if output.form == "vector" else column).alias(name))
    return scored.select("*", *results).drop(struct)


def _with_results(
    frame: DataFrame, picks: list[schema.Pick], keeps: bool, plan: task.Plan, results: Any
) -> DataFrame:
    """The columns that it `keeps` are the very ones of `frame`, as after Spark's own `transform`."""
    engine = engine_of(frame)
    # From Spark 4.1 on, the other columns need not come to Python.
    if keeps and hasattr(functions, "arrow_udf"):
        import pyarrow as pa

        def score(structs: Iterator[pa.Array]) -> Iterator[pa.Array]:
            return task.score_structs(plan, structs)

        # Spark reads the kind of UDF off these, and cannot look up a name that was imported in a function.
        score.__annotations__ = dict.fromkeys(["structs", "return"], Iterator[pa.Array])
        # Spark may copy a deterministic function into each place that uses its result.
        udf = functions.arrow_udf(score, results.dataType).asNondeterministic()  # type: ignore[call-overload]
        whole = engine.columns_at(frame, [pick.position for pick in picks])
        columns = (inside(column, pick.steps) for column, pick in zip(whole, picks, strict=True))
        struct = functions.struct(*(column.alias(f"p{number}") for number, column in enumerate(columns)))
        return frame.select("*", udf(struct).alias(results.name))
    plain, inputs = picked(frame, picks)
    kept = plain.schema.fields if keeps else []
    scored = plain.select(*(field.name for field in kept), *inputs).mapInArrow(
        partial(task.score_batches, plan),
        types.StructType([*kept, types.StructField("out", results.dataType)]),
    )
    scored = scored.withColumnRenamed("out", results.name)
    return engine.with_columns_as_before(scored, frame) if keeps else scored


def _kinds(frame: DataFrame, scoring: Transform) -> dict[str, dict[Path, DataType]]:
    """For each tensor the Spark types of its leaves: one, unless its column is a struct or a map."""
    found: dict[str, dict[Path, DataType]] = {}
    fields = schema.Schema(frame.schema.fields)
    for tensor, columns in scoring.inputs.items():
        try:
            picks = picks_of(fields, columns, scoring.caller)
        except ValueError:
            if not scoring.from_training:
                raise
            found[tensor] = {(): types.NullType()}  # It is missed later, if the model needs it.
        else:
            leaves = [leaf for pick in picks for leaf in schema.leaf_types(pick.kind)]
            found[tensor] = dict(leaves) if isinstance(columns, str) else _stacked(kind for _, kind in leaves)
    return found


def _stacked(kinds: Iterable[DataType]) -> dict[Path, DataType]:
    """The widest stands for all."""
    return {(): max(kinds, key=lambda kind: {"boolean": 0, "integer": 1, "long": 2}.get(_item(kind), 3))}


def _item(kind: DataType) -> str:
    return str(kind.typeName())


def _describe(
    frame: DataFrame, scoring: Transform, kinds: dict[str, dict[Path, DataType]]
) -> tuple[loading.ModelRef, Signature]:
    engine, model = engine_of(frame), scoring.model
    dtypes = tuple(
        (nest.dotted((tensor, *path)).removeprefix("."), _AS_PREDICT_TAKES.get(_item(kind), "float32"))
        for tensor, leaves in kinds.items()
        for path, kind in leaves.items()
        if model.is_keras
    )
    reference = loading.ModelRef(
        model.version,
        model.broadcast(engine),
        scoring.key,
        scoring.tags,
        model.loading,
        dtypes,
        engine.executors.gpus() if engine.deployment.gpus_per_executor else None,
        None if model.is_keras else scoring.fitted_outputs,
    )
    if reference not in model.signatures:
        # An executor looks, so that the driver needs no TensorFlow; it then has the model loaded already.
        [answer] = engine.tasks(1, partial(map, partial(loading.describe, reference))).run()
        if isinstance(answer, str):
            raise ValueError(f"The model in {model.place} {answer}")
        model.signatures[reference] = answer
    return reference, model.signatures[reference]


def _bind(
    scoring: Transform, signature: Signature, kinds: dict[str, dict[Path, DataType]]
) -> tuple[dict[str, Any], dict[Path, tuple[str, Spec]]]:
    columns = dict(scoring.inputs)
    for tensor, leaves in kinds.items():
        is_the_input = len(signature.inputs) == 1 and (tensor == ONLY_INPUT or signature.nameless)
        if () not in leaves and (
            is_the_input or tensor in signature.inputs or tensor in signature.input_aliases
        ):
            columns[tensor] = [columns[tensor]]  # Its fields, stacked.
            kinds[tensor] = _stacked(leaves.values())
    paths = [(tensor, *path) for tensor, leaves in kinds.items() for path in leaves]
    if (inputs := bind(signature, paths, scoring.from_training)) is None:
        raise ValueError(
            f"{'featuresCol' if scoring.caller == 'ml' else 'input_mapping'} names the tensors "
            f"{sorted(map(nest.dotted, paths))}. The model's inputs are {sorted(composed(signature.inputs, ()))}."
        )
    return {tensor: columns[tensor] for tensor in dict.fromkeys(str(path[0]) for path in inputs)}, inputs


def _options(
    scoring: Transform,
    columns: dict[str, Any],
    inputs: dict[Path, tuple[str, Spec]],
    kinds: dict[str, dict[Path, DataType]],
) -> dict[str, Any]:
    options = {name: scoring.options.get(name) for name in COLUMN_OPTIONS}
    read = {name for each in columns.values() for name in ([each] if isinstance(each, str) else each)}
    around = {prefix for name in read for prefix in _prefixes(name)}
    for name, option in options.items():
        if scoring.from_training and isinstance(option, Mapping):
            options[name] = {
                key: value
                for key, value in option.items()
                if str(key) in around or not read.isdisjoint(_prefixes(str(key)))
            }
    if options["dtypes"] is None or isinstance(options["dtypes"], Mapping):
        declared = {}
        for (tensor, *path), (_, spec) in inputs.items():
            if isinstance(column := columns[str(tensor)], str) and not path:
                if spec.sparse and _item(kinds[str(tensor)][()]) == "vectorudt":
                    declared[column] = "sparse"
                elif spec.ragged_rank:
                    declared[column] = "ragged"
        options["dtypes"] = declared | dict(options["dtypes"] or {})
    return options


def _prefixes(dotted: str) -> Iterator[str]:
    """For "a.b": "a" and "a.b"."""
    return itertools.accumulate(dotted.split("."), "{}.{}".format)


def _outputs(
    scoring: Transform, signature: Signature, binary_inputs: set[str], kept: list[str]
) -> dict[str, Output]:
    """By column."""

    def own_name(tensor: str, argument: str) -> str:
        name = (
            tensor if scoring.finish or tensor in signature.outputs else signature.output_aliases.get(tensor)
        )
        if name is None:
            raise ValueError(
                f"{argument} names the tensor {tensor!r}. The model's outputs are {sorted(signature.outputs)}."
            )
        return name

    forms: dict[str, Any] = {
        name: "binary" for name, source in signature.echoes.items() if source in binary_inputs
    }
    forms |= {own_name(tensor, f"{form}_outputs"): form for tensor, form in scoring.forms.items()}
    for name, spec in signature.outputs.items() if scoring.fitted_outputs else ():
        if spec.dtype != "string" and spec.shape and set(spec.shape[1:]) <= {1}:
            forms[name] = "scalar"
    outputs = {}
    for tensor, column in (scoring.outputs or {name: name for name in sorted(signature.outputs)}).items():
        if column in kept or column in outputs:
            raise ValueError(
                f"The result would have the column {column!r} twice. Give the output another name."
            )
        name = own_name(tensor, "output_mapping")
        outputs[column] = Output(name, forms.get(name, "plain"))
    return outputs


def _spark_type(output: Output, spec: Spec | None) -> DataType:
    if spec:
        about = f"The output {output.tensor!r}, a {spec.dtype} of shape {spec.shape},"
        if spec.dtype not in _TYPES or not spec.shape or spec.ragged_rank or spec.sparse:
            raise ValueError(f"{about} is not a value for each row that Spark can hold.")
        is_wide = output.form == "scalar" and not set(spec.shape[1:]) <= {1, None}
        if is_wide or (output.form != "plain" and (spec.dtype == "string") != (output.form == "binary")):
            raise ValueError(f"{about} cannot be among the {output.form} outputs.")
    if output.form in ("scalar", "vector"):
        return types.DoubleType() if output.form == "scalar" else types.ArrayType(types.DoubleType())
    assert spec and spec.shape
    kind: DataType = types.BinaryType() if output.form == "binary" else _TYPES[spec.dtype]
    for _ in spec.shape[1:]:
        kind = types.ArrayType(kind)
    return kind
