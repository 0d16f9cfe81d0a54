"""What `train` was given, as something that can be fed, counted and asked for its columns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from tfos_feed._core.messages import RUN_PROPERTY, Form, Name, Route
from tfos_feed._driver.spark.jobs import Job
from tfos_feed.errors import DataError


@dataclass(frozen=True)
class FeedTask:
    route: Route
    form: Form
    run: int
    job: Job
    partitions_left: Callable[[int, int], list[int]]  # Of a run, given how many the input has.
    next_run: Callable[[], int | None]  # For a stream's next micro-batch; None once the pass is closed.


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


class FrameSource:
    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self._fields = list(frame.schema.fields)
        self._planned: dict[tuple[Route, Form], Any] = {}

    def check(self, form: Form) -> None:
        if not form.as_rows:
            for position in self._positions(form):
                field = self._fields[position]
                if problem := unsupported(field.dataType):
                    raise DataError(
                        f"Column {field.name!r} is of type {field.dataType.simpleString()}, and {problem} cannot "
                        "be put into an array. Convert it in Spark, leave it out with columns=, or use next_batch."
                    )

    def feed(self, task: FeedTask) -> None:
        from tfos_feed._feeder.training import feed_arrow

        if task.form.as_rows:
            return RDDSource(self._frame.rdd).feed(task)
        sc = self._frame.sparkSession.sparkContext
        sc.setLocalProperty(RUN_PROPERTY, str(task.run))
        key = task.route, task.form
        if key not in self._planned:
            positions = self._positions(task.form)
            names = [self._fields[position].name for position in positions]
            feeding = by_position(self._frame, positions).mapInArrow(
                partial(feed_arrow, *key, names), "none int"
            )
            # One planned RDD serves every pass, so that a shuffle upstream runs once.
            self._planned[key] = feeding._jdf.rdd()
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

    def _positions(self, form: Form) -> list[int]:
        names = self.columns()
        wanted = names if form.columns is None else form.columns
        if not wanted:
            raise DataError("The DataFrame has no columns.")
        for name in wanted:
            if name not in names:
                raise DataError(f"There is no column {name!r}. The DataFrame's columns are {names}.")
            if names.count(name) > 1:
                raise DataError(f"The DataFrame has {names.count(name)} columns named {name!r}. Rename them.")
        return [names.index(name) for name in wanted]


def by_position(frame: Any, positions: list[int]) -> Any:
    """Selects columns under plain names, as `mapInArrow` cannot resolve dotted or doubled ones."""
    plain = [f"c{position}" for position in range(len(frame.columns))]
    return frame.toDF(*plain).select([plain[position] for position in positions])


_SUPPORTED = {
    "boolean", "byte", "short", "integer", "long", "float", "double", "decimal", "string", "char", "varchar",
    "binary", "date", "timestamp", "timestamp_ntz", "daytimeinterval", "vectorudt",
}  # fmt: skip


def unsupported(kind: Any) -> str | None:
    """The part of a Spark type that has no NumPy form, if there is one."""
    if kind.typeName() == "array":
        return unsupported(kind.elementType)
    if kind.typeName() == "struct" and kind.fields:
        return next(filter(None, (unsupported(field.dataType) for field in kind.fields)), None)
    return None if kind.typeName() in _SUPPORTED else str(kind.simpleString())


def of(data: Any, argument: str) -> Source:
    from pyspark import RDD
    from pyspark.sql import DataFrame

    if isinstance(data, RDD):
        return RDDSource(data)
    if isinstance(data, DataFrame) and not data.isStreaming:
        return FrameSource(data)
    raise TypeError(f"{argument} must be an RDD or a DataFrame that is no stream, not {type(data).__name__}.")
