"""`ctx.strategy()`: TensorFlow's own strategies, mended for Keras 3 and for datasets that are shared out already."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfos_feed._core import gpus, placement
from tfos_feed._core import options as _options
from tfos_feed._host import port_filter
from tfos_feed._host.gpus import in_the_container
from tfos_feed._tensorflow import dataset as datasets
from tfos_feed._tensorflow import slicing
from tfos_feed._tensorflow.aliases import TensorNest
from tfos_feed._tensorflow.keras import internals, loops, patches, replica, steps
from tfos_feed._tensorflow.keras.team import Team
from tfos_feed._worker import exceptions
from tfos_feed._worker.link import Link

Options = tf.distribute.experimental.CommunicationOptions
Implementation = tf.distribute.experimental.CommunicationImplementation


class _ForKeras(tf.distribute.Strategy):
    team: Team

    @property
    def num_replicas_in_sync(self) -> int:
        return 1 if replica.counts_one() else super().num_replicas_in_sync

    def run(self, fn: Any, args: Any = (), kwargs: Any = None, options: Any = None) -> Any:
        tf.autograph.experimental.do_not_convert(patches.install)()
        if not isinstance(fn, tf.types.experimental.GenericFunction):  # That is traced only once.
            self.team.with_own_statistics.clear()
        result = super().run(fn, args, kwargs, options)
        if self.team.with_own_statistics:
            super().run(tf.autograph.experimental.do_not_convert(loops.merge_statistics), (self.team,))
        return result

    def reduce(self, reduce_op: tf.distribute.ReduceOp, value: Any, axis: int | None = None) -> Any:
        """Keras reduces nests, and scalars along axis 0."""
        is_mean = str(getattr(reduce_op, "value", reduce_op)).upper() == "MEAN"

        def one(leaf: Any) -> Any:
            local = self.experimental_local_results(leaf)[0]
            if not tf.is_tensor(local):
                return super(_ForKeras, self).reduce(reduce_op, leaf, axis)
            if is_mean and not (local.dtype.is_floating or local.dtype.is_complex):
                return local
            return super(_ForKeras, self).reduce(reduce_op, leaf, None if local.shape.rank == 0 else axis)

        return tf.nest.map_structure(one, value)

    def experimental_distribute_dataset(self, dataset: tf.data.Dataset, options: Any = None) -> Any:
        if not datasets.is_from_a_feed(dataset):
            return super().experimental_distribute_dataset(dataset, options)
        if datasets.lineage_of(dataset).is_for_steps:
            return steps.OwnBatches(dataset)
        replicas = self.team.local_replicas
        self.team.link.pipelines.may_read_ahead = True
        if replicas > 1:
            dataset = dataset.flat_map(lambda *batch: _split(batch if len(batch) > 1 else batch[0], replicas))
        no_prefetch = tf.distribute.InputOptions(experimental_per_replica_buffer_size=0)
        return self.distribute_datasets_from_function(lambda _: dataset, options or no_prefetch)


def _split(batch: TensorNest, replicas: int) -> Any:
    return tf.data.Dataset.range(replicas).map(lambda number: slicing.part(batch, number, replicas))


def _logical_cpus() -> int:
    """How many replicas a worker without GPUs has: one, unless its CPU was split into logical devices."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    return (
        1
        if tf.config.get_visible_devices("GPU")
        else len(tf.config.get_logical_device_configuration(cpu) or [0])
    )


class _Trainers(tf.distribute.cluster_resolver.TFConfigClusterResolver):
    def cluster_spec(self) -> tf.train.ClusterSpec:
        jobs = super().cluster_spec().as_dict()
        return tf.train.ClusterSpec({job: jobs[job] for job in ("chief", "worker") if job in jobs})


