"""A stream as one endless pass: each micro-batch is a run, and Spark waits while the queues are full."""

import dataclasses
import threading
from typing import Any

from tfos_feed._core.messages import BEAT, Form, Name
from tfos_feed._driver.spark import sources
from tfos_feed._driver.spark.sources import FeedTask, FrameSource
from tfos_feed.errors import DataError


def is_stream(data: Any) -> bool:
    return getattr(data, "isStreaming", False) is True or hasattr(data, "foreachRDD")


class StreamSource:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._frame = None if hasattr(stream, "foreachRDD") else FrameSource(stream)
        self._changed = threading.Condition()
        self._batch: Any = None
        self._over = False
        if self._frame is None:
            # A DStream takes outputs only before its context starts.
            stream.foreachRDD(lambda rdd: self._hand_over(rdd))

    def __getstate__(self) -> None:
        raise TypeError("a DStream that feeds a cluster cannot be checkpointed")

    def check(self, form: Form) -> None:
        if form.purpose == "adapt":
            raise DataError("feed.adapt needs all rows, and a stream has no end.")
        if self._frame:
            self._frame.check(form)

    def count(self) -> int:
        raise DataError("A stream has no number of rows or steps.")

    def columns(self) -> list[Name]:
        if self._frame is None:
            raise DataError("A DStream's columns are not known. Look at a batch.")
        return self._frame.columns()

    def feed(self, task: FeedTask) -> None:
        query = None
        if self._frame:
            query = self._stream.writeStream.foreachBatch(lambda batch, _: self._hand_over(batch)).start()
        try:
            while not (task.job.cancelled.is_set() or self._over or (query and not query.isActive)):
                with self._changed:
                    self._changed.wait_for(lambda: self._batch is not None, BEAT)
                if self._batch is not None and (run := task.next_run()):
                    sources.of(self._batch, "A micro-batch").feed(dataclasses.replace(task, run=run))
                    self._take_back()
            if query and query.exception():
                raise query.exception()
        finally:
            if query:
                self.end()
                query.stop()

    def end(self) -> None:
        with self._changed:
            self._over = True
            self._changed.notify_all()

    def _hand_over(self, batch: Any) -> None:
        """Spark's streaming thread waits here until the batch has been fed."""
        with self._changed:
            self._batch = batch
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._batch is None or self._over)

    def _take_back(self) -> None:
        with self._changed:
            self._batch = None
            self._changed.notify_all()
