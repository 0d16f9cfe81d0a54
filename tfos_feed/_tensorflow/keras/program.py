"""One kind of step, for batches of one spec: whether replicas split its rows or each compute all, and how it is run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfos_feed._core.splitting import Plan
from tfos_feed._tensorflow.keras import known, planning, replica, sharing, split
from tfos_feed._tensorflow.keras.team import Team
from tfos_feed._tensorflow.keras.tracing import Batches, Kind, Traced, Tracer

_WHOLE = (
    "every replica computes all rows of each step of {model!r}, because {because}. The result is that of one process, "
    "but more workers do not make it faster. docs/keras.md says what can be shared out."
)


class Program:
    def __init__(self, model: keras.Model, team: Team, kind: Kind, specs: Batches) -> None:
        self._model, self._team, self._tracer = model, team, Tracer(model, team, kind, specs)
        self._step: Traced | None = None
        self._is_whole = False

    @property
    def metrics(self) -> list[keras.Metric]:
        """Those that the step updates."""
        return self._step.steps[0].metrics if self._step and self._team.replicas > 1 else []

    @property
    def can_be_joined(self) -> bool:
        """Whether the step has just one collective, so that a worker without a batch need not run it."""
        if self._step is None or self._is_whole or not self._tracer.is_stock:
            return False
        return self._step.collectives == len(self._step.steps[0].sent) == 1

    def build(self) -> None:
        """Makes the model's variables as one process does, by tracing its step."""
        planning.trace(self._tracer)

    def run(self, batches: Batches) -> Any:
        """Every worker calls it."""
        step = self._step = self._step or self._choose(batches)
        return step.run(self._tracer.gather(*batches)) if self._is_whole else step.run(*batches)

    def join(self) -> Any:
        """Takes part in the others' step with zeros. Raises StopIteration if they have no batch either."""
        sums, means = self._send_zeros()
        if not sums[0]:
            raise StopIteration
        return self._catch_up(sums, means)

    def _choose(self, batches: Batches) -> Traced:
        model, team, tracer = self._model, self._team, self._tracer
        if team.replicas == 1:
            return tracer.on_own_rows(lambda rows: replica.Step())
        has_own_code = not (tracer.is_stock and known.has_stock_layers(model))
        if model.run_eagerly:
            plan = Plan(whole_because="it runs eagerly")
        else:
            plan = planning.plan(tracer, batches) if has_own_code else Plan()
        traced = self._split(plan)
        if traced and traced.steps[0].wants_a_trial and not has_own_code:
            plan = planning.plan(tracer, batches)
            traced = traced if plan == Plan() else self._split(plan)
        because = traced.steps[0].whole_because if traced else plan.whole_because
        if traced and not because:
            return traced
        team.notify(_WHOLE.format(model=model.name, because=because))
        self._is_whole = True
        return tracer.on_given_rows(lambda rows: sharing.WholeStep(model, team.exchange))

    def _split(self, plan: Plan) -> Traced | None:
        model, team, tracer = self._model, self._team, self._tracer

        def step(rows: tf.Tensor) -> split.SplitStep:
            return split.SplitStep(model, team.exchange, rows, plan, tracer.is_stock, team.local_norm)

        return None if plan.whole_because else tracer.on_own_rows(step)

    def _pending(self) -> list[sharing.Pending]:
        assert self._step
        return self._step.steps[replica.local_number()].sent[0]

    @functools.cached_property
    def _send_zeros(self) -> Callable[[], tuple[list[tf.Tensor], list[tf.Tensor]]]:
        def send() -> tuple[list[tf.Tensor], list[tf.Tensor]]:
            zeros = [each.of_no_rows() for each in self._pending()]
            return sharing.send(self._team.exchange, zeros, tf.constant(0.0), has_a_batch=False)

        return tf.function(self._team.on_replicas(send)).get_concrete_function()

    @functools.cached_property
    def _catch_up(self) -> Callable[[list[Any], list[Any]], Any]:
        def finish(sums: list[tf.Tensor], means: list[tf.Tensor]) -> Any:
            sharing.finish(self._pending(), sums, means)
            with replica.on_all_rows():
                return tf.nest.map_structure(tf.convert_to_tensor, self._model.get_metrics_result())

        return tf.function(self._team.on_replicas(finish), reduce_retracing=True)
