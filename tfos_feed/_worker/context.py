"""`ctx`, the second argument of `map_fun`."""

from __future__ import annotations

import contextlib
import getpass
import os
import re
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from tfos_feed._core import options
from tfos_feed._wire.frames import Payload
from tfos_feed._worker import files
from tfos_feed._worker.feed import DataFeed
from tfos_feed._worker.framework import MakeFramework
from tfos_feed._worker.link import Link
from tfos_feed._worker.manager import WorkerManager

if TYPE_CHECKING:
    import keras
    import tensorflow as tf


def absolute_path(default_fs: str, working_dir: str, path: str) -> str:
    if re.match(r"[a-zA-Z][\w+.-]*:/", path):
        return path
    if path.startswith("/"):
        return default_fs + path
    if default_fs.startswith("file:"):
        return f"file://{working_dir.rstrip('/')}/{path}"
    home = f"/user/{getpass.getuser()}" if default_fs.startswith(("hdfs:", "viewfs:")) else ""
    return f"{default_fs}{home}/{path}"


class Context:
    """What `map_fun` gets as `ctx`: this worker's place in the cluster, its rows and its way to storage.

    Attributes:
        rank: This worker's number among those that train, or None on a parameter server or an evaluator.
        is_chief: Whether its rank is 0.
        num_workers: How many train.
        attempt: The number of restarts so far.
        executor_id, worker_num: The node's number.
        job_name, task_index, cluster_spec: Its role, as in `TF_CONFIG`.
        defaultFS, working_dir: The driver's default file system and folder.
        mgr: The node's Manager, with `get_queue(name)`, `get(key)` and `set(key, value)`.
        tmp_socket: Holds TensorFlow's port, after `TFCluster.run(..., release_port=False)`.
    """

    _current: ClassVar[Context | None] = None

    def __init__(self, link: Link, make_framework: MakeFramework) -> None:
        briefing, role = link.briefing, link.briefing.role
        self._link = link
        self._framework = make_framework(link, self.release_port)
        self.executor_id = self.worker_num = role.executor_id
        self.job_name, self.task_index = role.job_name, role.task_index
        self.cluster_spec, self.num_workers = briefing.cluster_spec, briefing.workers
        self.defaultFS, self.working_dir = briefing.default_fs, briefing.working_dir
        self.rank, self.is_chief = role.rank, role.rank == 0
        self.attempt = briefing.attempt
        self.mgr = WorkerManager(link, self._framework)
        self.tmp_socket = socket.socket(fileno=link.setup.tf_socket) if link.setup.tf_socket >= 0 else None

    def get_data_feed(
        self,
        train_mode: bool = True,
        qname_in: str = "input",
        qname_out: str = "output",
        input_mapping: Mapping[str, str] | None = None,
    ) -> DataFeed:
        """This worker's rows.

        Args:
            train_mode: False to score the rows of `cluster.inference`.
            qname_in, qname_out: The queues for rows and for results.
            input_mapping: A dict from a column to a name. `next_batch` then gives a list of values for each name.
        """
        return DataFeed(self.mgr, train_mode, qname_in, qname_out, input_mapping)

    def absolute_path(self, path: str) -> str:
        """`path` as a full URI on the driver's default file system."""
        return absolute_path(self.defaultFS, self.working_dir, os.fspath(path))

    def release_port(self) -> None:
        """Frees the port that `tmp_socket` holds, for TensorFlow to listen on."""
        if self.tmp_socket is not None:
            self.tmp_socket.close()
            self.tmp_socket = None

    def strategy(
        self,
        communication_options: tf.distribute.experimental.CommunicationOptions | None = None,
        *,
        batch_norm: str = options.GLOBAL_BATCH_NORM,
    ) -> tf.distribute.Strategy:
        """The `tf.distribute` strategy for this cluster, under which Keras 3 gives one process's result.

        It is always the same object, so give its options in the first call. `batch_norm` says whose rows a
        `BatchNormalization` takes its statistics from: "global" for the whole step's, "local" for each replica's own.
        """
        return self._framework.strategy(communication_options, batch_norm)

    def local_model(self, model: keras.Model) -> keras.Model:
        """A copy outside the strategy, which one worker alone can fit, evaluate or predict with."""
        return self._framework.local_model(model)

    @contextlib.contextmanager
    def output_dir(self, uri: str | os.PathLike[str]) -> Iterator[str]:
        """A local folder, whose content the chief publishes to `uri` when the block succeeds.

        `uri` is any place that Spark can write. Every worker may enter the block.

        Example:
            with ctx.output_dir("s3a://bucket/model") as folder:
                model.save(f"{folder}/model.keras")
        """
        with files.output_dir(self._link, os.fspath(uri), self.is_chief) as folder:
            yield folder

    def input_path(self, uri: str | os.PathLike[str]) -> str:
        """A local copy of a file or folder that Spark can read. It lasts as long as the node."""
        return files.download(self._link, os.fspath(uri))

    def report(self, values: Mapping[str, Any]) -> bool:
        """Sends a dict to the driver's `on_report`. False once the driver has stopped the training."""
        if not isinstance(values, Mapping):
            raise TypeError(f"ctx.report takes a dict, not {type(values).__name__}.")
        link = self._link
        with link.saving():
            plain = {name: _plain(value) for name, value in values.items()}
            stop = link.reports.report(link.name, Payload.of(plain))
        if stop and link.rank is not None:
            link.stop.halt()
        return not stop

    def report_callback(self) -> keras.callbacks.Callback:
        """A Keras callback that reports each epoch's logs, and ends `fit` when the driver says so."""
        return self._framework.report_callback(self.report)

    def checkpoint_callback(
        self, every_steps: int | None = None, every_seconds: float | None = None
    ) -> keras.callbacks.Callback:
        """A Keras callback that saves to, and resumes from, the cluster's `checkpoint_dir`.

        It saves after each epoch, and within one after `every_steps` or `every_seconds`. A loop of your own calls its
        `restore(model, optimizer)` first, `step()` after each step, and `save(epoch)` after each epoch.

        Example:
            model.fit(dataset, epochs=feed.num_epochs, callbacks=[ctx.checkpoint_callback(every_seconds=600)])
        """
        if every_steps is not None:
            options.whole("every_steps", every_steps, 1)
        if every_seconds is not None:
            options.seconds("every_seconds", every_seconds)
        return self._framework.checkpoint_callback(self.mgr._saver, every_steps, every_seconds)

    @contextlib.contextmanager
    def _saving_to(self, uri: str, publishes: bool) -> Iterator[str]:
        """For a block of our own, all of which is saving."""
        with self._link.saving(), files.output_dir(self._link, uri, publishes) as folder:
            yield folder

    def _call(self, map_fun: Callable[[Any, Context], Any], tf_args: Any) -> Any:
        argv, value = sys.argv, None
        Context._current = self
        self._framework.before_map_fun()
        # TensorFlow's import fails on anything but strings there.
        if isinstance(tf_args, list) and all(isinstance(each, str) for each in tf_args):
            sys.argv = tf_args
        try:
            value = map_fun(tf_args, self)
        except SystemExit as ending:
            if ending.code not in (0, None):
                raise
        finally:
            sys.argv, Context._current = argv, None
        for finish in self._link.before_return:
            finish()
        self.mgr._rows.done = True
        self.mgr._rows.scoring.finish(wait=False)
        self.mgr._position.leave(for_good=True)
        return value


def _plain(value: Any) -> Any:
    """Tensors as numbers or arrays, so that the driver needs no TensorFlow to read them."""
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.item() if getattr(value, "shape", None) == () else value
