"""A model's `train_function` and `test_function`: they take the batches, and know when all workers are out of rows.

Where a step has just one collective, workers do not ask one another whether batches are left. One that has none joins
that collective with zeros: a sum of no rows ends the epoch, and otherwise it takes the others' update. Any other step
is preceded by the question, and a worker without rows takes it on an empty batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfos_feed._worker.keras import internals, replica, starting
from tfos_feed._worker.keras.program import Batches, Kind, Program
from tfos_feed._worker.keras.team import Team
from tfos_feed._worker.tf_data import slicing
from tfos_feed._worker.tf_data.dataset import FeedDataset, lineage_of


class OwnBatches:
    """A feed's dataset as `fit` and `evaluate` get it: this worker's batches, with no strategy in between."""

    def __init__(self, dataset: FeedDataset) -> None:
        self.dataset, self.element_spec = dataset, dataset.element_spec

    def __iter__(self) -> "_OwnIterator":
        return _OwnIterator(self.dataset)


class _OwnIterator:
    def __init__(self, dataset: FeedDataset) -> None:
        self._dataset, self.specs = dataset, specs_of(OwnBatches(dataset))
        self.pads_to_longest = lineage_of(dataset).pads_to_longest and bool(slicing.open_axes(self.specs))
        self.program: Program | None = None

    @functools.cached_property
    def _batches(self) -> Iterator[Any]:
        return iter(self._dataset)

    def __next__(self) -> Any:
        return next(self._batches)


def specs_of(dataset: Any) -> Batches:
    """For batches of any size. `dataset` is distributed, or an iterator of such."""
    return tuple(map(slicing.for_any_rows, internals.specs_by_replica(dataset.element_spec)))


class Steps:
    def __init__(self, model: keras.Model, team: Team, kind: Kind) -> None:
        self._model, self._team, self._kind = model, team, kind
        call = "fit" if kind == "train" else "evaluate"
        self._label = f"a step of {call}" if team.workers > 1 else None
        self._programs: list[tuple[Batches, Program]] = []
        self._known_metrics: set[int] = (
            set()
        )  # Of programs, by id, whose metrics `WholeMetrics` has been told of.
        self._has_started = False

    @property
    def metrics(self) -> list[keras.Metric]:
        return [metric for _, program in self._programs for metric in program.metrics]

    def __call__(self, iterator: Any) -> Any:
        taken = []
        with self._as_in_fit():
            self._team.link.stepping = self._label
            try:
                for _ in range(self._model.steps_per_execution):
                    taken = [self._take_step(iterator)]
            except StopIteration:
                if not taken:
                    raise
            finally:
                self._team.link.stepping = None
        return taken[0]

    def program(self, specs: Batches) -> Program:
        if not any(specs == known for known, _ in self._programs):
            self._programs.append((specs, Program(self._model, self._team, self._kind, specs)))
        return next(program for known, program in self._programs if specs == known)

    def _as_in_fit(self) -> contextlib.AbstractContextManager[None]:
        """`train_on_batch` comes here without a `fit` around it."""
        team, has_started, self._has_started = self._team, self._has_started, True
        if team.whole_metrics.is_on or team.replicas == 1:
            return contextlib.nullcontext()
        if not has_started:
            starting.take_weights(self._model, team)
        return team.whole_metrics.during([*self._model.metrics, *self.metrics])

    def _take_step(self, iterator: Any) -> Any:
        if isinstance(iterator, _OwnIterator):
            return self._take_own_step(iterator)
        if isinstance(iterator, tf.distribute.DistributedIterator):
            optional = iterator.get_next_as_optional()
            if not optional.has_value():
                raise StopIteration
            batches = self._team.strategy.experimental_local_results(optional.get_value())
            return self._run(self.program(specs_of(iterator)), slicing.without_optionals(batches))
        batch = slicing.as_tensors(next(iterator))
        return self._run(self.program((slicing.for_any_rows(slicing.spec_of(batch)),)), (batch,))

    def _take_own_step(self, iterator: _OwnIterator) -> Any:
        program = iterator.program = iterator.program or self.program(iterator.specs)
        self._team.link.stepping, label = (
            None,
            self._team.link.stepping,
        )  # A wait for rows is none for the others.
        batch = next(iterator, None)
        self._team.link.stepping = label
        if self._team.workers == 1:
            if batch is None:
                raise StopIteration
        elif iterator.pads_to_longest or not program.can_be_joined:
            batch = self._agree_on_a_step(
                iterator, slicing.empty(iterator.specs[0]) if batch is None else batch
            )
        elif batch is None:
            return program.join()
        return self._run(program, (batch,))

    def _agree_on_a_step(self, iterator: _OwnIterator, batch: Any) -> Any:
        """Raises StopIteration if no worker has rows. With `pad=True`, rows are padded to the step's longest."""
        team, leaves = self._team, tf.nest.flatten(batch)
        axes = slicing.open_axes(iterator.specs) if iterator.pads_to_longest else []
        told = np.zeros((team.workers, 1 + len(axes)), np.float32)
        told[team.rank] = int(slicing.rows(batch)), *(leaves[leaf].shape[axis] for leaf, axis in axes)
        rows, *longest = self._add_up(told.shape)(tf.constant(told)).numpy().max(0).astype(int)
        if not rows:
            raise StopIteration
        for (leaf, axis), length in zip(axes, longest, strict=True):
            shape = [length if at == axis else size for at, size in enumerate(leaves[leaf].shape)]
            leaves[leaf] = slicing.widened(leaves[leaf], shape[1:])
        return tf.nest.pack_sequence_as(batch, leaves) if axes else batch

    @functools.cached_property
    def _add_up(self) -> Callable[[tuple[int, ...]], Callable[[tf.Tensor], tf.Tensor]]:
        """For a shape, a function that sums a tensor over the workers."""

        def add_up(told: tf.Tensor) -> tf.Tensor:
            return self._team.exchange.sum([told * float(replica.local_number() == 0)])[0][0]

        @functools.cache
        def traced(shape: tuple[int, ...]) -> Callable[[tf.Tensor], tf.Tensor]:
            spec = tf.TensorSpec(shape)
            return internals.unchecked(
                tf.function(self._team.on_replicas(add_up)).get_concrete_function(spec), (spec,)
            )

        return traced

    def _run(self, program: Program, batches: Batches) -> Any:
        logs = program.run(batches)
        if id(program) not in self._known_metrics:
            self._known_metrics.add(id(program))
            self._team.whole_metrics.add(program.metrics)
        return logs


def steps_of(model: keras.Model) -> list[Steps]:
    return [each for each in (model.train_function, model.test_function) if isinstance(each, Steps)]
