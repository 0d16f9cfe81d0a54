"""The errors that a cluster raises. All of them can be pickled."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfos_feed._core.advice import Caller, Cure


class ClusterError(Exception):
    """The base class. `retryable` is the restart policy's verdict: whether another try may pass."""

    retryable: bool = False


class StartupError(ClusterError):
    """The nodes did not all start."""


class WorkerError(ClusterError):
    """`map_fun` raised. The original exception is the `__cause__`, where it can be rebuilt."""

    def __init__(self, message: str, node: str = "", remote_traceback: str = "") -> None:
        super().__init__(message)
        self.node = node
        self.remote_traceback = remote_traceback


class WorkerDiedError(WorkerError):
    """The worker's process, node or host is gone."""

    retryable = True


class FeedTimeoutError(ClusterError):
    """No progress for `feed_timeout` while rows were on offer, or `shutdown` ran out of time."""

    retryable = True


class DataError(ClusterError):
    """The rows cannot be fed, or the results do not match them."""

    def __init__(self, problem: str = "", cure: "Cure | None" = None) -> None:
        super().__init__(f"{problem} {cure.worded('feed')}" if cure else problem)
        self._problem, self._cure = problem, cure

    def _worded_for(self, caller: "Caller") -> "DataError":
        """The same, with its cure as that front end's users would write it."""
        return DataError(f"{self._problem} {self._cure.worded(caller)}") if self._cure else self
