"""The `Engine` of a SparkContext."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from tfos_feed._spark import ports
from tfos_feed._spark.classic import attributes, context, sources, streams, yarn
from tfos_feed._spark.classic.executors import ClassicExecutors
from tfos_feed._spark.classic.files import BinaryFiles, ClassicStorage
from tfos_feed._spark.classic.jobs import ClassicJobs
from tfos_feed._spark.engine import Deployment, Engine, Executors, Jobs, Shared, Tasks, WholeFiles
from tfos_feed._spark.files import Storage
from tfos_feed._spark.inputs import Rows, Stream

if TYPE_CHECKING:
    from pyspark import RDD, Broadcast
    from pyspark.sql import Column, DataFrame, Row, SparkSession

T = TypeVar("T")


class _Tasks(Tasks):
    def __init__(self, rdd: RDD[Any]) -> None:
        self._rdd = rdd

    def run(self) -> list[Any]:
        return list(self._rdd.collect())

    def release(self) -> None:
        if self._rdd.is_cached:
            with contextlib.suppress(Exception):  # The context may have stopped, and its blocks with it.
                self._rdd.unpersist()


class ClassicEngine(Engine):
    def __init__(self, sc: object) -> None:
        """`sc` is a SparkContext or a SparkSession."""
        self._sc, self._session = context.context_of(sc), context.session_of(sc)
        self._settings = context.settings_of(self._sc)

    @property
    def application(self) -> object:
        return self._sc

    @functools.cached_property
    def deployment(self) -> Deployment:
        return self._settings.deployment(dict(self._sc.environment))

    @functools.cached_property
    def jobs(self) -> Jobs:
        return ClassicJobs(self._sc)

    @functools.cached_property
    def executors(self) -> Executors:
        return ClassicExecutors(self._sc)

    @functools.cached_property
    def storage(self) -> Storage:
        return ClassicStorage(self._sc, self._session)

    def open_port(self, keep_warm: float = 0) -> ports.Port:
        return ports.on_sparks_driver(self._settings, ports.Wish.from_environment())

    def tasks(
        self, count: int, function: Callable[[Any], Iterable[Any]], keep_executors: bool = False
    ) -> Tasks:
        rdd = self._sc.parallelize(range(count), count).mapPartitions(function)
        # Spark does not release an executor that holds a cached block.
        return _Tasks(rdd.persist() if keep_executors and self.deployment.is_dynamic else rdd)

    def broadcast(self, value: object) -> Shared:
        return self._sc.broadcast(value)

    def take_broadcasts(self) -> dict[int, Broadcast[Any]]:
        found = {each._jbroadcast.id(): each for each in self._sc._pickled_broadcast_vars}
        self._sc._pickled_broadcast_vars.clear()
        return found

    def files_folder(self) -> str | None:
        from pyspark import SparkFiles

        return SparkFiles.getRootDirectory()

    def on_exit(self) -> Callable[[BaseException], None]:
        has_a_master = self._sc.master == "yarn" and self._settings.driver_is_in_a_container
        return functools.partial(yarn.fail_the_attempt, self._sc._jvm) if has_a_master else lambda error: None

    def rows(self, data: object, argument: str) -> Rows:
        return sources.of(data, argument)

    def stream(self, data: object, offsets_folder: str | None) -> Stream:
        return streams.of(data, offsets_folder)

    def collect_partitions(
        self, frame: DataFrame, function: Callable[[int, Iterable[Row]], Iterable[T]]
    ) -> list[T]:
        return frame.rdd.mapPartitionsWithIndex(function).collect()

    def whole_files(self, paths: list[str], total_bytes: int) -> WholeFiles:
        return BinaryFiles(self.session(), paths, total_bytes)

    def session(self) -> SparkSession:
        from pyspark.sql import SparkSession

        self._session = self._session or SparkSession.builder.getOrCreate()
        return self._session

    def columns_at(self, frame: DataFrame, positions: Iterable[int]) -> list[Column]:
        return attributes.columns_at(frame, positions)

    def with_columns_as_before(self, frame: DataFrame, before: DataFrame) -> DataFrame:
        return attributes.as_before(frame, before)
