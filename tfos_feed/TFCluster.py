"""Starts TensorFlow workers on Spark's executors, and feeds them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfos_feed._core.options import QUEUE_BYTES, ClusterOptions, InputMode
from tfos_feed._core.report import TrainReport
from tfos_feed._driver.cluster import TFCluster, start
from tfos_feed._spark.engines import engine_for

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    from tfos_feed._worker.context import Context

__all__ = ["InputMode", "TFCluster", "TrainReport", "run"]


def run(
    sc: SparkContext | SparkSession,
    map_fun: Callable[[Any, Context], Any],
    tf_args: Any,
    num_executors: int,
    num_ps: int = 0,
    tensorboard: bool = False,
    input_mode: int | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    driver_ps_nodes: bool = False,
    master_node: str | None = None,
    reservation_timeout: float = 600,
    queues: Sequence[str] = ("input", "output", "error"),
    eval_node: bool = False,
    release_port: bool = True,
    *,
    queue_bytes: int = QUEUE_BYTES,
    env: Mapping[str, str] | None = None,
    max_restarts: int = 0,
    retry_on: Callable[[BaseException], bool] | None = None,
    before_restart: Callable[[BaseException], object] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    resume: bool | None = None,
    min_workers: int | None = None,
    keep_warm: float = 0,
) -> TFCluster:
    """Starts `num_executors` nodes, each of which runs `map_fun(tf_args, ctx)` in a process of its own.

    Args:
        sc: A SparkContext or a SparkSession.
        map_fun: The worker's program. `help(ctx)` shows what it gets; `shutdown()` gives what it returns.
        tf_args: Anything that can be pickled. A list of strings also becomes the worker's `sys.argv`.
        num_executors: The number of nodes, whatever the number of executors or cores.
        num_ps: How many of them are parameter servers.
        tensorboard: Starts TensorBoard beside the chief. See `cluster.tensorboard_url()`.
        input_mode: `InputMode.TENSORFLOW` forbids feeding.
        log_dir: What TensorBoard shows, on the chief's host. By default a temporary folder.
        driver_ps_nodes: Runs the parameter servers on the driver's host.
        master_node: A job name for rank 0, such as "chief".
        reservation_timeout: Seconds for all nodes to start.
        queues: The names of the queues of `ctx.mgr`.
        eval_node: Makes one node an evaluator.
        release_port: With False, TensorFlow's port is held until `ctx.release_port()`.
        queue_bytes: How many bytes of rows each node queues for its worker.
        env: Environment variables for the workers. They are never logged.
        max_restarts: How often all nodes start again after a failure that may be temporary.
        retry_on: Gets such an error, and says whether to restart, in place of our own rules.
        before_restart: Gets the error, on the driver, before each restart.
        checkpoint_dir: Where `ctx.checkpoint_callback()` saves and resumes. Any place that Spark can write.
        resume: Whether to go on from what is there. By default only an unfinished run of the same `tf_args` does.
        min_workers: A restart may have as few workers as this, if executors have been lost.
        keep_warm: Seconds for which each executor keeps an interpreter with Keras imported, so that the next
            cluster or restart need not import it again. It holds about 800 MB.

    Returns:
        The running cluster, once every worker has loaded `map_fun`.

    Raises:
        StartupError: The nodes did not all start.

    Example:
        def main(args, ctx):
            feed = ctx.get_data_feed()
            with ctx.strategy().scope():
                model = build_and_compile()
            model.fit(feed.dataset(64, columns=("image", "label")), epochs=feed.num_epochs)

        with TFCluster.run(spark, main, None, 2) as cluster:
            print(cluster.train(df, num_epochs=3))
    """
    engine = engine_for(sc)
    if isinstance(queues, str):
        raise TypeError(f"queues must be a list of names, not {queues!r}.")
    options = ClusterOptions(
        num_executors=num_executors,
        num_ps=num_ps,
        tensorboard=tensorboard,
        input_mode=input_mode,
        log_dir=None if log_dir is None else os.fspath(log_dir),
        driver_ps_nodes=driver_ps_nodes,
        master_node=master_node,
        reservation_timeout=reservation_timeout,
        queues=tuple(queues),
        eval_node=eval_node,
        release_port=release_port,
        queue_bytes=queue_bytes,
        env={} if env is None else env,
        max_restarts=max_restarts,
        retry_on=retry_on,
        before_restart=before_restart,
        checkpoint_dir=None if checkpoint_dir is None else os.fspath(checkpoint_dir),
        resume=resume,
        min_workers=min_workers,
        keep_warm=keep_warm,
    )
    return start(engine, map_fun, tf_args, options)
