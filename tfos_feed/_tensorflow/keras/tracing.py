"""A model's `train_step` or `test_step` as a graph, with a `Step` of one's choice around it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import keras
import tensorflow as tf

from tfos_feed._tensorflow import noise, slicing
from tfos_feed._tensorflow.aliases import TensorNest, Variable
from tfos_feed._tensorflow.keras import gathering, internals, known, mirroring, replica
from tfos_feed._tensorflow.keras.team import Team

Kind = Literal["train", "test"]
Batches = tuple[Any, ...]  # This worker's batch, or one for each of its replicas.
MakeStep = Callable[[tf.Tensor], replica.Step]  # From the number of a replica's rows.


@dataclass(frozen=True)
class Traced:
    run: Callable[..., Any]
    steps: dict[int, Any]  # Of each of this worker's replicas. With `run_eagerly`, those of the last run.
    collectives: int = 0  # In one replica's.
    graph: tf.Graph = None


class Tracer:
    def __init__(self, model: keras.Model, team: Team, kind: Kind, specs: Batches) -> None:
        self.model, self.team, self._method, self._specs = model, team, f"{kind}_step", specs
        self.is_stock = known.has_stock_step(model, self._method)
        self._made: list[Variable] = []  # Variables that tracing has made, and that nothing else may hold.

    def on_own_rows(self, make: MakeStep) -> Traced:
        """A function of this worker's `Batches`."""

        def in_replica(*batches: Any) -> Any:
            return self._own_part(batches), replica.number(), None

        return self._trace(make, self._specs, in_replica)

    def on_given_rows(self, make: MakeStep) -> Traced:
        """A function of one batch. Each replica takes all of it, and all draw the same random numbers."""
        common_seed = self.team.next_common_seed()
        return self._trace(make, self._specs[:1], lambda batch: (batch, 0, common_seed))

    @functools.cached_property
    def gather(self) -> Callable[..., Any]:
        """From this worker's `Batches` to the whole step's batch."""

        def gather(*batches: Any) -> Any:
            return gathering.Gatherer(self.team.exchange, tf.constant(1.0)).gather(self._own_part(batches))

        return tf.function(self.team.on_replicas(gather)).get_concrete_function(*self._specs)

    def _own_part(self, batches: Batches) -> TensorNest:
        if len(batches) > 1:
            return batches[replica.local_number()]
        return slicing.part(batches[0], replica.local_number(), self.team.local_replicas)

    def _trace(
        self, make: MakeStep, specs: Batches, share: Callable[..., tuple[Any, int, int | None]]
    ) -> Traced:
        """`share` gives a replica its batch, its stream of random numbers, and a seed for ops that have none."""
        model, team = self.model, self.team
        steps: dict[int, replica.Step] = {}

        def in_replica(*batches: Any) -> Any:
            batch, stream, common_seed = share(*batches)
            rows = tf.cast(slicing.rows(batch), tf.float32)
            step = steps[replica.local_number()] = make(rows)
            with replica.alone(step, stream), noise.seeding(common_seed), internals.logging_rows(model, rows):
                return step.logs(internals.python_method(model, self._method)(batch))

        def while_tracing(*batches: Any) -> Any:
            with mirroring.making_variables(team.strategy, self._made), replica.own_traces():
                return in_replica(*batches)

        if model.run_eagerly:
            return Traced(team.on_replicas(in_replica), steps)
        for _ in range(2):
            made, collectives = len(self._made), team.exchange.made
            function = tf.function(
                team.on_replicas(while_tracing), jit_compile=model.jit_compile and team.replicas == 1
            )
            concrete = function.get_concrete_function(*specs)
            # A step that has built an optimizer may have asked before whether it is built. TensorFlow too traces twice.
            if self.is_stock or len(self._made) == made:
                break
        collectives = (team.exchange.made - collectives) // team.local_replicas
        return Traced(internals.unchecked(concrete, specs), steps, collectives, concrete.graph)
