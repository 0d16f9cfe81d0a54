"""One attempt at running a cluster, from its first node to its last.

    launch tasks --offer--------.                      .--> Feeding   rounds and passes
    supervisors --beat, failed--+--> Manager --> State --+--> Runs      their Spark jobs and feeders
    workers --open, status, ...-+   (a thread    (one  +--> Members   admission, heartbeats, results
    feeders --tail, lease-------'   per caller)  lock) '--> Leases, Reports, Gathers

One monitor thread observes, decides and acts: it advances the feeding, lets the watchdog look, and
ends all nodes when every worker has returned or there is a root cause.
"""

import dataclasses
import math
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass

from tfos_feed._core import failures, placement
from tfos_feed._core.checkpoint import Found, Manifest
from tfos_feed._core.failures import Failure
from tfos_feed._core.log import log
from tfos_feed._core.messages import Briefing, Role, Route, WorkerStatus
from tfos_feed._core.options import ClusterOptions
from tfos_feed._driver import exceptions
from tfos_feed._driver.coordinator.feeding import Feeding
from tfos_feed._driver.coordinator.gathers import Gathers
from tfos_feed._driver.coordinator.inference import Leases
from tfos_feed._driver.coordinator.members import Members
from tfos_feed._driver.coordinator.reports import Reports
from tfos_feed._driver.coordinator.state import Node, Stage, State
from tfos_feed._driver.coordinator.watchdog import Watchdog
from tfos_feed._driver.listening import Listening
from tfos_feed._driver.storage.checkpoints import Checkpoints
from tfos_feed._driver.storage.file_server import FileServer
from tfos_feed._spark.engine import Jobs, Scope
from tfos_feed._spark.files import Storage
from tfos_feed._spark.job import Job
from tfos_feed._spark.ports import Port
from tfos_feed._wire import calls

_TICK = 0.1
_TASK_FAILS_SECONDS = 0.8  # For a feed task to fail with the cause, before its job is cancelled.
_SLOT_SECONDS = 3.0  # For a task of its own to do so. Other jobs may hold every slot.
_STOP_SECONDS = 12.0
_SCALARS_SECONDS = 2.0


@dataclass(frozen=True)
class Site:
    """What stays the same from one attempt to the next."""

    jobs: Jobs
    options: ClusterOptions
    program: bytes
    storage: Storage
    checkpoints: Checkpoints
    open_port: Callable[[], Port]
    default_fs: str  # These two are the storage's, which asks Spark for them each time.
    working_dir: str
    heartbeat_timeout: float = 60.0
    scope: Scope = None  # Of the thread that started the cluster.


