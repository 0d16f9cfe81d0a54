"""An RDD or a DataFrame, as the jobs that feed, count and score it."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tfos_feed._columns import schema, together
from tfos_feed._core.messages import RUN_PROPERTY, ColumnSpec, Name, Route
from tfos_feed._spark import columns as picking
from tfos_feed._spark.inputs import FeedTask, Rows, ScoringTask

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject
    from pyspark import RDD
    from pyspark.sql import DataFrame, SparkSession


class RDDSource(Rows):
    def __init__(self, rdd: RDD[Any]) -> None:
        self._rdd = rdd

    def check(self, form: ColumnSpec) -> None:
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

    def scored(self, task: ScoringTask) -> RDD[Any]:
        from tfos_feed._feeder.inference import score_rows

        return self._rdd.mapPartitions(partial(score_rows, *task))


class FrameSource(Rows):
    has_schema = True

    def __init__(self, frame: DataFrame) -> None:
        self._frame = frame
        self._fields = list(frame.schema.fields)
        self._schema = schema.Schema(self._fields)
        self._planned: dict[tuple[Route, ColumnSpec], JavaObject] = {}

    def check(self, form: ColumnSpec) -> None:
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
            assert sc._gateway is not None and sc._jvm is not None
            numbers = sc._gateway.new_array(sc._jvm.int, len(left))
            numbers[:] = left
            planned.toJavaRDD().collectPartitions(numbers)

    def count(self) -> int:
        return int(self._frame.count())

    def columns(self) -> list[Name]:
        return [field.name for field in self._fields]

    def scored(self, task: ScoringTask) -> RDD[Any]:
        """All columns go as Arrow, since it is not known yet how the workers will read them."""
        from pyspark.sql.functions import udf

        from tfos_feed._columns.tables import Heading
        from tfos_feed._feeder.inference import open_results, score_arrow

        if not self._fields:
            return RDDSource(self._frame.rdd).scored(task)
        pickled = udf(lambda value: pickle.dumps(value), "binary", useArrow=False)
        columns = [
            (
                pickled(picking.column_number(n))
                if schema.unsupported(field.dataType)
                else picking.column_number(n)
            ).alias(f"p{n}")
            for n, field in enumerate(self._fields)
        ]
        heading = Heading(self._fields, _binary_type(self._frame.sparkSession))
        scoring = partial(score_arrow, *task, heading)
        return (
            picking.plainly_named(self._frame)
            .select(columns)
            .mapInArrow(scoring, "results binary")
            .rdd.flatMap(open_results)
        )


def _binary_type(session: SparkSession) -> type:
    setting = "spark.sql.execution.pyspark.binaryAsBytes"  # From Spark 4.1 on.
    return bytes if session.conf.isModifiable(setting) and session.conf.get(setting) == "true" else bytearray


def _only(frame: DataFrame, picks: Sequence[schema.Pick]) -> DataFrame:
    """Under their own names where those will do, since renaming makes Spark copy every row."""
    names = frame.columns
    own = [names[pick.position] for pick in picks if not pick.steps]
    are_plain = all(map(str.isidentifier, names)) and len(set(map(str.lower, names))) == len(names)
    if are_plain and len(set(own)) == len(picks):
        return frame if own == names else frame.select(own)
    frame, columns = picking.picked(frame, picks)
    return frame.select(columns)


def _grouped(frame: DataFrame) -> tuple[DataFrame, together.Groups | None]:
    import pyspark

    groups = together.groups([field.dataType.typeName() for field in frame.schema])
    if groups is None or pyspark.__version__.startswith("3."):
        return frame, None
    return frame.selectExpr(together.expressions(frame.columns, groups)), groups


def of(data: object, argument: str) -> RDDSource | FrameSource:
    from pyspark import RDD
    from pyspark.sql import DataFrame

    if isinstance(data, RDD):
        return RDDSource(data)
    if isinstance(data, DataFrame) and not data.isStreaming:
        return FrameSource(data)
    raise TypeError(f"{argument} must be an RDD or a DataFrame that is no stream, not {type(data).__name__}.")
