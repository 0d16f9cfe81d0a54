"""What `train` was given, as something that can be fed, counted and asked for its columns."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from tfos_feed._columns import schema, together
from tfos_feed._core.messages import RUN_PROPERTY, Form, Name, Route
from tfos_feed._driver.spark import attributes
from tfos_feed._driver.spark.jobs import Job


class MicroBatches(Protocol):
    saved: str | None  # The name of the last one that the checkpoint has trained on.

    def begin(self) -> int | None:
        """The next one's run, or None once the pass is closed."""

    def end(self, name: str) -> bool:
        """Its job has succeeded. False once the pass is closed."""

    def wait_until_had(self, gives_up: Callable[[], bool]) -> bool:
        """False if it must not be committed, as when a worker has left the pass before its end."""


@dataclass(frozen=True)
class FeedTask:
    route: Route
    form: Form
    run: int
    job: Job
    partitions_left: Callable[[int, int], list[int]]  # Of a run, given how many the input has.
    micro_batches: MicroBatches  # For a stream.


class Source(Protocol):
    def check(self, form: Form) -> None:
        """Raises DataError, with no job, if the form cannot be served."""

    def feed(self, task: FeedTask) -> None: ...

    def count(self) -> int: ...

    def columns(self) -> list[Name]: ...


class RDDSource:
    def __init__(self, rdd: Any) -> None:
        self._rdd = rdd

    def check(self, form: Form) -> None:
        """Only the rows themselves can tell."""

    def feed(self, task: FeedTask) -> None:
        from tfos_feed._feeder.training import feed_rows

        sc, count, feeder = (
            self._rdd.context,
            self._rdd.getNumPartitions(),
            partial(feed_rows, task.route, task.form),
        )
        sc.setLocalProperty(RUN_PROPERTY, str(task.run))
        if len(left := task.partitions_left(task.run, count)) == count:
            self._rdd.foreachPartition(feeder)
        else:
            sc.runJob(self._rdd, lambda rows: feeder(rows) or (), left)

    def count(self) -> int:
        return int(self._rdd.count())

    def columns(self) -> list[Name]:
        from tfos_feed._columns.from_rows import names_of

        return next(iter(self._rdd.map(names_of).take(1)), [])

    def scored(self, scorer: tuple[Route, str, float]) -> Any:
        from tfos_feed._feeder.inference import score_rows

        return self._rdd.mapPartitions(partial(score_rows, *scorer))


class FrameSource:
    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self._fields = list(frame.schema.fields)
        self._schema = schema.Schema(self._fields)
        self._planned: dict[tuple[Route, Form], Any] = {}

    def check(self, form: Form) -> None:
        if not form.as_rows:
            schema.picks(self._schema, form)

    def feed(self, task: FeedTask) -> None:
        from tfos_feed._feeder.training import feed_arrow

        if task.form.as_rows:
            return RDDSource(self._frame.rdd).feed(task)
        sc = self._frame.sparkSession.sparkContext
        sc.setLocalProperty(RUN_PROPERTY, str(task.run))
        key = task.route, task.form
        if key not in self._planned:
            picks = schema.picks(self._schema, task.form)
            frame, groups = _grouped(_only(self._frame, picks))
            feeder = partial(feed_arrow, *key, [pick.name for pick in picks], groups)
            # One planned RDD serves every pass, so that a shuffle upstream runs once.
            self._planned[key] = frame.mapInArrow(feeder, "none int")._jdf.rdd()
        planned = self._planned[key]
        if len(left := task.partitions_left(task.run, count := planned.getNumPartitions())) == count:
            planned.count()
        else:
            numbers = sc._gateway.new_array(sc._jvm.int, len(left))
            numbers[:] = left
            planned.toJavaRDD().collectPartitions(numbers)

    def count(self) -> int:
        return int(self._frame.count())

    def columns(self) -> list[Name]:
        return [field.name for field in self._fields]

    def scored(self, scorer: tuple[Route, str, float]) -> Any:
        """All columns go as Arrow, since it is not known yet how the workers will read them."""
        from pyspark.sql.functions import udf

        from tfos_feed._columns.tables import Heading
        from tfos_feed._feeder.inference import open_results, score_arrow

        if not self._fields:
            return RDDSource(self._frame.rdd).scored(scorer)
        pickled = udf(lambda value: pickle.dumps(value), "binary", useArrow=False)
        columns = [
            (pickled(_column(n)) if schema.unsupported(field.dataType) else _column(n)).alias(f"p{n}")
            for n, field in enumerate(self._fields)
        ]
        heading = Heading(self._fields, _binary_type(self._frame.sparkSession))
        scoring = partial(score_arrow, *scorer, heading)
        return (
            _plainly_named(self._frame)
            .select(columns)
            .mapInArrow(scoring, "results binary")
            .rdd.flatMap(open_results)
        )


