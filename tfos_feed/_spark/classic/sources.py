"""An RDD or a DataFrame, as the jobs that feed, count and score it."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from tfos_feed._core.messages import RUN_PROPERTY, ColumnSpec, Name, Route
from tfos_feed._spark import frames
from tfos_feed._spark.inputs import FeedTask, Rows, ScoringTask

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject
    from pyspark import RDD
    from pyspark.sql import DataFrame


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


class FrameSource(frames.Frame, Rows):
    def __init__(self, frame: DataFrame) -> None:
        super().__init__(frame)
        self._planned: dict[tuple[Route, ColumnSpec], JavaObject] = {}

    def feed(self, task: FeedTask) -> None:
        from tfos_feed._feeder.training import feed_arrow

        if task.form.as_rows:
            return RDDSource(self._frame.rdd).feed(task)
        sc = self._frame.sparkSession.sparkContext
        sc.setLocalProperty(RUN_PROPERTY, str(task.run))
        key = task.route, task.form
        if key not in self._planned:
            frame, names, groups = self._picked(task.form)
            feeder = partial(feed_arrow, *key, names, groups)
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

    def scored(self, task: ScoringTask) -> RDD[Any]:
        """All columns go as Arrow, since it is not known yet how the workers will read them."""
        from tfos_feed._feeder.inference import open_results, score_arrow

        if not self._fields:
            return RDDSource(self._frame.rdd).scored(task)
        frame, heading = frames.whole_rows(self._frame)
        scoring = partial(score_arrow, *task, heading)
        return frame.mapInArrow(scoring, "results binary").rdd.flatMap(open_results)


def of(data: object, argument: str) -> RDDSource | FrameSource:
    from pyspark import RDD
    from pyspark.sql import DataFrame

    if isinstance(data, RDD):
        return RDDSource(data)
    if isinstance(data, DataFrame) and not data.isStreaming:
        return FrameSource(data)
    raise TypeError(f"{argument} must be an RDD or a DataFrame that is no stream, not {type(data).__name__}.")
