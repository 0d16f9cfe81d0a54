"""One attempt at running a cluster, from its first node to its last.

    launch tasks --offer--------.                       .--> Feeding   passes and their Spark jobs
    supervisors --beat, failed--+--> Server --> Hub ----+--> Members   admission, heartbeats, results
    workers --open, status, ...-+   (a thread   (one    +--> Leases    inference
    feeders --tail, lease-------'   per peer)   lock)   '--> Reports, Gathers

One monitor thread observes, decides and acts: it advances the feeding, lets the watchdog look, and
ends all nodes when every worker has returned or there is a root cause.
"""

import dataclasses
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tfos_feed._core import failures, placement
from tfos_feed._core.checkpoint import Manifest
from tfos_feed._core.failures import Failure
from tfos_feed._core.log import log
from tfos_feed._core.messages import Briefing, Order, Role, Route, WorkerStatus
from tfos_feed._core.options import ClusterOptions, port_range
from tfos_feed._driver import exceptions
from tfos_feed._driver.coordinator.feeding import Feeding
from tfos_feed._driver.coordinator.gathers import Gathers
from tfos_feed._driver.coordinator.inference import Leases
from tfos_feed._driver.coordinator.members import Members
from tfos_feed._driver.coordinator.reports import Reports
from tfos_feed._driver.coordinator.state import Hub, Node
from tfos_feed._driver.coordinator.watchdog import Watchdog
from tfos_feed._driver.spark import context as spark
from tfos_feed._driver.storage.checkpoints import Checkpoints
from tfos_feed._driver.storage.file_server import Transfers
from tfos_feed._driver.storage.filesystems import Storage
from tfos_feed._wire import transport
from tfos_feed._wire.rpc import Peer, Server, remote
from tfos_feed.errors import StartupError

_TICK = 0.1
_TASK_FAILS_SECONDS = 0.8  # For a feed task to fail with the cause, before its job is cancelled.
_STOP_SECONDS = 12.0
_SCALARS_SECONDS = 2.0


@dataclass(frozen=True)
class Site:
    """What stays the same from one attempt to the next."""

    sc: Any
    options: ClusterOptions
    program: bytes
    storage: Storage
    checkpoints: Checkpoints
    bind_host: str = "127.0.0.1"
    host: str = "127.0.0.1"
    default_fs: str = "file://"
    patience: float = 60.0


def listen(bind_host: str, host: str, key: bytes, *services: object) -> tuple[Server, tuple[str, int]]:
    ports = port_range("TFOS_SERVER_PORT", os.environ.get("TFOS_SERVER_PORT"))
    try:
        listener = transport.bind(bind_host, ports, "TFOS_SERVER_HOST and TFOS_SERVER_PORT")
    except OSError as error:
        raise StartupError(f"The driver {error}.") from None
    return Server(key, [listener], *services), (host, listener.getsockname()[1])


