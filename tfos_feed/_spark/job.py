"""One of our Spark jobs, in a thread of its own."""

import contextlib
import secrets
import threading
from collections.abc import Callable
from typing import Any

from tfos_feed._core.failures import Failure
from tfos_feed._spark.engine import Jobs, Scope
from tfos_feed._spark.task_errors import failure_of

# Feeders return at once when told to. Cancelling is for the tasks that have yet to start, and it is noisy.
GRACE_SECONDS = 0.3


class Job:
    def __init__(
        self,
        jobs: Jobs,
        scope: Scope,
        description: str,
        work: Callable[["Job"], Any],
        changed: threading.Condition,
    ) -> None:
        """`changed` is notified when it is done."""
        self._jobs, self._changed = jobs, changed
        self.tag = f"tfos_feed-{secrets.token_hex(8)}"
        self.cancelled = threading.Event()
        self.done = threading.Event()
        self.value: Any = None
        self.error: Exception | None = None
        self.error_text = ""
        self.failure: Failure | None = None  # What the error means.
        threading.Thread(
            target=self._run, args=(scope, description, work), name="tfos_feed job", daemon=True
        ).start()

    def cancel(self, grace: float = GRACE_SECONDS) -> None:
        if not self.cancelled.is_set():
            self.cancelled.set()
            if not self.done.is_set():
                threading.Thread(
                    target=self._cancel, args=(grace,), name="tfos_feed cancel", daemon=True
                ).start()

    def _run(self, scope: Scope, description: str, work: Callable[["Job"], Any]) -> None:
        try:
            with self._jobs.tagged(scope, self.tag, f"tfos_feed: {description}"):
                self.value = work(self)
        except Exception as error:
            self.error, self.failure = error, failure_of(error)
            with contextlib.suppress(Exception):  # Py4J asks the JVM for the text, and that may be gone.
                self.error_text = str(error)
        with self._changed:
            self.done.set()
            self._changed.notify_all()

    def _cancel(self, grace: float) -> None:
        # Again and again, as Spark may not have been given the job yet.
        while not self.done.wait(grace) and not self._jobs.is_stopped():
            self._jobs.cancel(self.tag)
            grace = GRACE_SECONDS
