"""A stream as one endless pass. Each micro-batch is a run, and Spark commits it once the workers have had its rows."""

import dataclasses
import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tfos_feed._core.messages import BEAT, ColumnSpec, Name
from tfos_feed._spark.classic import sources
from tfos_feed._spark.classic.sources import FrameSource
from tfos_feed._spark.inputs import FeedTask, Stream
from tfos_feed.errors import ClusterError, DataError

_LOOK_SECONDS = 0.05  # How often Spark's thread looks whether it has been interrupted.


def of(stream: Any, offsets_folder: str | None) -> "StreamSource":
    return DStreamSource(stream) if hasattr(stream, "foreachRDD") else QuerySource(stream, offsets_folder)


@dataclass
class _Handover:
    """Between Spark's streaming thread and the one that feeds."""

    changed: threading.Condition = field(default_factory=threading.Condition)
    batch: Any = None
    number: int = 0
    is_over: bool = False

    def offer(self, batch: Any, number: int) -> None:
        with self.changed:
            self.batch, self.number = batch, number
            self.changed.notify_all()

    def wait_for_batch(self) -> bool:
        with self.changed:
            return self.changed.wait_for(lambda: self.batch is not None, BEAT)

    def wait_until_had(self, seconds: float) -> bool:
        with self.changed:
            return self.changed.wait_for(lambda: self.batch is None, seconds)


class StreamSource(Stream):
    keeps_offsets = False

    def check(self, form: ColumnSpec) -> None:
        if form.purpose == "adapt":
            raise DataError("feed.adapt needs all rows, and a stream has no end.")

    def count(self) -> int:
        raise DataError("A stream has no number of rows or steps.")

    def columns(self) -> list[Name]:
        raise DataError("A DStream's columns are not known. Look at a batch.")

    def feed(self, task: FeedTask) -> None:
        raise NotImplementedError

    def end(self) -> None:
        """A query ends with its job."""


def _deliver(task: FeedTask, batch: Any, name: str, has_stopped: Callable[[], bool]) -> bool:
    """Whether the workers have had all its rows."""
    stream = task.micro_batches
    if (run := stream.begin()) is None:
        return False
    sources.of(batch, "A micro-batch").feed(dataclasses.replace(task, run=run))
    return stream.end(name) and stream.wait_until_had(has_stopped)


class QuerySource(StreamSource):
    """A streaming DataFrame. Each attempt of the cluster starts a query of its own."""

    def __init__(self, stream: Any, offsets_folder: str | None) -> None:
        self._stream, self._frame, self._offsets_folder = stream, FrameSource(stream), offsets_folder
        self.keeps_offsets = offsets_folder is not None

    def check(self, form: ColumnSpec) -> None:
        super().check(form)
        self._frame.check(form)

    def columns(self) -> list[Name]:
        return self._frame.columns()

    def feed(self, task: FeedTask) -> None:
        handover = _Handover()
        writer = self._stream.writeStream.foreachBatch(lambda *batch: self._hand_over(handover, *batch))
        if self._offsets_folder:
            writer = writer.option("checkpointLocation", self._offsets_folder)
        query = writer.start()
        try:
            while query.isActive and not task.cancelled.is_set():
                if not handover.wait_for_batch():
                    continue
                name = f"{query.id} {handover.number}"
                if name == task.micro_batches.saved:
                    # The run ended between the checkpoint and Spark's commit. A query with state has to compute it.
                    handover.batch.write.format("noop").mode("overwrite").save()
                elif not _deliver(task, handover.batch, name, lambda: not query.isActive):
                    break
                handover.offer(None, 0)
            if query.exception():
                raise query.exception()
        finally:
            handover.is_over = True
            query.stop()

    def _hand_over(self, handover: _Handover, batch: Any, number: int) -> None:
        """In Spark's streaming thread. To return is to commit, so a query that is stopped leaves by an exception."""
        handover.offer(batch, number)
        looks_after_the_end = itertools.count()
        while not handover.wait_until_had(_LOOK_SECONDS):
            batch.sparkSession._jvm.java.lang.Thread.sleep(
                0
            )  # `stop` interrupts the thread, and expects this error.
            # With PYSPARK_PIN_THREAD=false, that call is served by another thread.
            if handover.is_over and next(looks_after_the_end) * _LOOK_SECONDS > 1:
                raise ClusterError("The workers have ended, so this micro-batch is left for the next run.")


class DStreamSource(StreamSource):
    def __init__(self, stream: Any) -> None:
        self._handover = _Handover()
        # A DStream takes outputs only before its context starts.
        stream.foreachRDD(lambda rdd: self._hand_over(rdd))

    def __getstate__(self) -> None:
        raise TypeError("a DStream that feeds a cluster cannot be checkpointed")

    def feed(self, task: FeedTask) -> None:
        handover = self._handover
        for number in itertools.count():
            while not handover.wait_for_batch():
                if task.cancelled.is_set() or handover.is_over:
                    return
            if not _deliver(task, handover.batch, str(number), lambda: handover.is_over):
                return
            handover.offer(None, 0)

    def end(self) -> None:
        self._handover.is_over = True

    def _hand_over(self, batch: Any) -> None:
        self._handover.offer(batch, 0)
        while not (self._handover.wait_until_had(_LOOK_SECONDS) or self._handover.is_over):
            pass
