"""Our Spark jobs. Each runs in a thread of its own, under a tag that no other job has."""

import contextlib
import secrets
import threading
from collections.abc import Callable
from typing import Any

from tfos_feed._driver.spark.pinning import own_jvm_thread

# Feeders return at once when told to. Cancelling is for the tasks that have yet to start, and it is noisy.
GRACE_SECONDS = 0.3


class Job:
    def __init__(
        self,
        sc: Any,
        properties: Any,
        description: str,
        work: Callable[["Job"], Any],
        changed: threading.Condition,
    ) -> None:
        """`properties` are the caller's: its scheduler pool and job group apply to our jobs too."""
        self._sc, self._changed = sc, changed
        self.tag = f"tfos_feed-{secrets.token_hex(8)}"
        self.cancelled = threading.Event()
        self.done = threading.Event()
        self.value: Any = None
        self.error: Exception | None = None
        self.error_text = ""
        threading.Thread(
            target=self._run, args=(properties, description, work), name="tfos_feed job", daemon=True
        ).start()

    def cancel(self, grace: float = GRACE_SECONDS) -> None:
        if not self.cancelled.is_set():
            self.cancelled.set()
            if self._sc and not self.done.is_set():
                threading.Thread(
                    target=self._cancel, args=(grace,), name="tfos_feed cancel", daemon=True
                ).start()

    def _run(self, properties: Any, description: str, work: Callable[["Job"], Any]) -> None:
        try:
            with own_jvm_thread(self._sc) if self._sc else contextlib.nullcontext():
                if self._sc:
                    self._sc._jsc.sc().setLocalProperties(properties.clone())
                    self._sc.addJobTag(self.tag)
                    self._sc.setJobDescription(f"tfos_feed: {description}")
                self.value = work(self)
        except Exception as error:
            self.error = error
            with contextlib.suppress(Exception):  # Py4J asks the JVM for the text, and that may be gone.
                self.error_text = str(error)
        with self._changed:
            self.done.set()
            self._changed.notify_all()

    def _cancel(self, grace: float) -> None:
        # Again and again, as Spark may not have been given the job yet.
        while not self.done.wait(grace) and self._sc._jsc is not None:
            with contextlib.suppress(Exception):  # The JVM may be going down.
                self._sc.cancelJobsWithTag(self.tag)
            grace = GRACE_SECONDS


def callers_properties(sc: Any) -> Any:
    return sc._jsc.sc().getLocalProperties().clone()
