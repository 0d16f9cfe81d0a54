"""Starts TensorFlow workers on Spark's executors, and feeds them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tfos_feed._core.options import QUEUE_BYTES, ClusterOptions, InputMode
from tfos_feed._core.report import TrainReport
from tfos_feed._driver.cluster import TFCluster, start
from tfos_feed._spark.engines import engine_for

__all__ = ["InputMode", "TFCluster", "TrainReport", "run"]


def run(
    sc: Any,
    map_fun: Callable[[Any, Any], Any],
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
    retry_on: Callable[[Any], bool] | None = None,
    before_restart: Callable[[Any], object] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    resume: bool | None = None,
    min_workers: int | None = None,
) -> TFCluster:
    """Starts `num_executors` nodes, each of which runs `map_fun(tf_args, ctx)` in a process of its own.

    `sc` is a SparkContext or a SparkSession. docs/api.md describes every argument.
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
    )
    return start(engine, map_fun, tf_args, options)
