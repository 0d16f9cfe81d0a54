"""A failure is a record, and both the root cause and the restart policy are functions of records."""

import pickle
import re
import signal
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tfos_feed.errors import DataError

SETTLE = 1.5  # Seconds that a likely symptom waits for its cause to be reported.

Kind = Literal[
    "raised",  # `map_fun` raised.
    "complained",  # It put something on the error queue.
    "died",  # The worker's process ended.
    "lost",  # The supervisor, its executor or its host is gone.
    "early",  # A worker returned while another still needed it.
    "timeout",
    "data",
    "startup",
    "link",  # A feeder could not reach the cluster, or the nodes the driver.
    "spark",  # A Spark job failed.
    "stopped",  # The user stopped the cluster or the Spark context.
]
OF_A_WORKER: tuple[Kind, ...] = ("raised", "complained", "died", "early", "timeout", "data")


@dataclass(frozen=True)
class Failure:
    kind: Kind
    text: str
    node: str = ""
    traceback: str = ""
    classes: tuple[str, ...] = ()  # The exception's class and its bases, each with its module.
    pickled: bytes | None = field(default=None, repr=False)
    signal: int | None = None
    original: BaseException | None = None  # Only for what was raised on the driver.
    final: bool = False  # The user's own time limit has run out, so no restart is wanted.
    when: float = 0.0  # By the coordinator's clock, as hosts' clocks differ.

    def is_tensorflow(self, *names: str) -> bool:
        return any(f"tensorflow.python.framework.errors_impl.{name}Error" in self.classes for name in names)


def of_data(error: DataError, where: str = "", node: str = "", trace: str = "") -> Failure:
    """The error travels too, so that a front end can word its cure."""
    return Failure(
        "data", f"{error} {where}".rstrip(), node, trace, pickled=pickle.dumps(error) if error._cure else None
    )


def complaint(item: object) -> Failure:
    """What an item on the error queue means."""
    if isinstance(item, Failure):
        return item
    if isinstance(item, BaseException):
        trace = "".join(traceback.format_exception(item))
        return Failure("complained", f"{type(item).__name__}: {item}", traceback=trace)
    return Failure("complained", str(item))


def is_symptom(failure: Failure) -> bool:
    """Whether this is what a failure elsewhere looks like from here."""
    if failure.kind == "raised":
        return (
            failure.is_tensorflow("Unavailable", "Aborted", "Cancelled", "DeadlineExceeded")
            or (failure.is_tensorflow("Op") and bool(_FROM_A_PEER.search(failure.text)))
            or "builtins.ConnectionError" in failure.classes
        )
    # TensorFlow's coordination agent aborts its process when the chief has gone.
    return failure.kind in ("link", "spark") or failure.signal == signal.SIGABRT


def root_cause(failures: Sequence[Failure], now: float) -> Failure | None:
    """The failure to report, or None while a better one may still come."""
    ordered = sorted(failures, key=lambda failure: failure.when)
    cause = next((failure for failure in ordered if not is_symptom(failure)), None)
    if cause or not ordered or now - ordered[0].when < SETTLE:
        return cause
    # A worker's own trouble explains a failed job better than the job does.
    return min(ordered, key=lambda failure: {"spark": 2, "link": 1}.get(failure.kind, 0))


_FROM_A_PEER = re.compile(r"collective ops is aborted|coordination ?service", re.IGNORECASE)
_LASTING = re.compile(
    r"\bnans?\b|\binf values|\binfinit[ey]|not finite|compilation (fail|error)|failed to compile"
    r"|unsupported operations when trying to compile|incompatible shapes?|shapes? mismatch"
    r"|shapes? .{0,80}(incompatible|must (be equal|match))|size-incompatible|dimensions must be equal",
    re.IGNORECASE,
)
_UNINITIALISED = re.compile(r"uninitiali[sz]ed|not (been )?initiali[sz]ed", re.IGNORECASE)


def may_pass(failure: Failure) -> bool:
    """The restart policy: whether the same job could succeed if it were tried again."""
    if failure.kind != "raised":
        return failure.kind in ("died", "lost", "timeout", "link")
    if "tfos_feed._core.checkpoint.StorageError" in failure.classes:
        return True
    # TensorFlow quotes the Python source that made an op, and words in there mean nothing.
    message = "\n".join(line for line in failure.text.splitlines() if not line.startswith("  "))
    if _LASTING.search(message):
        return False
    return (
        "builtins.ConnectionError" in failure.classes
        or failure.is_tensorflow(
            "Aborted", "Unavailable", "DeadlineExceeded", "Cancelled", "DataLoss", "FailedPrecondition"
        )
        or (failure.is_tensorflow("InvalidArgument") and bool(_UNINITIALISED.search(message)))
        or (failure.is_tensorflow("OutOfRange") and failure.node.startswith("evaluator:"))
    )


WHY_LOST = (
    "Most often its container was killed for its memory (OOMKilled, on Kubernetes): raise "
    "spark.executor.memoryOverhead. Otherwise it was pre-empted, or its host is down."
)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before map_fun returned."
    names = {int(each): each.name for each in signal.Signals}
    text = f"was killed by {names.get(-code, 'a signal')} (signal {-code})."
    if -code == signal.SIGKILL:
        text += (
            " That is most often the memory limit of the host or container. The worker is a process beside"
            " the executor's JVM: raise spark.executor.memoryOverhead."
        )
    return text


def describe_memory_limit(nbytes: int) -> str:
    return (
        f"The worker's address space is limited to {nbytes >> 20:,} MiB. If spark.executor.pyspark.memory "
        "is set, that is where the limit comes from: unset it, and use spark.executor.memoryOverhead."
    )
