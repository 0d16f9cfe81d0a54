"""A model's `train_function` and `test_function`: they take the batches, and know when all workers are out of rows.

Where a step has just one collective, workers do not ask one another whether batches are left. One that has none joins
that collective with zeros: if all do, the epoch ends, and otherwise it takes the others' update. Any other step
is preceded by the question, and a worker without rows takes it on an empty batch.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfos_feed._tensorflow import slicing
from tfos_feed._tensorflow.aliases import TensorNest
from tfos_feed._tensorflow.dataset import FeedDataset, batches_of, lineage_of
from tfos_feed._tensorflow.keras import internals, replica, starting
from tfos_feed._tensorflow.keras.program import Program
from tfos_feed._tensorflow.keras.team import Team
from tfos_feed._tensorflow.keras.tracing import Batches, Kind


class OwnBatches:
    """A feed's dataset as `fit` and `evaluate` get it: this worker's batches, with no strategy in between."""

    def __init__(self, dataset: FeedDataset) -> None:
        self.dataset, self.element_spec = dataset, dataset.element_spec

    def __iter__(self) -> _OwnIterator:
        return _OwnIterator(self.dataset)


class _OwnIterator:
    def __init__(self, dataset: FeedDataset) -> None:
        self._dataset, self.element_spec = dataset, dataset.element_spec
        self.open_axes = slicing.open_axes(self.element_spec) if lineage_of(dataset).pads_to_longest else []
        self.program: Program | None = None

    @functools.cached_property
    def _batches(self) -> Iterator[TensorNest]:
        return batches_of(self._dataset)

    def __next__(self) -> TensorNest:
        return next(self._batches)


class Steps:
    def __init__(self, model: keras.Model, team: Team, kind: Kind) -> None:
        self._model, self._team, self._kind = model, team, kind
        call = "fit" if kind == "train" else "evaluate"
        self._label = f"a step of {call}" if team.workers > 1 else None
        self._programs: list[tuple[Batches, Program]] = []
        self._known_metrics: set[int] = (
            set()
        )  # Of programs, by id, whose metrics `WholeMetrics` has been told of.
        self._given_spec: list[
            tf.TypeSpec
        ] = []  # Of the last batch that came without a dataset, if there was one.
        self._has_started = False

    @property
    def metrics(self) -> list[keras.Metric]:
        return [metric for _, program in self._programs for metric in program.metrics]

    def __call__(self, iterator: Iterator[TensorNest]) -> Any:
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

    def _program(self, specs: Batches) -> Program:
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

    def _take_step(self, iterator: Iterator[TensorNest]) -> Any:
        if isinstance(iterator, _OwnIterator):
            return self._take_own_step(iterator)
        if isinstance(iterator, tf.distribute.DistributedIterator):
            optional = iterator.get_next_as_optional()
            if not optional.has_value():
                raise StopIteration
            batches = slicing.without_optionals(
                self._team.strategy.experimental_local_results(optional.get_value())
            )
            if self._team.replicas == 1:  # As in Keras, the batch's size is known until it changes.
                return self._take_given_step(batches[0])
            return self._run(self.program_for(iterator), batches)
        return self._take_given_step(slicing.as_tensors(next(iterator)))

    def _take_given_step(self, batch: TensorNest) -> Any:
        """For `train_on_batch`. All workers go by one spec, which is widened to fit each batch of any of them."""
        seen = self._team.gather("shapes", slicing.spec_of(batch))
        spec = slicing.common_spec([*self._given_spec, *seen]) or slicing.common_spec(seen)
        if spec is None:
            raise ValueError(f"The workers' batches differ in their structure or their types: {seen}.")
        self._given_spec = [spec]
        return self._run(self._program(self._for_replicas((spec,))), (batch,))

    def _for_replicas(self, specs: Batches) -> Batches:
        """Several replicas take batches of any size. One keeps a size that the program may count on."""
        return specs if self._team.replicas == 1 else tuple(map(slicing.for_any_rows, specs))

    def program_for(self, dataset: tf.data.Dataset) -> Program:
        """`dataset` is distributed, or an iterator of such."""
        specs = internals.specs_by_replica(dataset.element_spec)
        return self._program(self._for_replicas(tuple(map(slicing.without_optionals, specs))))

    def _take_own_step(self, iterator: _OwnIterator) -> Any:
        program = iterator.program = iterator.program or self.program_for(iterator)
        self._team.link.stepping, label = (
            None,
            self._team.link.stepping,
        )  # A wait for rows is none for the others.
        batch = next(iterator, None)
        self._team.link.stepping = label
        if self._team.workers == 1:
            if batch is None:
                raise StopIteration
        elif iterator.open_axes or not program.can_be_joined:
            batch = self._agree_on_a_step(iterator, batch)
        elif batch is None:
            return program.join()
        return self._run(program, (batch,))

    def _agree_on_a_step(self, iterator: _OwnIterator, batch: TensorNest) -> Any:
        """Raises StopIteration if no worker has a batch. With `pad=True`, rows are padded to the step's longest."""
        team, axes, has_a_batch = self._team, iterator.open_axes, batch is not None
        batch = batch if has_a_batch else slicing.empty(iterator.element_spec)
        leaves, told = tf.nest.flatten(batch), np.zeros((team.workers, 1 + len(axes)), np.float32)
        told[team.rank] = has_a_batch, *(leaves[leaf].shape[axis] for leaf, axis in axes)
        anyone_has, *longest = self._add_up(told.shape)(tf.constant(told)).numpy().max(0).astype(int)
        if not anyone_has:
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
