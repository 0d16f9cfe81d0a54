"""`ctx.strategy()`: TensorFlow's own strategies, mended for Keras 3 and for datasets that are shared out already."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context

from tfos_feed._worker import agreement, blame, keras_calls
from tfos_feed._worker.dataset import is_from_a_feed
from tfos_feed._worker.link import Link


class _ForKeras(tf.distribute.Strategy):
    _link: Link

    def reduce(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        """Keras reduces nests, scalars along axis 0, and the whole batch that it peeks at."""
        is_mean = str(getattr(reduce_op, "value", reduce_op)).upper() == "MEAN"
        # Workers' batches may differ in shape, and Keras only wants to see one.
        peeking = is_mean and keras_calls.is_building()

        def one(leaf: Any) -> Any:
            local = self.experimental_local_results(leaf)[0]
            if not (peeking or tf.is_tensor(local)):
                return super(_ForKeras, self).reduce(reduce_op, leaf, axis)
            if peeking or (is_mean and not (local.dtype.is_floating or local.dtype.is_complex)):
                return local
            return super(_ForKeras, self).reduce(reduce_op, leaf, None if local.shape.rank == 0 else axis)

        return tf.nest.map_structure(one, value)

    def experimental_distribute_dataset(self, dataset: Any, options: Any = None) -> Any:
        if self._link.briefing.workers > 1 and self._link.briefing.cluster_spec:
            agreement.check_before_fit(self._link, dataset)
        if not is_from_a_feed(dataset):
            return super().experimental_distribute_dataset(dataset, options)
        replicas = len(self.extended.worker_devices)
        if replicas > 1:
            dataset = dataset.flat_map(lambda *batch: _split(batch if len(batch) > 1 else batch[0], replicas))
        no_prefetch = tf.distribute.InputOptions(experimental_per_replica_buffer_size=0)
        return self.distribute_datasets_from_function(lambda _: dataset, options or no_prefetch)


def _split(batch: Any, replicas: int) -> Any:
    first = tf.nest.flatten(batch)[0]
    rows = first.nrows() if isinstance(first, tf.RaggedTensor) else tf.shape(first, tf.int64)[0]

    def part(replica: Any) -> Any:
        start, end = ((rows * n + replicas - 1) // replicas for n in (replica, replica + 1))
        return tf.nest.map_structure(lambda column: column[start:end], batch)

    return tf.data.Dataset.range(replicas).map(part)


def _logical_cpus() -> int:
    """How many replicas a worker without GPUs has: one, unless its CPU was split into logical devices."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    return (
        1
        if tf.config.get_visible_devices("GPU")
        else len(tf.config.get_logical_device_configuration(cpu) or [0])
    )


class _Trainers(tf.distribute.cluster_resolver.TFConfigClusterResolver):
    def cluster_spec(self) -> Any:
        jobs = super().cluster_spec().as_dict()
        return tf.train.ClusterSpec({job: jobs[job] for job in ("chief", "worker") if job in jobs})


class _Extended(CollectiveAllReduceExtended):
    def _initialize_local_devices(self, cluster_resolver: Any, worker_device: str) -> Any:
        if _logical_cpus() == 1:
            return super()._initialize_local_devices(cluster_resolver, worker_device)
        return tuple(f"{worker_device}/device:CPU:{number}" for number in range(_logical_cpus())), "CPU"


class _ManyWorkers(_ForKeras, tf.distribute.MultiWorkerMirroredStrategy):
    def __init__(self) -> None:
        options = tf.distribute.experimental.CommunicationOptions()
        tf.distribute.Strategy.__init__(self, _Extended(self, _Trainers(), options))
        for collectives in (self.extended._cross_device_ops, self.extended._host_cross_device_ops):
            for launcher in collectives._launchers:
                launcher._next_instance_key = partial(_instance_key, launcher, launcher._next_instance_key)


def _instance_key(launcher: Any, stock: Callable[[], Any]) -> Any:
    """Makes `steps_per_execution` work, where Keras calls a function with collectives inside a loop.

    TensorFlow hands each collective its key when the outermost function is called, and cannot get it
    through a loop to an inner function. There, the key is drawn when the collective runs.
    """
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    in_function = False
    while getattr(graph, "building_function", False):
        is_control_flow = getattr(graph, "is_control_flow_graph", False)
        if in_function and is_control_flow:
            draw = partial(launcher._collective_keys.get_instance_key, launcher._group_key, launcher._device)
            return tf.ensure_shape(tf.numpy_function(lambda: np.int32(draw()), [], tf.int32), [])  # noqa: B023
        in_function, graph = in_function or not is_control_flow, graph.outer_graph  # type: ignore[union-attr]
    return stock()


class _OneWorker(_ForKeras, tf.distribute.MirroredStrategy):
    def __init__(self) -> None:
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        super().__init__([device.name for device in devices])


class Strategies:
    def __init__(self, link: Link, release_port: Callable[[], None]) -> None:
        self._link, self._release_port = link, release_port
        self._many = link.briefing.workers > 1 and bool(link.briefing.cluster_spec) and link.rank is not None
        self._strategy: Any = None
        self._in_use = False

    def get(self) -> Any:
        self._in_use, self._link.in_lockstep = True, self._many
        return self._made()

    def prepare(self) -> None:
        """A dataset runs TensorFlow ops, and after those no strategy could be made."""
        if self._many and not _has_run_an_op():
            self._made()

    def warn_if_separate(self) -> None:
        if self._many and not self._in_use:
            self._in_use = True
            if not blame.stock_strategy_exists():
                self._link.warn(
                    "several workers read feed.dataset() and no strategy is in use, so they are training separate "
                    "models, each on its share of the rows. Build the model under ctx.strategy().scope()."
                )

    def _made(self) -> Any:
        if self._strategy is None:
            if self._many and _has_run_an_op():
                raise RuntimeError(
                    "ctx.strategy() has to come before TensorFlow runs any op, and making a layer, a variable or a "
                    "tensor does. Call it at the top of map_fun; later calls give the same object."
                )
            self._release_port()
            self._strategy = _ManyWorkers() if self._many else _OneWorker()
            self._strategy._link = self._link
        return self._strategy


def _has_run_an_op() -> bool:
    return context.context()._context_handle is not None