class Coordinator(calls.Progress):
    def __init__(self, site: Site, attempt: int, checkpoint: Manifest | None = None) -> None:
        self.site, self._attempt, self._checkpoint = site, attempt, checkpoint
        self.key = secrets.token_bytes(32)
        self.state = state = State(site.options, site.heartbeat_timeout)
        self.feeding = Feeding(state, site.jobs, checkpoint)
        self._entropy = (checkpoint and checkpoint.entropy) or secrets.randbits(64)
        self.members = Members(state, self._brief, self.feeding.done)
        self.leases = Leases(state)
        self.reports = Reports(state)
        self.watchdog = Watchdog(state, self.feeding, self.leases, self.reports)
        self.resumed_from: Manifest | None = None
        self._grace = 0.0  # For an evaluator, after the workers have returned.
        self.on_end: list[Callable[[], object]] = []
        self._scalars = (state.now(), 0, 0.0)
        services = (
            self,
            self.members,
            self.feeding,
            self.feeding.runs,
            self.leases,
            self.reports,
            Gathers(state),
            FileServer(site.storage),
        )
        self.port = site.open_port()
        self._manager, self.address = Listening(self.port, self.key, *services), self.port.address
        threading.Thread(target=self._monitor, name="tfos_feed monitor", daemon=True).start()

    def cluster_spec(self) -> dict[str, list[str]]:
        spec: dict[str, list[str]] = {}
        for node in self.nodes():
            spec.setdefault(node.role.job_name, []).append(placement.host_port(node.offer.host, node.tf_port))
        return spec

    def nodes(self) -> list[Node]:
        return sorted(self.state.nodes.values(), key=lambda node: node.role.executor_id)

    def start_workers(self, environment: Callable[[Role], dict[str, str]]) -> None:
        state = self.state
        with state.changed:
            addresses, local = zip(*((node.address, node.local) for node in state.workers), strict=True)
            self.feeding.route = Route(
                self.key, self.address, addresses, local, state.options.chunk_bytes, state.heartbeat_timeout
            )
            for node in self.nodes():
                state.tell(node).start(environment(node.role))
            state.move_to(Stage.RUNNING)

    def no_more_work(self, grace: float = 0.0) -> None:
        with self.state.changed:
            if self.state.stage < Stage.CLOSING:
                self._grace = grace
                self.state.move_to(Stage.CLOSING)
                self.state.tell_workers().no_more_work()

    def abort(self, why: str) -> None:
        """Ends all nodes now, and returns when they are gone."""
        self.state.fail(Failure("stopped", why))
        self.close()

    def close(self) -> None:
        with self.state.changed:
            self.state.wait(lambda: self.state.ended, 10 * _STOP_SECONDS)
        self._manager.shutdown()
        self.state.move_to(Stage.CLOSED)

    def _brief(self, role: Role) -> Briefing:
        site, options = self.site, self.site.options
        alone = options.part_of
        return Briefing(
            role=dataclasses.replace(role, rank=role.task_index) if alone else role,
            workers=alone[1] if alone else options.workers,
            cluster_spec={} if alone else self.cluster_spec(),
            default_fs=site.default_fs,
            working_dir=site.working_dir,
            attempt=self._attempt,
            fed=options.fed,
            queue_bytes=options.queue_bytes,
            entropy=self._entropy,
            log_level=log.root.level,
            program=site.program,
        )

    def status(self, name: str, status: WorkerStatus) -> bool:
        with self.state.changed:
            node = self.state.nodes[name]
            if status.progress != node.worker.progress:
                node.last_progress = self.state.now()
            node.worker, node.last_status = status, self.state.now()
            if node.role.rank is not None:
                self.feeding.note(node.role.rank, status)
            return self.reports.stop or self.reports.interrupted

    def checkpoints(self) -> Found | None:
        return self.site.checkpoints.found(self._checkpoint)

    def resuming(self) -> None:
        with self.state.changed:
            if self._checkpoint:
                self.resumed_from = self._checkpoint
                self.feeding.resumed = self._checkpoint.passes
                self.feeding.repeats_rows = self._checkpoint.starts_over

    def may_save(self) -> None:
        self.site.checkpoints.check_claim()

    def checkpoint_saved(self, manifest: Manifest) -> None:
        if manifest.micro_batch:
            for rank in range(self.site.options.workers):
                self.feeding.has_had(rank, manifest.micro_batch)
        self.site.checkpoints.prune(manifest)

    def _monitor(self) -> None:
        state = self.state
        try:
            with state.changed:
                while not self._tick(self.state.now()):
                    state.changed.wait(_TICK)
        except Exception as error:
            state.cause = Failure("stopped", f"The coordinator has failed: {error!r}", original=error)
        try:
            self._stop_nodes()
            for action in self.on_end:
                action()
            if not self.leases.in_use:
                self._manager.shutdown()
        finally:
            with state.changed:
                self.feeding.let_go_of_all()
                self.on_end = []
                state.move_to(Stage.ENDED)

    def _tick(self, now: float) -> bool:
        """Whether the cluster is over."""
        state = self.state
        if self.site.jobs.is_stopped() and not any(failure.kind == "stopped" for failure in state.failures):
            state.failures.insert(
                0, Failure("stopped", "The Spark context was stopped while the cluster ran.")
            )
        if self.port.problem and not any(failure.kind == "stopped" for failure in state.failures):
            # Whatever else has been seen, such as nodes that are gone, is its effect.
            state.failures[:] = [Failure("link", self.port.problem, when=now)]
            state.cause = self.watchdog.blame(state.failures[0])
            return True
        if state.failures:
            cause = failures.root_cause(state.failures, now)
            state.cause = cause and self.watchdog.blame(cause)
            if state.cause:
                log.debug("The cause is %r, on %s.", state.cause.kind, state.cause.node or "the driver")
            return cause is not None
        if self.all_returned() and (state.stage >= Stage.CLOSING or not self.evaluating()):
            state.wait(lambda: state.failures or not self.evaluating(), self._grace)
            return not state.failures
        self.feeding.advance()
        self.watchdog.check(now)
        self._send_scalars(now)
        return False

    def evaluating(self) -> bool:
        """An evaluator runs on after the workers, until `shutdown` and its grace."""
        return any(
            node.role.job_name == "evaluator" and not node.returned for node in self.state.nodes.values()
        )

    def all_returned(self) -> bool:
        if sum(node.loaded for node in self.state.nodes.values()) < self.site.options.num_executors:
            return False
        # Under a parameter server strategy the workers only serve, and the chief's return is the end.
        chief, *others = self.state.workers
        return chief.returned and all(node.returned or node.worker.serving for node in others)

    def _stop_nodes(self) -> None:
        state, jobs = self.state, self.feeding.jobs
        with state.changed:
            self._send_scalars(self.state.now(), last=True)
            state.move_to(Stage.ENDING)
            is_scoring = bool(self.leases.active)
            if state.cause and state.cause.kind != "stopped":
                state.tell_workers().fail(exceptions.for_tasks(state.cause))
                state.wait(
                    lambda: all(job.done.is_set() for job in jobs) and not self.leases.active,
                    _TASK_FAILS_SECONDS,
                )
            else:
                for each in list(self.feeding.schedule.running.values()):
                    self.feeding.schedule.stop_run(each)
                state.wait(lambda: all(job.done.is_set() for job in jobs), _TASK_FAILS_SECONDS / 2)
            for job in jobs:
                job.cancel(grace=0)
            state.wait(lambda: all(job.done.is_set() for job in jobs), _TASK_FAILS_SECONDS)
            for node in state.nodes.values():
                state.tell(node).stop(node.returned and state.cause is None)
            if not is_scoring:
                self._fail_a_task(jobs)
            # A silent node's keeper gives up on it at the same time as we do, or it is out of reach.
            silent = any(
                self.state.now() - node.last_beat > state.heartbeat_timeout for node in state.nodes.values()
            )
            state.wait(
                lambda: (
                    all(node.gone for node in state.nodes.values())
                    and set(self.members.placed) <= {n.role for n in state.nodes.values()}
                ),
                _STOP_SECONDS / 4 if silent else _STOP_SECONDS,
            )
            state.wait(lambda: all(job.done.is_set() for job in jobs), _STOP_SECONDS / 4)

    def _fail_a_task(self, jobs: list[Job]) -> None:
        """So that Spark shows a worker's failure, also where no feeder was dealing."""
        cause, spark, call = self.state.cause, self.site.jobs, self.feeding.call
        if not (cause and cause.kind in failures.OF_A_WORKER):
            return
        text = exceptions.for_tasks(cause)
        if any(text.partition("\n")[0] in job.error_text for job in jobs):
            return
        scope = call.scope if call else self.site.scope
        job = Job(spark, scope, "a worker has failed", lambda _: spark.fail_a_task(text), self.state.changed)
        jobs.append(job)
        self.state.wait(job.done.is_set, _SLOT_SECONDS)
        job.cancel(grace=0)

    def _send_scalars(self, now: float, last: bool = False) -> None:
        then, rows_before, waited_before = self._scalars
        if self.site.options.tensorboard and self.feeding.round and (last or now - then > _SCALARS_SECONDS):
            passes, workers = self.feeding.summaries(), self.state.workers
            rows, waited = sum(p.rows for p in passes), math.fsum(p._waited for p in passes)
            self._scalars, span = (now, rows, waited), max(now - then, 1e-3)
            values = {
                "feed/rows_per_second": max(rows - rows_before, 0) / span,
                "feed/queue_depth_rows": sum(node.status.rows for node in workers) / len(workers),
                "feed/time_waited_for_data": min(max(waited - waited_before, 0) / span, 1),
            }
            self.state.tell(workers[0]).scalars(sum(p.steps for p in passes), values)
