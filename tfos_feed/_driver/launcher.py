"""Starts the nodes: runs waves of launch tasks until every role is taken, then starts the workers."""

from __future__ import annotations

import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tfos_feed._core import gpus, placement
from tfos_feed._core.failures import Failure
from tfos_feed._core.log import NOTICE_SECONDS, log
from tfos_feed._core.messages import NodeSettings, Role
from tfos_feed._core.options import port_range, port_setting
from tfos_feed._driver import executors
from tfos_feed._driver.coordinator.monitor import Coordinator
from tfos_feed._spark.engine import Engine, Tasks
from tfos_feed._spark.job import Job
from tfos_feed._version import VERSION

if TYPE_CHECKING:
    from pyspark import Broadcast

_NODE_PORTS = ("TFOS_NODE_PORT", "TENSORFLOW_PORT", "TENSORBOARD_PORT")
_SPREAD_SECONDS = 15.0  # How long nodes wait for a slot on a busy executor before they share another.
_FRUITLESS_WAVES = 4

_application_keys: weakref.WeakKeyDictionary[object, bytes] = weakref.WeakKeyDictionary()


def node_ports(env: Mapping[str, str]) -> dict[str, str]:
    settings = {name: port_setting(env, name) or port_setting(os.environ, name) for name in _NODE_PORTS}
    given = {name: text for name, text in settings.items() if text}
    for name, text in given.items():
        port_range(name, text)
    return given


def _launch_task(
    settings: NodeSettings, broadcasts: dict[int, Broadcast[Any]]
) -> Callable[[Any], Iterator[str | None]]:
    import pickle

    version, pickled = VERSION, pickle.dumps(settings)

    # Nested, so that it travels by value and can speak up where the package is missing or different.
    def task(_: Any) -> Iterator[str | None]:
        import socket
        import sys

        where = f"The executor on {socket.gethostname()} ({sys.executable})"
        try:
            from tfos_feed._version import VERSION as theirs

            if theirs != version:
                yield f"{where} has tfos_feed version {theirs}, and the driver has {version}."
                return
            from tfos_feed._node.launch import in_task
        except ImportError as error:
            yield f"{where} cannot import tfos_feed: {error}. Install it there, or ship it with --py-files."
            return
        yield in_task(pickle.loads(pickled), broadcasts)

    return task


