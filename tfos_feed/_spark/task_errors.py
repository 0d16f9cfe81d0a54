"""What a job's error means. Spark keeps only the text of what a task has raised."""

import contextlib
import re
from collections.abc import Iterator

from tfos_feed._core.failures import Failure
from tfos_feed.errors import DataError


def failure_of(error: Exception) -> Failure:
    if isinstance(error, DataError):
        return Failure("data", str(error))
    broken = _raised_in_a_task(error, "tfos_feed._wire.transport.LinkError")
    if broken is not None:
        return Failure("link", f"A feed task could not reach the cluster: {broken}.", original=error)
    return Failure("spark", "A Spark job failed.", original=error)


@contextlib.contextmanager
def data_errors_of_tasks() -> Iterator[None]:
    """Around a job. If it fails as a task has raised a DataError, that one is raised in place of Spark's error."""
    try:
        yield
    except Exception as error:
        message = _raised_in_a_task(error, "tfos_feed.errors.DataError")
        if message is None:
            raise
        raise DataError(message) from None


def _raised_in_a_task(error: Exception, kind: str) -> str | None:
    """The message of an exception of that class."""
    with contextlib.suppress(Exception):  # Py4J asks the JVM for the text, and that may be gone.
        found = re.search(rf"^{re.escape(kind)}: (.*)", str(error), re.MULTILINE)
        return found[1] if found else None
    return None
