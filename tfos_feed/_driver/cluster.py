"""The cluster as its user holds it."""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

from tfos_feed._core import options as checks
from tfos_feed._core.log import NOTICE_SECONDS, log
from tfos_feed._core.options import ClusterOptions
from tfos_feed._core.placement import host_port, tensorboard_path
from tfos_feed._core.report import TrainReport
from tfos_feed._driver import launcher, pickling
from tfos_feed._driver.attempts import Attempts, OnReport
from tfos_feed._driver.coordinator.feeding import TrainCall
from tfos_feed._driver.coordinator.monitor import Site
from tfos_feed._driver.coordinator.state import Stage
from tfos_feed._driver.storage.checkpoints import Checkpoints
from tfos_feed._host import libc
from tfos_feed._spark import inputs
from tfos_feed._spark.engine import Engine
from tfos_feed.errors import ClusterError

if TYPE_CHECKING:
    from pyspark import RDD
    from pyspark.sql import DataFrame
    from pyspark.streaming import StreamingContext

_STRAGGLER_SECONDS = 2.0

_open: list[TFCluster] = []
_on_exit: list[Callable[[BaseException], None]] = []  # The last engine's.


def start(
    engine: Engine, map_fun: Callable[[Any, Any], Any], tf_args: Any, options: ClusterOptions
) -> TFCluster:
    storage, jobs = engine.storage, engine.jobs
    if not callable(map_fun):
        raise TypeError(f"map_fun must be a function of (args, ctx), not {map_fun!r}.")
    if options.driver_ps_nodes and options.num_ps and not engine.deployment.driver_can_host:
        raise ValueError(
            "This driver is only a client of Spark, and can host no node. Leave driver_ps_nodes out."
        )
    _on_exit[:] = [engine.on_exit()]
    launcher.node_ports(options.env)
    heartbeat_timeout = checks.heartbeat_timeout(os.environ)
    program, broadcasts = pickling.pack(engine, map_fun, tf_args)
    default_fs, working_dir = storage.default_fs, storage.working_dir
    for cluster in list(_open):
        state = cluster._attempts.coordinator.state
        if state.ended and not (state.cause and state.options.max_restarts):
            cluster._site.checkpoints.release()  # Nobody has asked for its outcome yet.
    checkpoints = Checkpoints(storage, options.checkpoint_dir, tf_args, options.resume)
    own = [cluster for cluster in list(_open) if cluster._thread is threading.current_thread()]
    if any(not cluster._attempts.coordinator.state.ending for cluster in own):
        log.warning(
            "An earlier cluster is still open, and its nodes keep running. Call its shutdown(), or use `with`."
        )
    site = Site(
        jobs,
        options,
        program,
        storage,
        checkpoints,
        partial(engine.open_port, options.keep_warm),
        default_fs,
        working_dir,
        heartbeat_timeout,
        jobs.callers_scope(),
    )
    try:
        return TFCluster(engine, site, Attempts(engine, site, broadcasts))
    except BaseException:
        checkpoints.release()
        raise


@atexit.register
def _shut_down_what_is_open() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    failure = None
    for cluster in list(_open):
        try:
            # A script that is ending with an exception does not wait for its workers.
            cluster.__exit__(None, uncaught, None)
        except Exception as error:
            log.error("%s: %s", type(error).__name__, error)
            cause = cluster._attempts.coordinator.state.cause
            if not (cause and cause.kind == "stopped"):  # That is the program's own doing.
                failure = error
    if failure:
        libc.fail_at_exit()
    ending = uncaught or failure
    if ending and _on_exit:
        _on_exit[0](ending)


