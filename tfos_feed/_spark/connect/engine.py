"""The `Engine` of a Spark Connect session."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from pyspark.sql import DataFrame, functions, types

from tfos_feed._spark import frames
from tfos_feed._spark.connect import shipping
from tfos_feed._spark.connect.files import AgentStorage, BinaryFiles
from tfos_feed._spark.connect.jobs import ConnectExecutors, ConnectJobs, ConnectTasks
from tfos_feed._spark.connect.relay import RelayedPort
from tfos_feed._spark.connect.sources import FrameSource
from tfos_feed._spark.engine import Deployment, Engine, Executors, Jobs, Shared, Tasks, WholeFiles
from tfos_feed._spark.files import Storage
from tfos_feed._spark.inputs import Rows, Stream
from tfos_feed._spark.ports import Port
from tfos_feed._spark.settings import Settings, under
from tfos_feed.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark import Broadcast
    from pyspark.sql import Column, Row, SparkSession

    from tfos_feed._columns.tables import Heading

T = TypeVar("T")


class ConnectEngine(Engine):
    def __init__(self, session: SparkSession) -> None:
        if session.client.is_closed:
            raise ValueError("The Spark session has been stopped.")
        self._session = session

    @functools.cached_property
    def _conf(self) -> dict[str, str]:
        return dict(self._session.conf.getAll)

    @property
    def application(self) -> object:
        """Each session has Python workers and files of its own, so they share nothing."""
        return self._session

    @functools.cached_property
    def deployment(self) -> Deployment:
        deployment = Settings(self._conf.get).deployment(under("spark.executorEnv.", self._conf))
        return dataclasses.replace(deployment, driver_can_host=False)

    @functools.cached_property
    def jobs(self) -> Jobs:
        return ConnectJobs(self._session)

    @functools.cached_property
    def executors(self) -> Executors:
        return ConnectExecutors(self._session, Settings(self._conf.get))

    @functools.cached_property
    def storage(self) -> Storage:
        return AgentStorage(self._session, self._conf)

    def open_port(self, keep_warm: float = 0) -> Port:
        return RelayedPort(self._session, self._conf, keep_warm)

    def tasks(
        self, count: int, function: Callable[[Any], Iterable[Any]], keep_executors: bool = False
    ) -> Tasks:
        return ConnectTasks(self._session, count, function, keep_executors and self.deployment.is_dynamic)

    def broadcast(self, value: object) -> Shared:
        return shipping.Artifact(self._session, value)

    def take_broadcasts(self) -> dict[int, Broadcast[Any]]:
        return {}

    def files_folder(self) -> str | None:
        return None

    def on_exit(self) -> Callable[[BaseException], None]:
        return lambda error: None

    def rows(self, data: object, argument: str) -> Rows:
        if not (
            isinstance(data, DataFrame) and hasattr(data.sparkSession, "is_stopped") and not data.isStreaming
        ):
            raise TypeError(
                f"Spark Connect has no RDDs, so {argument} must be a DataFrame of that session that is no stream, not "
                f"{type(data).__name__}. Make one with spark.createDataFrame(rows), and choose its columns with "
                "feed.dataset(batch_size, columns=...)."
            )
        if (
            data.sparkSession.client is not self._session.client
        ):  # Our jobs are cancelled through the session.
            raise ValueError(f"{argument} belongs to another session. Give TFCluster.run its `sparkSession`.")
        if not data.columns:
            raise DataError(f"{argument} has no columns.")
        return FrameSource(self._in_its_known_order(data))

    def stream(self, data: object, offsets_folder: str | None) -> Stream:
        raise TypeError(
            "A stream cannot be fed over Spark Connect. Write it to a table, and call train with a DataFrame of "
            "the new rows from time to time; or use a classic session."
        )

    def collect_partitions(
        self, frame: DataFrame, function: Callable[[int, Iterable[Row]], Iterable[T]]
    ) -> list[T]:
        columns, heading = frames.whole_rows(self._in_its_known_order(frame))
        return shipping.collect(columns, functools.partial(_with_rows, function, heading))

    def whole_files(self, paths: list[str], total_bytes: int) -> WholeFiles:
        return BinaryFiles(self._session, paths)

    def session(self) -> SparkSession:
        return self._session

    def columns_at(self, frame: DataFrame, positions: Iterable[int]) -> list[Column]:
        """By name where only one column has it, and else as a field of the whole row under plain names."""
        fields = frame.schema.fields
        counts = collections.Counter(field.name.lower() for field in fields)
        plain = [types.StructField(f"c{at}", field.dataType) for at, field in enumerate(fields)]
        row = functions.struct("*").cast(types.StructType(plain))

        def column(position: int) -> Column:
            name = fields[position].name
            if counts[name.lower()] > 1:
                return row.getField(f"c{position}")
            return functions.col(f"`{name.replace('`', '``')}`")

        return list(map(column, positions))

    def _in_its_known_order(self, frame: DataFrame) -> DataFrame:
        """We go by position, and the server looks a view up anew for each query. It may be another by then."""
        names = frame.columns
        if len({name.lower() for name in names}) < len(names):
            return frame.select("*")
        return frame.select(*self.columns_at(frame, range(len(names))))

    def with_columns_as_before(self, frame: DataFrame, before: DataFrame) -> DataFrame:
        """Only their names can be given back."""
        return frame.toDF(*before.columns, *frame.columns[len(before.columns) :])


def _with_rows(
    function: Callable[[int, Iterable[Row]], Iterable[T]], heading: Heading, batches: Iterable[pa.RecordBatch]
) -> Iterable[T]:
    from pyspark import TaskContext

    from tfos_feed._columns.tables import rows_of

    task = TaskContext.get()
    assert task is not None
    return function(task.partitionId(), rows_of(heading, batches))
