"""One kind of step, for batches of one spec: how it is to be shared, and the functions that it is traced into."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import keras
import tensorflow as tf

from tfos_feed._core import splitting
from tfos_feed._worker.keras import gathering, internals, known, mirroring, replica, sharing, split, trial
from tfos_feed._worker.keras.team import Team
from tfos_feed._worker.tf_data import slicing

Kind = Literal["train", "test"]
# This worker's batch, or one for each of its replicas.
Batches = tuple[Any, ...]

_WHOLE = (
    "every replica computes all rows of each step of {model!r}, because {because}. The result is that of one process, "
    "but more workers do not make it faster. docs/keras.md says what can be shared out."
)


@dataclass
class _Traced:
    run: Callable[..., Any]
    steps: list[Any]  # Of each of this worker's replicas.
    collectives: int  # In one replica's.
    variables: list[Any] = field(default_factory=list)


class Program:
    def __init__(self, model: keras.Model, team: Team, kind: Kind, specs: Batches) -> None:
        self._model, self._team, self._method, self._specs = model, team, f"{kind}_step", specs
        self._is_stock = known.has_stock_step(model, self._method)
        self._step: _Traced | None = None
        self._is_whole = False
        self._made: list[Any] = []  # Variables that tracing has made, and that nothing else may hold.

    @property
    def metrics(self) -> list[keras.Metric]:
        """Those that the step updates."""
        return [
            each for step in (self._step.steps if self._step else ()) for each in getattr(step, "metrics", ())
        ]

    def build(self) -> None:
        """Makes the model's variables as one process does, by tracing its step."""
        if not self._model.run_eagerly:
            self._trace_trial()

    def run(self, batches: Batches) -> Any:
        """Every worker calls it, and at least one has rows."""
        step = self._step = self._step or self._choose(batches)
        return step.run(self._gather(*batches)) if self._is_whole else step.run(*batches)

    @property
    def can_be_joined(self) -> bool:
        """Whether the step has just one collective, so that a worker without rows need not run it."""
        step = self._step
        return bool(
            step
            and self._is_stock
            and not self._is_whole
            and step.collectives == len(step.steps[0].sent) == 1
        )

    def join(self) -> Any:
        """Takes part in the others' step with zeros. Raises StopIteration if they have no rows either."""
        sums, means = self._send_zeros()
        if not sums[0]:
            raise StopIteration
        return self._catch_up(sums, means)

    def _choose(self, batches: Batches) -> _Traced:
        model, team = self._model, self._team
        if team.replicas == 1:
            return self._trace(lambda rows: replica.Step(), self._specs, jit=model.jit_compile)
        is_tried = not (self._is_stock and known.has_stock_layers(model))
        if model.run_eagerly:
            plan = split.Plan(whole_because="it runs eagerly")
        else:
            plan = self._try(batches) if is_tried else split.Plan()
        traced = self._trace_split(plan)
        if traced and traced.steps[0].wants_a_trial and not is_tried:
            plan = self._try(batches)
            traced = traced if plan == split.Plan() else self._trace_split(plan)
        because = traced.steps[0].whole_because if traced else plan.whole_because
        if traced and not because:
            return traced
        team.notify(_WHOLE.format(model=model.name, because=because))
        self._is_whole = True
        return self._trace(
            lambda rows: sharing.WholeStep(model, team.exchange), self._specs[:1], is_whole=True
        )

    def _trace_split(self, plan: split.Plan) -> _Traced | None:
        model, team = self._model, self._team

        def step(rows: tf.Tensor) -> split.SplitStep:
            return split.SplitStep(model, team.exchange, rows, plan, self._is_stock, team.local_norm)

        return None if plan.whole_because else self._trace(step, self._specs)

    def _trace_trial(self) -> _Traced:
        with trial.without_noise():
            return self._trace(
                functools.partial(trial.TrialStep, self._model), self._specs[:1], is_whole=True
            )

    def _try(self, batches: Batches) -> split.Plan:
        model, team = self._model, self._team
        rows = sum(int(slicing.rows(batch)) for batch in batches)
        some = -(-splitting.TRIAL_ROWS // team.replicas) * team.local_replicas // len(batches)
        tried = trial.batches_for(self._gather(*(slicing.cut(batch, 0, some) for batch in batches)))
        sizes = [int(slicing.rows(batch)) for batch in tried]
        if sizes[0] < 2:
            return split.Plan(whole_because="its first step has one row, which is too few to try it in parts")
        traced = self._trace_trial()
        claims, outcomes, holding = traced.steps[0].claims, None, None
        state = [*model.variables, *(each for metric in traced.steps[0].metrics for each in metric.variables)]
        variables = [*traced.variables, *(variable.value for variable in state)]
        with contextlib.suppress(tf.errors.OpError):
            outcomes = trial.run(team.strategy, traced.run, variables, tried)
            holding = trial.verdicts(model, claims, outcomes, sizes)
        everyones = team.gather("trial", (holding, rows))
        if outcomes is None or any(theirs is None for theirs, _ in everyones):
            return self._without_a_trial(traced, variables, batches)
        plan = trial.plan(claims, list(map(all, zip(*(theirs for theirs, _ in everyones), strict=True))))
        if not plan.whole_because:
            trial.refuse_large_gathers(claims, outcomes[0], sum(n for _, n in everyones) / sizes[0], plan)
        return plan

    def _without_a_trial(self, traced: _Traced, variables: Sequence[Any], batches: Batches) -> split.Plan:
        """The step fails on a few rows. If it fails on all too, it was written for the size of a worker's batch."""
        whole, runs = self._gather(*batches), False
        with contextlib.suppress(tf.errors.OpError):
            runs = bool(trial.run(self._team.strategy, traced.run, variables, [whole]))
        because = "it fails on a part of a batch" if all(self._team.gather("trial", runs)) else None
        return split.Plan(whole_because=because)

    def _trace(
        self,
        make: Callable[[tf.Tensor], replica.Step],
        specs: Batches,
        is_whole: bool = False,
        jit: bool = False,
    ) -> _Traced:
        """With `is_whole`, each replica takes the batch that it is given, and all draw the same random numbers."""
        model, team = self._model, self._team
        steps: dict[int, replica.Step] = {}

        def in_replica(*batches: Any) -> Any:
            batch = batches[0] if is_whole else _own_part(batches, team.local_replicas)
            rows = tf.cast(slicing.rows(batch), tf.float32)
            step = steps[replica.local_number()] = make(rows)
            with (
                replica.alone(step, 0 if is_whole else replica.number()),
                internals.logging_rows(model, rows),
            ):
                return step.logs(internals.python_method(model, self._method)(batch))

        def while_tracing(*batches: Any) -> Any:
            # A tf.function that the step calls is traced anew for each device function, and so for this step.
            same_device = tf.compat.v1.get_default_graph().device(lambda op: op.device)
            with mirroring.making_variables(team.strategy, self._made), same_device:
                return in_replica(*batches)

        if model.run_eagerly:
            traced = _Traced(team.on_replicas(in_replica), [], 0)

            def run(*batches: Any, eagerly: Callable[..., Any] = traced.run) -> Any:
                logs, traced.steps = eagerly(*batches), list(steps.values())
                return logs

            traced.run = run
            return traced
        for _ in range(2):
            made, collectives = len(self._made), team.exchange.made
            concrete = tf.function(team.on_replicas(while_tracing), jit_compile=jit).get_concrete_function(
                *specs
            )
            if self._is_stock or len(self._made) == made:
                break  # Otherwise it may have asked whether an optimizer is built. TensorFlow too traces again then.
        collectives = (team.exchange.made - collectives) // team.local_replicas
        return _Traced(
            internals.unchecked(concrete, specs), list(steps.values()), collectives, list(concrete.variables)
        )

    @functools.cached_property
    def _gather(self) -> Callable[..., Any]:
        """The whole step's batch."""
        team = self._team

        def gather(*batches: Any) -> Any:
            batch = _own_part(batches, team.local_replicas)
            return gathering.Gatherer(team.exchange, tf.constant(1.0)).gather(batch)

        return tf.function(team.on_replicas(gather)).get_concrete_function(*self._specs)

    def _pending(self) -> list[sharing.Pending]:
        assert self._step
        return self._step.steps[replica.local_number()].sent[0]

    @functools.cached_property
    def _send_zeros(self) -> Callable[[], tuple[list[Any], list[Any]]]:
        def send() -> tuple[list[Any], list[Any]]:
            zeros = [each.of_no_rows() for each in self._pending()]
            return sharing.send(self._team.exchange, zeros, tf.constant(0.0))

        return tf.function(self._team.on_replicas(send)).get_concrete_function()

    @functools.cached_property
    def _catch_up(self) -> Callable[[list[Any], list[Any]], Any]:
        def finish(sums: list[Any], means: list[Any]) -> Any:
            sharing.finish(self._pending(), sums, means)
            with replica.on_all_rows():
                return tf.nest.map_structure(tf.convert_to_tensor, self._model.get_metrics_result())

        return tf.function(self._team.on_replicas(finish), reduce_retracing=True)


def _own_part(batches: Batches, local_replicas: int) -> Any:
    if len(batches) > 1:
        return batches[replica.local_number()]
    return slicing.part(batches[0], replica.local_number(), local_replicas)
