"""The worker's process: takes on the task's surroundings, runs `map_fun`, and says how that ended."""

import atexit
import contextlib
import logging
import os
import pickle
import sys
import threading
from typing import Any

from tfos_feed._core import placement
from tfos_feed._core.failures import Failure
from tfos_feed._core.messages import WorkerSetup
from tfos_feed._host import keras_setup, libc
from tfos_feed._tensorflow.framework import TensorFlow
from tfos_feed._worker import dumps, exceptions
from tfos_feed._worker.context import Context
from tfos_feed._worker.link import Link


def main() -> None:
    libc.die_with_parent()
    libc.reuse_freed_memory()
    setup: WorkerSetup = pickle.load(sys.stdin.buffer)
    dumps.enable(setup.stacks)
    link = Link(setup)
    _log_at(link.briefing.log_level)
    os.environ["no_grpc_proxy"] = placement.past_the_proxy(link.briefing.cluster_spec, os.environ)  # noqa: SIM112
    if program := _load(link):
        link.members.loaded(setup.name)
        _run(link, *program)
    # Peers may still need this process: TensorFlow's coordination service lives in the chief.
    link.driver.wait_for_release()
    _exit()


def _load(link: Link) -> tuple[Any, Any] | None:
    """`map_fun` and `tf_args`, or None once the reason has been reported."""
    try:
        keras_setup.choose_tensorflow()
    except RuntimeError as error:
        link.put_error(Failure("startup", f"{link.name} cannot start: {error}", link.name))
        return None
    try:
        _be_like_a_task(link.setup)
        map_fun, tf_args = pickle.loads(link.briefing.program)
    except BaseException as error:
        link.put_error(exceptions.for_loading(link.name, error))
        return None
    return map_fun, tf_args


def _run(link: Link, map_fun: Any, tf_args: Any) -> None:
    from pyspark import cloudpickle

    context = Context(link, TensorFlow)
    try:
        value = context._call(map_fun, tf_args)
    except BaseException as error:
        return link.fail(error)
    try:
        result = cloudpickle.dumps(value)
    except Exception as error:
        text = f"{type(error).__name__}: the value that map_fun returned cannot be pickled: {error}"
        return link.put_error(Failure("raised", text, link.name))
    _flush()
    link.members.returned(link.name, result)


def _log_at(level: int) -> None:
    """The driver's level, with no handler, so that `logging.basicConfig` in `map_fun` still works."""
    logging.root.setLevel(level)
    if logging.lastResort:
        logging.lastResort.setLevel(level)


def _be_like_a_task(setup: WorkerSetup) -> None:
    from pyspark import Broadcast, SparkFiles

    SparkFiles._root_directory, SparkFiles._is_running_on_worker = setup.spark_files, True
    registry = sys.modules[Broadcast.__module__]._broadcastRegistry
    registry.update({number: Broadcast(path=path) for number, path in setup.broadcasts.items()})


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _exit() -> None:
    """Python's own ending, but not TensorFlow's, which waits for peers that are leaving too."""
    with contextlib.suppress(Exception):
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush()
    os._exit(0)
