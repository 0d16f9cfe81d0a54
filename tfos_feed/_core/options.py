"""Arguments, checked once, before anything starts."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tfos_feed._core import placement
from tfos_feed._core.messages import Role

QUEUE_BYTES = 64 << 20
_CHUNK_BYTES = 30 << 20  # From 32 MiB on, glibc takes fresh pages for each.
MAX_ROW_BYTES = 256 << 20


class _DefaultNumber(int):
    """A default that can be told from the same value, given."""


class _DefaultText(str):
    pass


NO_SHUFFLE = _DefaultNumber(0)  # Unless `fit` asks for one.
GLOBAL_BATCH_NORM = _DefaultText("global")  # Unless an earlier call has asked for the other.


def spill_bytes(queue_bytes: int) -> int:
    """How much of a node's disk the passes that give way may fill."""
    return max(256 * queue_bytes, 1 << 30)


class InputMode:
    """Whether the workers read their own data, or Spark feeds them."""

    TENSORFLOW = 0
    SPARK = 1


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def seconds(name: str, value: Any, zero: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}.")
    if math.isnan(value) or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{name} must be a positive number of seconds, not {value}.")
    return float(value)


def optional_function(name: str, value: Any) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}.")


def batch_norm(value: Any) -> None:
    if value not in ("global", "local"):
        raise ValueError(f"batch_norm must be 'global' or 'local', not {value!r}.")


def heartbeat_timeout(environment: Mapping[str, str]) -> float:
    text = environment.get("TFOS_HEARTBEAT_TIMEOUT", "60")
    try:
        return max(seconds("TFOS_HEARTBEAT_TIMEOUT", float(text)), 1.0)
    except ValueError:
        raise ValueError(
            f"TFOS_HEARTBEAT_TIMEOUT must be a positive number of seconds, not {text!r}."
        ) from None


def port_setting(environment: Mapping[str, str], name: str) -> str | None:
    """Kubernetes sets NAME_PORT=tcp://... for every Service, and that is no setting of ours."""
    text = environment.get(name)
    return None if not text or "://" in text else text


def port_range(name: str, text: str | None) -> range:
    """Parses "7000" or "7000-7010". Nothing means any free port."""
    first, _, last = (text or "0").partition("-")
    try:
        ports = range(int(first), int(last or first) + 1)
    except ValueError:
        ports = range(0)
    if not ports or ports[-1] > 65535:
        raise ValueError(f"{name} must be a port or a range such as 7000-7010, not {text!r}.")
    return ports


@dataclass(frozen=True)
class ClusterOptions:
    num_executors: int
    num_ps: int = 0
    tensorboard: bool = False
    input_mode: int | None = None
    log_dir: str | None = None
    driver_ps_nodes: bool = False
    master_node: str | None = None
    reservation_timeout: float = 600
    queues: tuple[str, ...] = ("input", "output", "error")
    eval_node: bool = False
    release_port: bool = True
    queue_bytes: int = QUEUE_BYTES
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    max_restarts: int = 0
    retry_on: Callable[[BaseException], bool] | None = None
    before_restart: Callable[[BaseException], object] | None = None
    checkpoint_dir: str | None = None
    resume: bool | None = None
    min_workers: int | None = None
    keep_warm: float = 0
    # For independent workers: the index of the first one here, and how many there are in all.
    part_of: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        whole("num_executors", self.num_executors, 1)
        whole("num_ps", self.num_ps, 0)
        whole("queue_bytes", self.queue_bytes, 1)
        whole("max_restarts", self.max_restarts, 0)
        seconds("reservation_timeout", self.reservation_timeout)
        seconds("keep_warm", self.keep_warm, zero=True)
        optional_function("retry_on", self.retry_on)
        optional_function("before_restart", self.before_restart)
        if self.input_mode not in (None, InputMode.SPARK, InputMode.TENSORFLOW):
            raise ValueError(f"input_mode must be one of TFCluster.InputMode, not {self.input_mode!r}.")
        if not isinstance(self.master_node, str | None):
            raise TypeError(f"master_node must be a job name such as 'chief', not {self.master_node!r}.")
        if self.master_node in (*placement.ONLY_SERVES, "worker"):
            raise ValueError(f"master_node cannot be {self.master_node!r}: use 'chief'.")
        if self.num_executors <= self.num_ps + bool(self.eval_node):
            raise ValueError(
                f"num_executors={self.num_executors} leaves no worker beside {self.num_ps} ps and "
                f"{int(bool(self.eval_node))} evaluator nodes. It counts all nodes."
            )
        if self.min_workers is not None and whole("min_workers", self.min_workers, 1) > self.workers:
            raise ValueError(
                f"min_workers={self.min_workers} is more than the {self.workers} training workers."
            )
        if not all(isinstance(name, str) for name in self.queues):
            raise TypeError(f"queues must be names, not {self.queues!r}.")
        if not isinstance(self.env, Mapping):
            raise TypeError("env must be a dict of strings.")
        for name, value in self.env.items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise TypeError(f"env must map strings to strings, and its entry for {name!r} does not.")
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"env's entry for {name!r} cannot be an environment variable.")
        if self.resume not in (None, True, False):
            raise TypeError(f"resume must be True, False or None, not {self.resume!r}.")
        if self.resume and self.checkpoint_dir is None:
            raise ValueError("resume=True needs a checkpoint_dir.")

    @property
    def roles(self) -> list[Role]:
        if self.part_of:
            first = self.part_of[0]
            return [Role(first + rank, "worker", first + rank, rank) for rank in range(self.num_executors)]
        return placement.roles(self.num_executors, self.num_ps, self.master_node, bool(self.eval_node))

    @property
    def workers(self) -> int:
        return self.num_executors - self.num_ps - bool(self.eval_node)

    def workers_with_room_for(self, nodes: int) -> int:
        """How many a restart gets, if the executors have room for so many nodes."""
        others = self.num_executors - self.workers - self.num_ps * bool(self.driver_ps_nodes)
        return max(min(nodes - others, self.workers), self.min_workers or self.workers)

    @property
    def fed(self) -> bool:
        return self.input_mode != InputMode.TENSORFLOW

    @property
    def chunk_bytes(self) -> int:
        """A stripe should be worth its round trip, and a queue should hold several."""
        return min(_CHUNK_BYTES, self.workers * max(self.queue_bytes // 4, 1024))
