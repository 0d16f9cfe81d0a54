"""Turns a root cause into the exception that the driver raises."""

import contextlib
import pickle
import sys
from collections.abc import Sequence

from tfos_feed import errors
from tfos_feed._core import failures
from tfos_feed._core.failures import Failure

_CLASSES: dict[str, type[errors.ClusterError]] = {
    "raised": errors.WorkerError,
    "complained": errors.WorkerError,
    "early": errors.WorkerError,
    "died": errors.WorkerDiedError,
    "lost": errors.WorkerDiedError,
    "timeout": errors.FeedTimeoutError,
    "data": errors.DataError,
    "startup": errors.StartupError,
}


def _text(failure: Failure) -> str:
    if failure.kind == "raised":
        return f"{failure.node} raised {failure.text}\n\n{failure.traceback.rstrip()}"
    if failure.kind == "complained":
        return f"{failure.node} put this on its error queue: {failure.text}\n\n{failure.traceback}".rstrip()
    return failure.text


def for_tasks(failure: Failure) -> str:
    """What a running Spark task fails with."""
    return f"{_CLASSES.get(failure.kind, errors.ClusterError).__name__}: {_text(failure)}"


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def to_error(cause: Failure, everything: Sequence[Failure]) -> BaseException:
    if cause.kind == "spark" and cause.original:
        return cause.original
    others = {f.node: f for f in reversed(everything) if f.node not in ("", cause.node)}
    later = "".join(f"\n  {node}: {f.text.partition(chr(10))[0][:200]}" for node, f in sorted(others.items()))
    text = _text(cause) + (f"\n\nSecondary errors in other nodes:{later}" if later else "")
    kind = _CLASSES.get(cause.kind, errors.ClusterError)
    error = kind(text, cause.node, cause.traceback) if issubclass(kind, errors.WorkerError) else kind(text)
    error.retryable = failures.may_pass(cause)
    error.__cause__ = cause.original or _rebuild(cause)
    return error


def _rebuild(failure: Failure) -> BaseException | None:
    # Importing TensorFlow just for its exception's class would hold the error up for seconds.
    if failure.pickled and ("tensorflow" in sys.modules or not failure.is_tensorflow("Op")):
        with contextlib.suppress(Exception):
            rebuilt = pickle.loads(failure.pickled)
            return rebuilt if isinstance(rebuilt, BaseException) else None
    return None