class Launcher:
    """A failure to start goes to the state, like any other."""

    def __init__(
        self, engine: Engine, coordinator: Coordinator, broadcasts: dict[int, Broadcast[Any]]
    ) -> None:
        self._coordinator, self._broadcasts = coordinator, broadcasts
        self._state, self._members, self._engine = coordinator.state, coordinator.members, engine
        self._options = options = coordinator.site.options
        self._began = self._noticed = time.monotonic()
        self._settings = NodeSettings(
            key=coordinator.key,
            coordinator=coordinator.address,
            heartbeat_timeout=coordinator.site.heartbeat_timeout,
            queues=options.queues,
            queue_bytes=options.queue_bytes,
            stripe_bytes=options.chunk_bytes // options.workers,
            loopback=engine.deployment.is_on_one_host,
            shares_console=engine.deployment.has_one_jvm,
            hold_port=not options.release_port,
            tensorboard=bool(options.tensorboard),
            log_dir=options.log_dir,
            ports=node_ports(options.env),
            keep_warm=options.keep_warm,
            application_key=_application_keys.setdefault(engine.application, secrets.token_bytes(32)),
            lifeline=coordinator.port.lifeline,
        )

    def launch(self) -> None:
        roles = self._options.roles
        on_driver = [role for role in roles if role.job_name == "ps" and self._options.driver_ps_nodes]
        self._members.wanted = [role for role in roles if role not in on_driver]
        executors.wait_for(self._engine, self._coordinator, self._wait)
        self._check_gpus()
        self._start_on_driver(on_driver)
        job = self._run_waves()
        self._probe()
        shares = {} if self._state.failures else self._place_gpus()
        if not self._state.failures:
            self._coordinator.start_workers(self._environment(shares))
        self._wait(
            lambda: all(node.loaded for node in self._state.nodes.values()), "the workers to load map_fun"
        )
        if job:
            job.cancel(grace=0 if self._state.failures else 2)

    def _fail(self, why: str) -> None:
        with self._state.changed:
            started = [node.role for node in self._state.nodes.values()]
            self._state.fail(Failure("startup", f"{placement.missing(started, self._options.roles)} {why}"))

    def _wait(self, ready: Callable[[], object], what: str, advice: str = "") -> bool:
        state, timeout = self._state, self._options.reservation_timeout
        while True:
            with state.changed:
                if state.wait(lambda: state.failures or state.ending or ready(), 0.1):
                    return not (state.failures or state.ending)
            now = time.monotonic()
            if now - self._began > timeout:
                self._fail(f"Gave up after reservation_timeout={timeout:g} s, waiting for {what}.{advice}")
            elif now - self._noticed > NOTICE_SECONDS:
                self._noticed = now
                log.warning(
                    "The driver is waiting for %s (%.0f s so far).%s", what, now - self._began, advice
                )

    def _check_gpus(self) -> None:
        engine, members = self._engine, self._members
        members.gpus_by_executor = engine.executors.gpus
        per_executor, per_task = engine.deployment.gpus_per_executor, engine.deployment.gpus_per_task
        if per_task and per_executor:
            members.gpus_each = per_task
            live = engine.executors.live()
            if live is None:
                return
            room = max(live, engine.executors.asked_for()) * (per_executor // per_task)
            needy = sum(role.job_name != "ps" for role in members.wanted)
            if needy > room:
                self._fail(f"{needy} nodes need GPUs of their own, and the executors have enough for {room}.")

    def _place_gpus(self) -> dict[Role, gpus.Gpus]:
        """Empty where there are no GPUs to hand out."""
        placed = self._members.placed
        needy = [role for role in self._options.roles if role.job_name != "ps"]
        if not any(gpus.of_executor(placed[role].sight) for role in needy):
            return {}
        shares = gpus.place(
            [placed[role] for role in needy], self._members.gpus_each, not self._options.part_of
        )
        if "CUDA_VISIBLE_DEVICES" in self._options.env:
            return {}
        if isinstance(shares, str):
            self._fail(f"{shares}.")
            return {}
        if without := [role.name for role, share in zip(needy, shares, strict=True) if not share]:
            log.warning(
                "%s gets no GPU, as a host has fewer GPUs than nodes. Use fewer nodes, or share on purpose "
                "with env={'CUDA_VISIBLE_DEVICES': ...}.",
                " and ".join(without),
            )
        return dict(zip(needy, shares, strict=True))

    def _start_on_driver(self, roles: list[Role]) -> None:
        from tfos_feed._node.launch import start

        for role in roles:
            if problem := start(self._settings, self._broadcasts, self._engine.files_folder(), role=role):
                self._fail(problem)

    def _run_waves(self) -> Job | None:
        engine, state, members = self._engine, self._state, self._members
        task, tasks = _launch_task(self._settings, self._broadcasts), len(members.wanted)
        job, first, fruitless = None, time.monotonic(), 0

        def complete() -> bool:
            return len(state.nodes) == self._options.num_executors

        def over() -> bool:
            return complete() or bool(job and job.done.is_set())

        while not (state.failures or complete()):
            spread = job is None or time.monotonic() - first < _SPREAD_SECONDS
            members.executors, before = (spread and engine.executors.live()) or 1, len(state.nodes)
            job = self._start_wave(engine.tasks(tasks, task, keep_executors=True))
            refused = f" The last launch task was turned away: {members.refusal}." if members.refusal else ""
            advice = refused or " Other jobs may be holding them all."
            if not self._wait(over, "free task slots", advice) or complete():
                break
            problem = job.error_text or next(filter(None, job.value or ()), None)
            fruitless = fruitless + 1 if len(state.nodes) == before and "GPU" in members.refusal else 0
            if problem:
                self._fail(f"A launch task failed: {problem}")
            elif fruitless >= _FRUITLESS_WAVES and not engine.deployment.is_dynamic:
                self._fail(f"No other GPU is on offer: {members.refusal}.")
            elif time.monotonic() - self._began > self._options.reservation_timeout:
                self._fail(f"Gave up after reservation_timeout: {members.refusal}.")
            tasks = max(tasks, engine.executors.task_slots())
        return job

    def _start_wave(self, launches: Tasks) -> Job:
        jobs = self._engine.jobs
        self._coordinator.on_end.append(launches.release)
        job = Job(jobs, jobs.callers_scope(), "starting nodes", lambda _: launches.run(), self._state.changed)
        self._coordinator.on_end.append(lambda: job.cancel(grace=0))
        return job

    def _probe(self) -> None:
        nodes = self._coordinator.nodes()
        if self._state.failures or len({node.offer.host for node in nodes}) < 2:
            return
        with self._state.changed:
            for target in nodes:
                others = [node for node in nodes if node.offer.host != target.offer.host]
                ports = {
                    "TFOS_NODE_PORT": target.address,
                    "TENSORFLOW_PORT": (target.offer.host, target.tf_port),
                }
                self._state.tell(others[target.role.executor_id % len(others)]).probe(target.name, ports)
        self._wait(lambda: all(node.probed for node in nodes), "the nodes to reach one another")

    def _environment(self, shares: dict[Role, gpus.Gpus]) -> Callable[[Role], dict[str, str]]:
        placed, spec = self._members.placed, self._coordinator.cluster_spec()
        cores = self._engine.deployment.executor_cores
        chosen = {**self._engine.deployment.environment, **self._options.env}

        def environment(role: Role) -> dict[str, str]:
            threads = str(placement.threads(role, placed, cores))
            env = {"OMP_NUM_THREADS": threads, "TF_NUM_INTRAOP_THREADS": threads}
            if "TF_USE_LEGACY_KERAS" in os.environ:
                env["TF_USE_LEGACY_KERAS"] = os.environ["TF_USE_LEGACY_KERAS"]
            env = {name: chosen.get(name, value) for name, value in env.items()}
            if not self._options.part_of:
                env["TF_CONFIG"] = placement.tf_config(role, spec)
            if role in shares or role.job_name == "ps":
                env["CUDA_VISIBLE_DEVICES"] = ",".join(shares.get(role, ()))
            return {**env, **self._options.env}

        return environment
