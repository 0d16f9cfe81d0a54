"""The `Engine` of a SparkContext."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tfos_feed._spark.classic import attributes, context, sources, streams, yarn
from tfos_feed._spark.classic.executors import ClassicExecutors
from tfos_feed._spark.classic.files import HadoopStorage
from tfos_feed._spark.classic.jobs import ClassicJobs, raised_in_a_task
from tfos_feed._spark.engine import Deployment, DriverHosts, Engine, Executors, Jobs, Tasks
from tfos_feed._spark.inputs import Rows, Stream
from tfos_feed.errors import DataError

if TYPE_CHECKING:
    from pyspark import RDD, Broadcast
    from pyspark.sql import Column, DataFrame, SparkSession

_SPLIT_BYTES = 128 << 20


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

    @property
    def application(self) -> object:
        return self._sc

    @functools.cached_property
    def deployment(self) -> Deployment:
        return context.deployment(self._sc, self._session)

    @functools.cached_property
    def jobs(self) -> Jobs:
        return ClassicJobs(self._sc)

    @functools.cached_property
    def executors(self) -> Executors:
        return ClassicExecutors(self._sc)

    @functools.cached_property
    def storage(self) -> HadoopStorage:
        return HadoopStorage(self._sc, self._session)

    def driver_hosts(self) -> DriverHosts:
        return context.driver_hosts(self._sc)

    def tasks(
        self, count: int, function: Callable[[Any], Iterable[Any]], keep_executors: bool = False
    ) -> Tasks:
        rdd = self._sc.parallelize(range(count), count).mapPartitions(function)
        # Spark does not release an executor that holds a cached block.
        return _Tasks(rdd.persist() if keep_executors and self.deployment.is_dynamic else rdd)

    def broadcast(self, value: object) -> Broadcast[Any]:
        return self._sc.broadcast(value)

    def take_broadcasts(self) -> dict[int, Broadcast[Any]]:
        found = {each._jbroadcast.id(): each for each in self._sc._pickled_broadcast_vars}
        self._sc._pickled_broadcast_vars.clear()
        return found

    def files_folder(self) -> str | None:
        from pyspark import SparkFiles

        return SparkFiles.getRootDirectory()

    def on_exit(self) -> Callable[[BaseException], None]:
        has_a_master = self._sc.master == "yarn" and context.driver_is_in_a_container(self._sc)
        return functools.partial(yarn.fail_the_attempt, self._sc._jvm) if has_a_master else lambda error: None

    def rows(self, data: object, argument: str) -> Rows:
        return sources.of(data, argument)

    def stream(self, data: object, offsets_folder: str | None) -> Stream:
        return streams.of(data, offsets_folder)

    def matching_paths(self, patterns: str) -> list[str]:
        return self.storage.matches(patterns)

    def whole_files(self, paths: list[str], total_bytes: int) -> RDD[Any]:
        return self.storage.whole_files(
            paths, min(total_bytes // self._sc.defaultParallelism + 1, _SPLIT_BYTES)
        )

    def session(self) -> SparkSession:
        from pyspark.sql import SparkSession

        self._session = self._session or SparkSession.builder.getOrCreate()
        return self._session

    def column_at(self, frame: DataFrame, position: int) -> Column:
        return attributes.column_at(frame, position)

    def with_columns_as_before(self, frame: DataFrame, before: DataFrame) -> DataFrame:
        return attributes.as_before(frame, before)

    def data_error_in(self, error: Exception) -> DataError | None:
        message = raised_in_a_task(error, "tfos_feed.errors.DataError")
        return None if message is None else DataError(message)
