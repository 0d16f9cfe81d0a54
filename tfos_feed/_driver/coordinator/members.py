"""The coordinator's dealings with nodes: admission, heartbeats, and how each worker ends."""

import time
from collections.abc import Callable
from typing import Any

from tfos_feed._core import placement
from tfos_feed._core.failures import Failure
from tfos_feed._core.messages import BEAT, Address, Briefing, NodeStatus, Offer, Order, Role
from tfos_feed._driver import console
from tfos_feed._driver.coordinator.state import Hub, Node
from tfos_feed._wire.rpc import Peer, remote

_REFUSAL_SECONDS = 1.0


class Members:
    def __init__(self, hub: Hub, brief: Callable[[Role], Briefing], on_return: Callable[[int], None]) -> None:
        self._hub, self._brief, self._on_return = hub, brief, on_return
        self.placed: dict[Role, Offer] = {}
        self.wanted: list[Role] = []  # The roles that launch tasks may take.
        self.executors = 1
        self.refusal = ""

    @remote
    def offer(self, peer: Peer, offer: Offer, role: Role | None) -> Role | None:
        hub = self._hub
        with hub.changed:
            verdict = role or placement.admit(offer, self.placed, self.wanted, self.executors)
            if isinstance(verdict, str) or hub.ending:
                # The task keeps its slot and its GPU for a moment, so that Spark offers others.
                hub.wait(lambda: all(each in self.placed for each in self.wanted), _REFUSAL_SECONDS)
                self.refusal = str(verdict)
                return None
            self.placed[verdict] = offer
            peer.on_close.callback(self._launch_over, verdict)
            hub.changed.notify_all()
            return verdict

    def _launch_over(self, role: Role) -> None:
        with self._hub.changed:
            if role.name not in self._hub.nodes:
                del self.placed[role]

    @remote
    def register(
        self, peer: Peer, role: Role, address: Address, local: Address, tf_port: int, tb_port: int, pid: int
    ) -> None:
        hub = self._hub
        with hub.changed:
            if role not in self.placed or role.name in hub.nodes or hub.ending:
                raise OSError("the cluster no longer wants this node")
            node = Node(role, self.placed[role], address, local, tf_port, tb_port, pid)
            peer.state = hub.nodes[role.name] = node
            peer.on_close.callback(self._gone, peer.state)
            hub.changed.notify_all()

    def _gone(self, node: Node) -> None:
        with self._hub.changed:
            node.gone = True
            text = f"{node.name} ({node.where}) is gone: its supervisor was killed, or its host is down."
            self._hub.fail(Failure("lost", text, node.name))
            self._hub.changed.notify_all()

    @remote
    def beat(self, peer: Peer, status: NodeStatus, lines: list[tuple[bool, str]]) -> list[Order]:
        node: Node = peer.state
        self.output(peer, lines)
        with self._hub.changed:
            node.status, node.last_beat = status, time.monotonic()
            self._hub.changed.wait_for(lambda: node.orders, BEAT)
            orders, node.orders = node.orders, []
            return orders

    @remote
    def output(self, peer: Peer, lines: list[tuple[bool, str]]) -> None:
        console.show_output(peer.state.name, lines)

    @remote
    def probed(self, peer: Peer, name: str) -> None:
        self._set(name, probed=True)

    @remote
    def stack(self, peer: Peer, name: str, dump: str) -> None:
        self._set(name, stack=dump)

    @remote
    def hello(self, peer: Peer, name: str, pid: int) -> Briefing:
        return self._brief(self._set(name, worker_pid=pid).role)

    @remote
    def loaded(self, peer: Peer, name: str) -> None:
        self._set(name, loaded=True)

    @remote
    def returned(self, peer: Peer, name: str, result: bytes | None) -> None:
        with self._hub.changed:
            node = self._set(name, returned=True, result=result, last_progress=time.monotonic())
            if node.role.rank is not None:
                self._on_return(node.role.rank)
                self._hub.tell(node, "worker_done")

    @remote
    def failed(self, peer: Peer, failure: Failure) -> None:
        with self._hub.changed:
            node = self._hub.nodes.get(failure.node)
            if node and failure.kind == "died" and node.returned:
                return
            if node and failure.kind == "raised":
                node.raised = True
            self._hub.fail(failure)

    def _set(self, name: str, **values: Any) -> Node:
        with self._hub.changed:
            node = self._hub.nodes[name]
            vars(node).update(values)
            self._hub.changed.notify_all()
            return node
