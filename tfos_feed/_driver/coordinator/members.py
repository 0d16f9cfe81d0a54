"""The coordinator's dealings with nodes: admission, heartbeats, and how each worker ends."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tfos_feed._core import placement
from tfos_feed._core.commands import Command
from tfos_feed._core.failures import WHY_LOST, Failure
from tfos_feed._core.log import log
from tfos_feed._core.messages import BEAT, Address, Briefing, Line, NodeStatus, Offer, Role
from tfos_feed._driver import console
from tfos_feed._driver.coordinator.state import Node, State
from tfos_feed._wire import calls
from tfos_feed._wire.rpc import caller

_REFUSAL_SECONDS = 1.0


class Members(calls.Members):
    def __init__(
        self, state: State, brief: Callable[[Role], Briefing], on_return: Callable[[int], None]
    ) -> None:
        self._state, self._brief, self._on_return = state, brief, on_return
        self.placed: dict[Role, Offer] = {}
        self.wanted: list[Role] = []  # The roles that launch tasks may take.
        self.executors = 1
        self.refusal = ""
        self.gpus_each: int | None = None
        self.gpus_by_executor: Callable[[], Mapping[str, tuple[str, ...]]] = dict
        self._backlog_is_over = False

    def hold_slot(self) -> None:
        with self._state.changed:
            self._state.wait(lambda: self._backlog_is_over or self._state.ending, math.inf)

    def end_backlog(self) -> None:
        with self._state.changed:
            self._backlog_is_over = True
            self._state.changed.notify_all()

    def offer(self, offer: Offer, role: Role | None) -> Role | None:
        state = self._state
        # A task knows only its own GPUs, and with a fraction of one each, all tasks may have the same.
        if addresses := self.gpus_by_executor().get(offer.executor):
            offer = replace(offer, sight=replace(offer.sight, addresses=addresses))
        with state.changed:
            verdict = role or placement.admit(offer, self.placed, self.wanted, self.executors, self.gpus_each)
            if isinstance(verdict, str) or state.ending:
                # The task keeps its slot for a moment, so that Spark offers others.
                state.wait(lambda: all(each in self.placed for each in self.wanted), _REFUSAL_SECONDS)
                self.refusal = str(verdict)
                log.debug("A launch task on %s is turned away: %s.", offer.host, verdict)
                return None
            self.placed[verdict] = offer
            log.debug("%s is admitted on %s, executor %s.", verdict.name, offer.host, offer.executor)
            caller().on_close.callback(self._launch_over, verdict)
            state.changed.notify_all()
            return verdict

    def _launch_over(self, role: Role) -> None:
        with self._state.changed:
            if role.name not in self._state.nodes:
                del self.placed[role]

    def register(
        self, role: Role, address: tuple[str, int], local: Address, tf_port: int, tb_port: int, pid: int
    ) -> None:
        state = self._state
        with state.changed:
            if role not in self.placed or role.name in state.nodes or state.ending:
                raise OSError("the cluster no longer wants this node")
            node = Node(
                role, self.placed[role], address, local, tf_port, tb_port, pid, state.now(), state.now()
            )
            state.nodes[role.name] = node
            caller().on_close.callback(self._gone, node)
            state.changed.notify_all()

    def _gone(self, node: Node) -> None:
        with self._state.changed:
            node.gone = True
            text = f"{node.name} ({node.where}) is gone: its supervisor was killed. {WHY_LOST}"
            self._state.fail(Failure("lost", text, node.name))
            self._state.changed.notify_all()

    def beat(self, name: str, status: NodeStatus) -> list[Command]:
        with self._state.changed:
            node = self._state.nodes[name]
            node.status, node.last_beat = status, self._state.now()
            self._state.changed.wait_for(lambda: node.commands, BEAT)
            commands, node.commands = node.commands, []
            return commands

    def output(self, name: str, lines: list[Line]) -> None:
        console.show_output(name, lines)

    def probed(self, name: str) -> None:
        self._set(name, probed=True)

    def stack(self, name: str, dump: str) -> None:
        self._set(name, stack=dump)

    def hello(self, name: str, pid: int) -> Briefing:
        return self._brief(self._set(name, worker_pid=pid).role)

    def loaded(self, name: str) -> None:
        self._set(name, loaded=True)

    def returned(self, name: str, result: bytes | None) -> None:
        with self._state.changed:
            node = self._set(name, returned=True, result=result, last_progress=self._state.now())
            if node.role.rank is not None:
                self._on_return(node.role.rank)
                self._state.tell(node).worker_done()

    def failed(self, failure: Failure) -> None:
        with self._state.changed:
            node = self._state.nodes.get(failure.node)
            if node and failure.kind == "died" and node.returned:
                return
            if node and failure.kind == "raised":
                node.raised = True
            self._state.fail(failure)

    def _set(self, name: str, **values: Any) -> Node:
        with self._state.changed:
            node = self._state.nodes[name]
            vars(node).update(values)
            self._state.changed.notify_all()
            return node