def fail_a_task(sc: Any, cause: str) -> None:
    from tfos_feed._feeder.training import fail_with

    sc.parallelize([cause], 1).foreach(fail_with)


def _binary_type(session: Any) -> type:
    setting = "spark.sql.execution.pyspark.binaryAsBytes"  # From Spark 4.1 on.
    return bytes if session.conf.isModifiable(setting) and session.conf.get(setting) == "true" else bytearray


def _plainly_named(frame: Any) -> Any:
    """`mapInArrow` cannot resolve dotted or doubled names."""
    return frame.toDF(*(f"c{position}" for position in range(len(frame.columns))))


def _column(position: int) -> Any:
    from pyspark.sql.functions import col

    return col(f"c{position}")


def picked(frame: Any, picks: Sequence[schema.Pick]) -> tuple[Any, list[Any]]:
    """The rows under plain names, and what is picked as columns of those."""
    columns = [_inside(_column(pick.position), pick.steps).alias(f"p{n}") for n, pick in enumerate(picks)]
    return _plainly_named(frame), columns


def picked_in_place(frame: Any, picks: Sequence[schema.Pick]) -> list[Any]:
    """What is picked, as columns of `frame` itself."""
    columns = (_inside(attributes.column_at(frame, pick.position), pick.steps) for pick in picks)
    return [column.alias(f"p{number}") for number, column in enumerate(columns)]


def _only(frame: Any, picks: Sequence[schema.Pick]) -> Any:
    """Under their own names where those will do, since renaming makes Spark copy every row."""
    names = frame.columns
    own = [names[pick.position] for pick in picks if not pick.steps]
    are_plain = all(map(str.isidentifier, names)) and len(set(map(str.lower, names))) == len(names)
    if are_plain and len(set(own)) == len(picks):
        return frame if own == names else frame.select(own)
    frame, columns = picked(frame, picks)
    return frame.select(columns)


def _grouped(frame: Any) -> tuple[Any, together.Groups | None]:
    import pyspark

    groups = together.groups([field.dataType.typeName() for field in frame.schema])
    if groups is None or pyspark.__version__.startswith("3."):
        return frame, None
    return frame.selectExpr(together.expressions(frame.columns, groups)), groups


def _inside(column: Any, steps: tuple[schema.Step, ...]) -> Any:
    from pyspark.sql.functions import transform

    if not steps:
        return column
    (way, name), rest = steps[0], steps[1:]
    if way == "each":
        return transform(column, lambda item: _inside(item, rest))
    return _inside(column.getField(name) if way == "field" else column[name], rest)


def of(data: Any, argument: str) -> RDDSource | FrameSource:
    from pyspark import RDD
    from pyspark.sql import DataFrame

    if isinstance(data, RDD):
        return RDDSource(data)
    if isinstance(data, DataFrame) and not data.isStreaming:
        return FrameSource(data)
    raise TypeError(f"{argument} must be an RDD or a DataFrame that is no stream, not {type(data).__name__}.")