class _ManyWorkers(_ForKeras, tf.distribute.MultiWorkerMirroredStrategy):
    def __init__(self, link: Link, options: Any) -> None:
        role, spec = link.briefing.role, link.briefing.cluster_spec
        hosts = set(placement.hosts(spec))
        # A host with several addresses may call from another than the one that it is called at.
        sources = set(filter(None, map(port_filter.source_address, hosts)))
        everyones = link.gather("strategy", (sources, _own_gpus(placement.host(role, spec))))
        if options.implementation == Implementation.AUTO and gpus.can_use_nccl([own for _, own in everyones]):
            options = options.merge(Options(implementation=Implementation.NCCL))
        internals.tune_for_collectives()
        with port_filter.guarding(placement.port(role, spec), hosts.union(*(each for each, _ in everyones))):
            if _logical_cpus() == 1:
                super().__init__(_Trainers(), options)
            else:
                extended = internals.collective_extended_on(self, _logical_cpus(), _Trainers(), options)
                tf.distribute.Strategy.__init__(self, extended)
        internals.mend_collectives_in_loops(self)
        self.team = Team(self, link, options)


def _own_gpus(host: str) -> gpus.Gpus:
    """By the names that everyone knows them by."""
    numbers = [device.name.rpartition(":")[2] for device in tf.config.get_visible_devices("GPU")]
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [listed.split(",")[int(number)] if listed else number for number in numbers]
    return tuple(gpus.identity(name, host, in_the_container()) for name in names)


class _OneWorker(_ForKeras, tf.distribute.MirroredStrategy):
    def __init__(self, link: Link, options: Any) -> None:
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        super().__init__([device.name for device in devices])
        are_whole_gpus = len(devices) == len(tf.config.get_visible_devices("GPU"))
        if options.implementation == Implementation.AUTO and are_whole_gpus:
            options = options.merge(Options(implementation=Implementation.NCCL))
        self.team = Team(self, link, options)


class Strategies:
    def __init__(self, link: Link, release_port: Callable[[], None]) -> None:
        self._link, self._release_port = link, release_port
        self._strategy: Any = None
        self._in_use = False

    def get(
        self, options: Any = None, batch_norm: str = _options.GLOBAL_BATCH_NORM
    ) -> tf.distribute.Strategy:
        if not isinstance(options, type(Options()) | None):
            raise TypeError(
                f"communication_options must be tf.distribute.experimental.CommunicationOptions, not {options!r}."
            )
        _options.batch_norm(batch_norm)
        if options is not None and self._strategy is not None:
            raise ValueError(
                "The strategy has been made already, by ctx.strategy() or feed.dataset(). Give "
                "communication_options in a call before those, at the top of map_fun."
            )
        self._link.in_lockstep = self._link.has_peers
        team = self._made(options).team
        if not self._in_use:
            self._in_use, team.local_norm = True, batch_norm == "local"
        elif batch_norm is not _options.GLOBAL_BATCH_NORM and team.local_norm != (batch_norm == "local"):
            raise ValueError(
                "The strategy is in use already. Give batch_norm in the first call of ctx.strategy()."
            )
        return team.strategy

    def prepare(self) -> None:
        """A dataset runs TensorFlow ops, and after those no strategy could be made."""
        if self._link.has_peers and not internals.has_run_an_op():
            self._made()

    def warn_if_separate(self) -> None:
        link = self._link
        if link.has_peers and not self._in_use and not exceptions.stock_strategy_exists(link.has_strategy):
            link.warn(
                "several workers read feed.dataset() and no strategy is in use, so they are training separate "
                "models, each on its share of the rows. Build the model under ctx.strategy().scope()."
            )

    def _made(self, options: Any = None) -> tf.distribute.Strategy:
        if self._strategy is None:
            link = self._link
            if link.has_peers and internals.has_run_an_op():
                raise RuntimeError(
                    "ctx.strategy() has to come before TensorFlow runs any op, and making a layer, a variable or a "
                    "tensor does. Call it at the top of map_fun; later calls give the same object."
                )
            self._release_port()
            link.has_strategy = True
            self._strategy = (_ManyWorkers if link.has_peers else _OneWorker)(link, options or Options())
            replica.allow_working_alone(self._strategy.extended)
        return self._strategy
