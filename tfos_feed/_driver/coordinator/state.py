"""What the parts of a coordinator share: one lock and one clock, the stage, the nodes, and the failures."""

import dataclasses
import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from tfos_feed._core import commands
from tfos_feed._core.clock import Clock
from tfos_feed._core.commands import Command, Commands
from tfos_feed._core.failures import Failure
from tfos_feed._core.log import log
from tfos_feed._core.messages import Address, NodeStatus, Offer, Role, WorkerStatus
from tfos_feed._core.options import ClusterOptions
from tfos_feed._spark.job import Job


@dataclass
class Node:
    role: Role
    offer: Offer
    address: tuple[str, int]
    local: Address
    tf_port: int
    tb_port: int
    supervisor_pid: int
    last_beat: float
    last_progress: float
    last_status: float = 0.0
    commands: list[Command] = field(default_factory=list)
    status: NodeStatus = field(default_factory=NodeStatus)
    worker: WorkerStatus = field(default_factory=WorkerStatus)
    worker_pid: int | None = None
    stack: str | None = None
    result: bytes | None = None
    probed: bool = False
    loaded: bool = False
    returned: bool = False
    raised: bool = False
    let_go: bool = False
    gone: bool = False

    @property
    def name(self) -> str:
        return self.role.name

    @property
    def where(self) -> str:
        return f"{self.offer.host}, pid {self.worker_pid or self.supervisor_pid}"


class Stage(enum.IntEnum):
    """An attempt's life. It only moves on, and may skip stages."""

    STARTING = enum.auto()
    RUNNING = enum.auto()
    CLOSING = enum.auto()  # No more `train` calls will come.
    ENDING = enum.auto()  # The nodes are being stopped, so nothing that happens to them is news.
    ENDED = enum.auto()
    CLOSED = enum.auto()  # The user has had the outcome.


class State:
    """All but `fail` and `move_to` is used with the lock held."""

    def __init__(self, options: ClusterOptions, heartbeat_timeout: float) -> None:
        self.options = options
        self.heartbeat_timeout = heartbeat_timeout
        self.changed = threading.Condition()
        self.clock = Clock()
        self.stage = Stage.STARTING
        self.nodes: dict[str, Node] = {}
        self.failures: list[Failure] = []
        self.cause: Failure | None = None

    @property
    def ending(self) -> bool:
        return self.stage >= Stage.ENDING

    @property
    def ended(self) -> bool:
        return self.stage >= Stage.ENDED

    @property
    def workers(self) -> list[Node]:
        """The training nodes, by rank."""
        training = [node for node in self.nodes.values() if node.role.rank is not None]
        return sorted(training, key=lambda node: node.role.executor_id)

    def now(self) -> float:
        return self.clock.now()

    def move_to(self, stage: Stage) -> None:
        with self.changed:
            if stage > self.stage:
                log.debug("The cluster is %s.", stage.name.lower())
                self.stage = stage
                self.changed.notify_all()

    def fail(self, failure: Failure) -> None:
        with self.changed:
            if not self.ending:
                log.debug("%s reports a failure of the kind %r.", failure.node or "The driver", failure.kind)
                self.failures.append(dataclasses.replace(failure, when=self.now()))
                self.changed.notify_all()

    def record_outcome(self, job: Job) -> bool:
        """Records a finished job's error as the cluster's failure. Returns True if it had none."""
        if job.failure:
            self.fail(job.failure)
        return job.failure is None

    def tell(self, node: Node) -> Commands:
        return commands.written_to(lambda command: self._post(command, [node]))

    def tell_workers(self, rank: int | None = None) -> Commands:
        """The training nodes, or the one of that rank."""
        return commands.written_to(
            lambda command: self._post(command, self.workers if rank is None else [self.workers[rank]])
        )

    def _post(self, command: Command, nodes: list[Node]) -> None:
        for node in nodes:
            node.commands.append(command)
        self.changed.notify_all()

    def wait(self, ready: Callable[[], object], seconds: float) -> bool:
        """Looks often, so `ready` may depend on what notifies nobody."""
        deadline = self.now() + seconds
        while not ready() and (left := deadline - self.now()) > 0:
            self.changed.wait(min(left, 0.1))
        return bool(ready())
