"""What `train` and `inference` were given, as something that can be fed, counted and asked for its columns."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tfos_feed._core.messages import ColumnSpec, Name, Route

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame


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
    form: ColumnSpec
    pass_id: int
    run: int
    cancelled: threading.Event
    partitions_left: Callable[[int, int], list[int]]  # Of a run, given how many the input has.
    micro_batches: MicroBatches  # For a stream.
    kept: dict[str, Any]  # The source's own, from one run to the next until every partition has been fed.


class ScoringTask(NamedTuple):
    route: Route
    qname: str
    feed_timeout: float


class Source(Protocol):
    has_schema: bool = False  # Then `columns` takes no job.

    def check(self, form: ColumnSpec) -> None:
        """Raises DataError, with no job, if those columns cannot be served."""

    def feed(self, task: FeedTask) -> None:
        """Runs a feeder on each partition that is left."""

    def count(self) -> int: ...

    def columns(self) -> list[Name]: ...


class Rows(Source, Protocol):
    def scored(self, task: ScoringTask) -> RDD[Any] | DataFrame:
        """The workers' results: a lazy RDD, where the engine has those."""


class Stream(Source, Protocol):
    keeps_offsets: bool

    def end(self) -> None:
        """The cluster has ended, or the stream's context has."""


def is_stream(data: object) -> bool:
    # A DataFrame may take any name for that of a column, so it is the type that is asked.
    return getattr(data, "isStreaming", False) is True or hasattr(type(data), "foreachRDD")
