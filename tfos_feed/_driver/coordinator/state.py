"""What the parts of a coordinator share: one lock, the nodes, and the failures."""

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from tfos_feed._core.failures import Failure
from tfos_feed._core.messages import Address, NodeStatus, Offer, Order, Role, WorkerStatus
from tfos_feed._core.options import ClusterOptions


@dataclass
class Node:
    role: Role
    offer: Offer
    address: Address
    local: Address
    tf_port: int
    tb_port: int
    supervisor_pid: int
    last_beat: float = field(default_factory=time.monotonic)
    last_progress: float = field(default_factory=time.monotonic)
    last_status: float = 0.0
    orders: list[Order] = field(default_factory=list)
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


class Hub:
    def __init__(self, options: ClusterOptions, patience: float) -> None:
        self.options = options
        self.patience = patience
        self.changed = threading.Condition()
        self.nodes: dict[str, Node] = {}
        self.failures: list[Failure] = []
        self.cause: Failure | None = None
        self.closing = False  # No more `train` calls will come.
        self.ending = False  # The nodes are being stopped, so nothing that happens to them is news.
        self.ended = False

    @property
    def workers(self) -> list[Node]:
        """The training nodes, by rank."""
        training = [node for node in self.nodes.values() if node.role.rank is not None]
        return sorted(training, key=lambda node: node.role.executor_id)

    def fail(self, failure: Failure) -> None:
        with self.changed:
            if not self.ending:
                self.failures.append(dataclasses.replace(failure, when=time.monotonic()))
                self.changed.notify_all()

    def send(self, orders: Iterable[Order]) -> None:
        """Queues orders for the training nodes. Call with the lock held."""
        workers = self.workers
        for order in orders:
            for node in workers if order.rank is None else [workers[order.rank]]:
                node.orders.append(order)
            self.changed.notify_all()

    def tell(self, node: Node, name: str, *args: object) -> None:
        node.orders.append(Order(name, args))
        self.changed.notify_all()

    def wait(self, ready: Callable[[], object], seconds: float) -> bool:
        """Call with the lock held. Looks often, so `ready` may depend on what notifies nobody."""
        deadline = time.monotonic() + seconds
        while not ready() and (left := deadline - time.monotonic()) > 0:
            self.changed.wait(min(left, 0.1))
        return bool(ready())