class Coordinator:
    def __init__(self, site: Site, attempt: int, checkpoint: Manifest | None = None) -> None:
        self.site, self._attempt, self._checkpoint = site, attempt, checkpoint
        self.key = secrets.token_bytes(32)
        self.hub = hub = Hub(site.options, site.patience)
        self.feeding = Feeding(hub, site.sc, checkpoint.cursor if checkpoint else 0)
        self.members = Members(hub, self._brief, self.feeding.done)
        self.leases = Leases(hub)
        self.reports = Reports(hub)
        self.watchdog = Watchdog(hub, self.feeding, self.leases)
        self.resumed_from: int | None = None
        self.grace = 0.0  # For an evaluator, after the workers have returned.
        self.on_end: list[Callable[[], object]] = []
        self.out_of_time = False  # `shutdown` has given up, so no restart is wanted.
        self._started = False
        self._scalars = (time.monotonic(), 0, 0.0)
        services = (
            self,
            self.members,
            self.feeding,
            self.leases,
            self.reports,
            Gathers(hub),
            Transfers(site.storage),
        )
        self._server, self.address = listen(site.bind_host, site.host, self.key, *services)
        threading.Thread(target=self._monitor, name="tfos_feed monitor", daemon=True).start()

    def cluster_spec(self) -> dict[str, list[str]]:
        spec: dict[str, list[str]] = {}
        for node in self.nodes():
            spec.setdefault(node.role.job_name, []).append(placement.host_port(node.offer.host, node.tf_port))
        return spec

    def nodes(self) -> list[Node]:
        return sorted(self.hub.nodes.values(), key=lambda node: node.role.executor_id)

    def start_workers(self, environment: Callable[[Role], dict[str, str]]) -> None:
        hub = self.hub
        with hub.changed:
            addresses, local = zip(*((node.address, node.local) for node in hub.workers), strict=True)
            self.feeding.route = Route(
                self.key, self.address, addresses, local, hub.options.chunk_bytes, hub.patience
            )
            for node in self.nodes():
                hub.tell(node, "start", environment(node.role))
            self._started = True

    def no_more_work(self) -> None:
        with self.hub.changed:
            self.hub.closing = True
            self.hub.send([Order("no_more_work")])

    def abort(self, why: str) -> None:
        """Ends all nodes now, and returns when they are gone."""
        self.hub.fail(Failure("stopped", why))
        self.close()

    def close(self) -> None:
        with self.hub.changed:
            self.hub.wait(lambda: self.hub.ended, 10 * _STOP_SECONDS)
        self._server.close()

    def _brief(self, role: Role) -> Briefing:
        site, options = self.site, self.site.options
        alone = options.part_of
        return Briefing(
            role=dataclasses.replace(role, rank=role.task_index) if alone else role,
            workers=alone[1] if alone else options.workers,
            cluster_spec={} if alone else self.cluster_spec(),
            default_fs=site.default_fs,
            working_dir=os.getcwd(),
            attempt=self._attempt,
            fed=options.fed,
            queue_bytes=options.queue_bytes,
            log_level=log.root.level,
            program=site.program,
        )

    @remote
    def status(self, peer: Peer, name: str, status: WorkerStatus) -> bool:
        """Whether the driver has asked training to stop."""
        with self.hub.changed:
            node = self.hub.nodes[name]
            if status.progress != node.worker.progress:
                node.last_progress = time.monotonic()
            node.worker, node.last_status = status, time.monotonic()
            if node.role.rank is not None:
                self.feeding.note(node.role.rank, status)
            return self.reports.stop

    @remote
    def checkpoint_to_restore(self, peer: Peer) -> tuple[str, str, Any]:
        with self.hub.changed:
            place = self.site.checkpoints.place()
            if self._checkpoint:
                self.feeding.resumed = self.resumed_from = self._checkpoint.epoch
            return *place, self._checkpoint

    @remote
    def checkpoint_saved(self, peer: Peer, epoch: int) -> None:
        self.site.checkpoints.prune(epoch)

    def _monitor(self) -> None:
        hub = self.hub
        try:
            with hub.changed:
                while not self._tick(time.monotonic()):
                    hub.changed.wait(_TICK)
        except Exception as error:
            hub.cause = Failure("stopped", f"The coordinator has failed: {error!r}", original=error)
        try:
            self._stop_nodes()
            for action in self.on_end:
                action()
            if not self.leases.in_use:
                self._server.close()
        finally:
            with hub.changed:
                hub.ended = True
                hub.changed.notify_all()

    def _tick(self, now: float) -> bool:
        """Whether the cluster is over."""
        hub, sc = self.hub, self.site.sc
        if sc and spark.is_stopped(sc) and not any(failure.kind == "stopped" for failure in hub.failures):
            hub.failures.insert(0, Failure("stopped", "The Spark context was stopped while the cluster ran."))
        if hub.failures:
            cause = failures.root_cause(hub.failures, now)
            hub.cause = cause and self.watchdog.blame(cause)
            return cause is not None
        if self.all_returned() and (hub.closing or not self.evaluating()):
            hub.wait(lambda: hub.failures or not self.evaluating(), self.grace)
            return not hub.failures
        self.feeding.advance()
        self.watchdog.check(now)
        self._send_scalars(now)
        return False

    def evaluating(self) -> bool:
        """An evaluator runs on after the workers, until `shutdown` and its grace."""
        return any(
            node.role.job_name == "evaluator" and not node.returned for node in self.hub.nodes.values()
        )

    def all_returned(self) -> bool:
        if not (self._started and all(node.loaded for node in self.hub.nodes.values())):
            return False
        # Under a parameter server strategy the workers only serve, and the chief's return is the end.
        chief, *others = self.hub.workers
        return chief.returned and all(node.returned or node.worker.serving for node in others)

    def _stop_nodes(self) -> None:
        hub, jobs = self.hub, self.feeding.jobs
        with hub.changed:
            self._send_scalars(time.monotonic(), last=True)
            hub.ending = True
            if hub.cause and hub.cause.kind != "stopped":
                self._tell_all(hub.workers, "fail", exceptions.for_tasks(hub.cause))
                hub.wait(
                    lambda: all(job.done.is_set() for job in jobs) and not self.leases.active,
                    _TASK_FAILS_SECONDS,
                )
            else:
                self._tell_all(hub.workers, "stop_run")
                hub.wait(lambda: all(job.done.is_set() for job in jobs), _TASK_FAILS_SECONDS / 2)
            for job in jobs:
                job.cancel(grace=0)
            hub.wait(lambda: all(job.done.is_set() for job in jobs), _TASK_FAILS_SECONDS)
            for node in hub.nodes.values():
                hub.tell(node, "stop", node.returned and hub.cause is None)
            # A silent node's keeper gives up on it at the same time as we do, or it is out of reach.
            silent = any(time.monotonic() - node.last_beat > hub.patience for node in hub.nodes.values())
            hub.wait(
                lambda: (
                    all(node.gone for node in hub.nodes.values())
                    and set(self.members.placed) <= {n.role for n in hub.nodes.values()}
                ),
                _STOP_SECONDS / 4 if silent else _STOP_SECONDS,
            )
            hub.wait(lambda: all(job.done.is_set() for job in jobs), _STOP_SECONDS / 4)

    def _tell_all(self, nodes: Sequence[Node], name: str, *args: object) -> None:
        for node in nodes:
            self.hub.tell(node, name, *args)

    def _send_scalars(self, now: float, last: bool = False) -> None:
        then, rows_before, waited_before = self._scalars
        if self.site.options.tensorboard and self.feeding.round and (last or now - then > _SCALARS_SECONDS):
            passes, workers = self.feeding.summaries(), self.hub.workers
            rows, waited = sum(p.rows for p in passes), math.fsum(p._waited for p in passes)
            self._scalars, span = (now, rows, waited), max(now - then, 1e-3)
            values = {
                "feed/rows_per_second": max(rows - rows_before, 0) / span,
                "feed/queue_depth_rows": sum(node.status.rows for node in workers) / len(workers),
                "feed/time_waited_for_data": min(max(waited - waited_before, 0) / span, 1),
            }
            self.hub.tell(workers[0], "scalars", sum(p.steps for p in passes), values)
