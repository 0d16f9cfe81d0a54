"""All that the driver knows of Spark. `engines.py` picks the implementation for a session.

DataFrames are used through Spark's public API wherever they are needed. What takes a SparkContext or the JVM is here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from tfos_feed._spark.files import Storage
from tfos_feed._spark.inputs import Rows, Stream

if TYPE_CHECKING:
    from pyspark import Broadcast
    from pyspark.sql import Column, DataFrame, Row, SparkSession
    from pyspark.sql.types import StructType

    from tfos_feed._spark.ports import Port

T = TypeVar("T")
File = tuple[str, bytes]  # Its path and its content.
Scope = object  # A thread's scheduler pool and job group, which apply to the jobs that we start for it.


@dataclass(frozen=True)
class Deployment:
    """What Spark's settings say of the cluster."""

    is_on_one_host: bool
    has_one_jvm: bool
    is_dynamic: bool  # Executors come and go with the tasks that wait.
    allocation_ratio: float  # Of the executors that those tasks would fill, the share that Spark asks for.
    releases_cached_executors: bool
    executor_cores: int | None  # None where an executor has the whole host.
    gpus_per_executor: int  # These two are 0 where Spark does not hand GPUs out.
    gpus_per_task: int
    environment: Mapping[str, str] = field(repr=False)  # Of the executors.
    driver_can_host: bool = True  # Whether executors could reach a node on the driver's host.


class SlotUse(NamedTuple):
    starved_stages: set[int]  # Of anyone's jobs: they have tasks to run, and none is running.
    own_tasks: int  # That are running.
    is_a_guess: bool = False  # There may be no such stage.


class Jobs(Protocol):
    """How our jobs run. Each has a thread of its own, and a tag that no other job has."""

    def is_stopped(self) -> bool: ...

    def callers_scope(self) -> Scope: ...

    def tagged(self, scope: Scope, tag: str, description: str) -> contextlib.AbstractContextManager[None]:
        """Around a job, in its thread."""

    def cancel(self, tag: str) -> None: ...

    def slot_use(self, tag: str) -> SlotUse: ...

    def fail_a_task(self, cause: str) -> None:
        """Runs one that raises this."""


class Executors(Protocol):
    def live(self) -> int | None:
        """None where Spark does not tell."""

    def asked_for(self) -> int:
        """How many the application has asked for, or may ask for, as far as its settings tell."""

    def task_slots(self) -> int: ...

    def slots_each(self) -> int: ...

    def gpus(self) -> dict[str, tuple[str, ...]]:
        """The addresses that Spark has given each one, by its id."""


class Tasks(Protocol):
    def run(self) -> list[Any]:
        """All that they have yielded."""

    def release(self) -> None:
        """Spark may take their executors away again."""


class Shared(Protocol):
    """Sent to each executor once, however many tasks have this."""

    @property
    def value(self) -> Any: ...


class WholeFiles(Protocol):
    def collect(self, function: Callable[[File], T]) -> list[T]:
        """What it gives for each file, in a task."""

    def frame(self, rows: Callable[[File], Iterable[list[Any]]], schema: StructType) -> DataFrame: ...


class Engine(Protocol):
    @property
    def application(self) -> object:
        """The same for all sessions that share their executors."""

    @property
    def deployment(self) -> Deployment: ...

    @property
    def jobs(self) -> Jobs: ...

    @property
    def executors(self) -> Executors: ...

    @property
    def storage(self) -> Storage: ...

    # Starting nodes.

    def open_port(self, keep_warm: float = 0) -> Port:
        """Its lifeline, if it has one, lasts so many seconds longer than the port."""

    def tasks(
        self, count: int, function: Callable[[Any], Iterable[Any]], keep_executors: bool = False
    ) -> Tasks: ...

    def broadcast(self, value: object) -> Shared: ...

    def take_broadcasts(self) -> dict[int, Broadcast[Any]]:
        """Those that have been pickled since the last call, by id."""

    def files_folder(self) -> str | None:
        """Where the driver has the files that were shipped with the application."""

    def on_exit(self) -> Callable[[BaseException], None]:
        """A function that tells the cluster manager of the error that ends the driver, as the last thing."""

    # Rows.

    def rows(self, data: object, argument: str) -> Rows:
        """Raises TypeError, naming the argument, for what is no RDD or DataFrame."""

    def stream(self, data: object, offsets_folder: str | None) -> Stream: ...

    def collect_partitions(
        self, frame: DataFrame, function: Callable[[int, Iterable[Row]], Iterable[T]]
    ) -> list[T]:
        """All that it yields, given each partition's number and rows."""

    def whole_files(self, paths: list[str], total_bytes: int) -> WholeFiles:
        """These files, and those in these folders at any depth."""

    def session(self) -> SparkSession:
        """The one that was given, or else the one that `df.write` would most likely use."""

    def columns_at(self, frame: DataFrame, positions: Iterable[int]) -> list[Column]:
        """Whatever their names are, and however many columns share one."""

    def with_columns_as_before(self, frame: DataFrame, before: DataFrame) -> DataFrame:
        """`frame` starts with copies of the columns of `before`, which become those very columns again."""
