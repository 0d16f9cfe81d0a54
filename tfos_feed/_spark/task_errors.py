"""What a job's error means. Spark keeps only the text of what a task has raised."""

import contextlib
import re

from tfos_feed._core.failures import Failure
from tfos_feed.errors import DataError


def failure_of(error: Exception) -> Failure:
    if isinstance(error, DataError):
        return Failure("data", str(error))
    broken = _raised_in_a_task(error, "tfos_feed._wire.transport.LinkError")
    if broken is not None:
        return Failure("link", f"A feed task could not reach the cluster: {broken}.", original=error)
    return Failure("spark", "A Spark job failed.", original=error)


def data_error_in(error: Exception) -> DataError | None:
    """The one that a task has raised, if that is why its job has failed."""
    message = _raised_in_a_task(error, "tfos_feed.errors.DataError")
    return None if message is None else DataError(message)


def _raised_in_a_task(error: Exception, kind: str) -> str | None:
    """The message of an exception of that class."""
    with contextlib.suppress(Exception):  # Py4J asks the JVM for the text, and that may be gone.
        found = re.search(rf"^{re.escape(kind)}: (.*)", str(error), re.MULTILINE)
        return found[1] if found else None
    return None