class TFCluster:
    """Running nodes, from `TFCluster.run`. As a context manager it shuts down on exit."""

    def __init__(self, engine: Engine, site: Site, attempts: Attempts) -> None:
        self._engine, self._site, self._attempts = engine, site, attempts
        self._thread = threading.current_thread()  # Other threads' clusters run beside it on purpose.
        self._stream: inputs.Stream | None = None  # The last.
        _open.append(self)

    @property
    def cluster_info(self) -> list[dict[str, Any]]:
        """A dict for each node, with its role, host, ports and process ids."""
        return [
            {
                "executor_id": node.role.executor_id,
                "job_name": node.role.job_name,
                "task_index": node.role.task_index,
                "rank": node.role.rank,
                "host": node.offer.host,
                "port": node.tf_port,
                "addr": node.address,
                "tb_port": node.tb_port,
                "spark_executor": node.offer.executor,
                "supervisor_pid": node.supervisor_pid,
                "pid": node.worker_pid,
            }
            for node in self._attempts.coordinator.nodes()
        ]

    def tensorboard_url(self) -> str | None:
        """The URL of the cluster's TensorBoard, or None. Its random path is all that keeps others out."""
        coordinator = self._attempts.coordinator
        boards = (host_port(node.offer.host, node.tb_port) for node in coordinator.nodes() if node.tb_port)
        return next((f"http://{board}{tensorboard_path(coordinator.key)}/" for board in boards), None)

    def train(
        self,
        dataRDD: RDD[Any] | DataFrame,
        num_epochs: int = 0,
        feed_timeout: float = 600,
        qname: str = "input",
        *,
        validation: RDD[Any] | DataFrame | None = None,
        cache: bool = False,
        on_report: OnReport | None = None,
        extra: Mapping[str, RDD[Any] | DataFrame] | None = None,
    ) -> TrainReport:
        """Feeds rows to the workers, until they have all returned or wait for another `train` call.

        Args:
            dataRDD: An RDD, a DataFrame, a streaming DataFrame or a DStream. For a stream the call returns at once.
            num_epochs: What the workers see as `feed.num_epochs`. With 0, they get as many passes as they read.
            feed_timeout: Seconds without progress, while rows are on offer, before a `FeedTimeoutError`.
            qname: The queue to feed.
            validation: An RDD or a DataFrame, which the workers read as `feed.validation`.
            cache: Keeps the first epoch on the nodes' disks, so that later ones run no Spark job.
            on_report: Called as `on_report(node, values)` for each `ctx.report`. Returning False stops the training.
            extra: Further inputs by name, which the workers read as `feed.extra[name]`.

        Returns:
            A `TrainReport`, which prints as a table of epochs.

        Raises:
            WorkerError: A worker raised or died. It has the worker's traceback.
            DataError: The rows cannot be fed. It names the column.
        """
        checks.whole("num_epochs", num_epochs, 0)
        checks.optional_function("on_report", on_report)
        self._check_feeding(feed_timeout, qname)
        stream = inputs.is_stream(dataRDD)
        if stream and (cache or validation is not None or extra):
            raise ValueError(
                "A stream is one endless pass: it takes neither cache= nor validation= nor extra=."
            )
        if not (
            extra is None or (isinstance(extra, Mapping) and all(isinstance(name, str) for name in extra))
        ):
            raise TypeError("extra must be a dict from a name to an RDD or a DataFrame.")
        held_out: dict[str | None, inputs.Source] = {
            name: self._engine.rows(data, f"extra[{name!r}]") for name, data in (extra or {}).items()
        }
        if validation is not None:
            held_out[None] = self._engine.rows(validation, "validation")
        source: inputs.Source | None = None if stream else self._engine.rows(dataRDD, "dataRDD")
        attempts = self._attempts
        self._check_open()
        coordinator = attempts.coordinator
        if coordinator.feeding.round and coordinator.state.ending and not coordinator.state.cause:
            log.warning("All workers have returned already, so this train call feeds nothing.")
        source = source or self._open_stream(dataRDD)
        keeps_offsets, scope = (
            bool(stream and self._stream and self._stream.keeps_offsets),
            self._site.jobs.callers_scope(),
        )
        attempts.feed(
            TrainCall(source, held_out, qname, num_epochs, feed_timeout, cache, stream, scope, keeps_offsets),
            on_report,
        )
        self._wait(lambda now: stream or self._train_is_over(now, feed_timeout))
        return attempts.reporting.report

    def inference(
        self, dataRDD: RDD[Any] | DataFrame, feed_timeout: float = 600, qname: str = "input"
    ) -> RDD[Any] | DataFrame:
        """Scores an RDD or a DataFrame, and returns a lazy RDD with one result for each row, in the rows' order.

        The workers read with `ctx.get_data_feed(train_mode=False)`, and answer with `feed.batch_results`.
        `feed_timeout` and `qname` are as in `train`. Use the RDD before you call `shutdown`.

        Over Spark Connect it scores at once, and returns a DataFrame with the column "result".
        """
        self._check_feeding(feed_timeout, qname)
        source = self._engine.rows(dataRDD, "dataRDD")
        self._check_open()
        self._attempts.coordinator.leases.in_use = True
        self._wait(lambda now: True)
        coordinator = self._attempts.coordinator
        if coordinator.state.ended or coordinator.feeding.route is None:
            raise ClusterError("All workers have returned, so none is left to score rows.")
        return source.scored(inputs.ScoringTask(coordinator.feeding.route, qname, feed_timeout))

    def shutdown(
        self, ssc: StreamingContext | None = None, grace_secs: float = 0, timeout: float = 259200
    ) -> list[Any]:
        """Tells the workers that no more rows will come, waits for `map_fun` to return, and stops every process.

        Args:
            ssc: A StreamingContext, to wait for first.
            grace_secs: How much longer an evaluator may run.
            timeout: Seconds to wait for the workers; -1 is no limit.

        Returns:
            What each worker's `map_fun` has returned, by rank. A second call returns the same.

        Raises:
            ClusterError: Any failure that has not been raised yet.
        """
        grace = checks.seconds("grace_secs", grace_secs, zero=True)
        limit = math.inf if timeout == -1 else checks.seconds("timeout", timeout, zero=True)
        attempts, began = self._attempts, time.monotonic()
        if attempts.coordinator.state.stage < Stage.CLOSED:
            try:
                if ssc is not None:
                    self._wait_for_stream(ssc, began + limit)
                self._wait(partial(self._check_shutdown, began, limit, grace, [began]))
            finally:
                attempts.coordinator.close()
        return attempts.results()

    def __enter__(self) -> TFCluster:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.shutdown()
        else:
            self._attempts.abort()
            self._forget()

    def _open_stream(self, data: object) -> inputs.Stream:
        if self._stream and self._stream.keeps_offsets:
            raise ValueError(
                "A checkpoint_dir keeps the offsets of one stream. Give the next a cluster of its own."
            )
        self._stream = self._engine.stream(data, self._site.checkpoints.stream_folder)
        self._attempts.coordinator.on_end.append(self._stream.end)
        return self._stream

    def _check_feeding(self, feed_timeout: float, qname: str) -> None:
        checks.seconds("feed_timeout", feed_timeout)
        if not self._site.options.fed:
            raise ValueError(
                "With InputMode.TENSORFLOW the workers read their own data; use InputMode.SPARK to feed them."
            )
        if qname not in self._site.options.queues:
            raise ValueError(
                f"There is no queue {qname!r}. The cluster has {list(self._site.options.queues)}."
            )

    def _check_open(self) -> None:
        if self._attempts.coordinator.state.stage is Stage.CLOSED:
            raise ClusterError(
                "This cluster has been shut down, or has failed. Start another with TFCluster.run."
            )
        if self._site.jobs.is_stopped():
            self._wait(lambda now: False)

    def _wait(self, enough: Callable[[float], object]) -> None:
        try:
            self._attempts.wait(enough)
        finally:
            if self._attempts.coordinator.state.ended:
                self._forget()

    def _forget(self) -> None:
        self._attempts.let_go()
        self._site.checkpoints.release()
        if self in _open:
            _open.remove(self)

    def _train_is_over(self, now: float, feed_timeout: float) -> bool:
        coordinator = self._attempts.coordinator
        feeding, watchdog = coordinator.feeding, coordinator.watchdog
        if coordinator.all_returned():
            return coordinator.evaluating()  # Otherwise the nodes are about to end.
        if waiting := feeding.waiting_for_driver():
            # The others are given time to catch up, unless they are held up by the one that waits.
            settled = all(node.returned or node.role.rank in waiting for node in coordinator.state.workers)
            return settled or min(watchdog.quiet(now), now - watchdog.last_for_spark) > _STRAGGLER_SECONDS
        idle = min(watchdog.quiet(now), now - watchdog.last_on_offer)
        if idle <= feed_timeout or feeding.on_offer():
            return False
        stacks = watchdog.describe()
        log.warning(
            "All epochs have been fed, and the workers are still busy after %g s:\n%s", feed_timeout, stacks
        )
        return not coordinator.state.ending

    def _check_shutdown(
        self, began: float, limit: float, grace: float, noticed: list[float], now: float
    ) -> bool:
        coordinator = self._attempts.coordinator
        coordinator.no_more_work(grace)  # Each attempt has to hear it.
        quiet, now = coordinator.watchdog.quiet(now), time.monotonic()
        running = ", ".join(node.name for node in coordinator.state.workers if not node.returned)
        if running and now - began > limit:
            coordinator.watchdog.time_out(
                f"Timeout in shutdown: map_fun has not returned after {limit:g} s.",
                "If the workers need longer, raise shutdown's timeout; -1 is no limit.",
                final=True,
            )
        elif running and min(now - noticed[0], quiet) > max(NOTICE_SECONDS, (now - began) / 2):
            noticed[0] = now
            log.warning("shutdown is waiting for %s to return (%.0f s so far).", running, now - began)
        return False

    def _wait_for_stream(self, ssc: StreamingContext, deadline: float) -> None:
        """A DStream's pass ends when its context stops, and its context stops when the workers do."""
        try:
            while not (self._attempts.coordinator.state.ended or time.monotonic() > deadline):
                with self._attempts.aborting():
                    if ssc.awaitTerminationOrTimeout(0.1):  # type: ignore[func-returns-value, arg-type]
                        break
                self._wait(lambda now: True)
        finally:
            if self._stream:
                self._stream.end()
            ssc.stop(stopSparkContext=False, stopGraceFully=False)
