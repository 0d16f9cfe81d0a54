"""Runs a trial on the first step's rows, whole and in parts, and has all workers agree on what it shows."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from tfos_feed._core import splitting
from tfos_feed._core.splitting import Claim, Plan
from tfos_feed._tensorflow import slicing
from tfos_feed._tensorflow.aliases import Tensor, TensorNest, Variable
from tfos_feed._tensorflow.keras import gathering, internals, trial
from tfos_feed._tensorflow.keras.tracing import Batches, Traced, Tracer

if TYPE_CHECKING:
    import keras

_OTHER_CONSTANTS = (
    "it computes something else on each worker, as when a layer draws a constant, and only the chief's counts (to "
    "have one model, call keras.utils.set_random_seed before making it)"
)


@dataclass(frozen=True)
class _Verdict:
    """One worker's."""

    holding: list[bool]  # For each claim.
    writes_alike: bool
    fingerprint: np.ndarray
    rows: int  # In its first step.


@dataclass(frozen=True)
class _Outcome:
    values: list[np.ndarray]  # Of the claims.
    written: dict[int, np.ndarray]  # By id, the variables that have changed though no claim covers them.


def trace(tracer: Tracer, summed_terms: frozenset[int] | None = None) -> Traced:
    with trial.without_noise():
        traced = tracer.on_given_rows(lambda rows: trial.TrialStep(tracer.model, rows, summed_terms))
    internals.silence_python_calls(traced.graph)
    return traced


def plan(tracer: Tracer, batches: Batches) -> Plan:
    """Every worker calls it, with its first batches."""
    team = tracer.team
    some = -(-splitting.TRIAL_ROWS // team.replicas) * team.local_replicas // len(batches)
    sample = tracer.gather(*(slicing.cut(batch, 0, some) for batch in batches))
    if slicing.rows(sample) < 2:
        return Plan(whole_because="its first step has too few rows to try it in parts")
    tried = _whole_and_parts(sample)
    found, claims = _try(tracer, batches, tried, None)
    if not found.whole_because and any(claim.kind == "term" for claim in claims):
        found, _ = _try(
            tracer, batches, tried, found.summed_terms
        )  # Now their gradients can be compared too.
    return found


def _try(
    tracer: Tracer, batches: Batches, tried: list[Any], summed_terms: frozenset[int] | None
) -> tuple[Plan, list[Claim]]:
    traced, rows = trace(tracer, summed_terms), [int(slicing.rows(batch)) for batch in tried]
    claims, outcomes, tolerance = (
        traced.steps[0].claims,
        _run(tracer, traced, tried),
        _tolerance(tracer.model),
    )
    own = outcomes and _Verdict(
        splitting.verdicts(claims, [outcome.values for outcome in outcomes], rows, tolerance),
        _write_alike(outcomes),
        splitting.fingerprint(outcomes[0].values),
        sum(int(slicing.rows(batch)) for batch in batches),
    )
    verdicts = tracer.team.gather("trial", own)
    if not outcomes or None in verdicts:
        return _without_a_trial(tracer, traced, batches), []
    if not splitting.are_alike([each.fingerprint for each in verdicts], tolerance):
        return Plan(whole_because=_OTHER_CONSTANTS), claims
    if not all(each.writes_alike for each in verdicts):
        return Plan(
            whole_because="it updates a variable from its rows other than with Keras's assign"
        ), claims
    found = splitting.plan(claims, list(map(all, zip(*(each.holding for each in verdicts), strict=True))))
    splitting.refuse_large_gathers(
        claims, outcomes[0].values, sum(each.rows for each in verdicts) / rows[0], found
    )
    return found, claims


def _without_a_trial(tracer: Tracer, traced: Traced, batches: Batches) -> Plan:
    """The step fails on a few rows. If it fails on all too, it was written for the size of a worker's batch."""
    if all(tracer.team.gather("trial", bool(_run(tracer, traced, [tracer.gather(*batches)])))):
        return Plan(whole_because="it fails on a part of a batch")
    if any(claim.kind == "term" for claim in traced.steps[0].claims):
        raise ValueError(
            f"The model {tracer.model.name!r} runs on only one size of batch, so there is no telling whether what it "
            "gives add_loss is a mean or a sum over the rows. Take the size from the inputs: keras.ops.shape(x)[0]."
        )
    return Plan()


def _run(tracer: Tracer, traced: Traced, batches: Sequence[TensorNest]) -> list[_Outcome] | None:
    """None if the step fails. Variables are left as they were.

    One that is still 0 is given a value meanwhile, since a new model's zeros would hide the terms that they multiply.
    """

    def copies(variables: Sequence[Variable]) -> dict[int, Any]:
        local = tracer.team.strategy.experimental_local_results
        return {id(own): own for each in variables for own in local(internals.tf_variable(each))}

    covered = copies(traced.steps[0].state)
    variables = copies([*traced.graph.variables, *tracer.model.variables]) | covered
    before = {key: variable.read_value() for key, variable in variables.items()}
    start = {key: _not_zero(value) for key, value in before.items()}
    outcomes = []
    try:
        with contextlib.suppress(tf.errors.OpError):
            for batch in batches:
                for key, variable in variables.items():
                    variable.assign(start[key])
                values = [np.asarray(tensor) for tensor in traced.run(batch)]
                others = ((key, variable) for key, variable in variables.items() if key not in covered)
                written = {key: each.numpy() for key, each in others if tf.reduce_any(each != start[key])}
                outcomes.append(_Outcome(values, written))
    finally:
        for key, variable in variables.items():
            variable.assign(before[key])
    return outcomes if len(outcomes) == len(batches) else None


def _write_alike(outcomes: Sequence[_Outcome]) -> bool:
    """As a count of steps does, or a seed. Each replica's copy then stays right by itself."""
    whole, *parts = (outcome.written for outcome in outcomes)
    return all(
        part.keys() == whole.keys() and all(part[key].tobytes() == whole[key].tobytes() for key in whole)
        for part in parts
    )


def _not_zero(value: tf.Tensor) -> tf.Tensor:
    is_a_counter = value.dtype.is_integer and value.shape.rank == 0
    if not (value.dtype.is_floating or is_a_counter) or tf.reduce_any(value != 0):
        return value
    if is_a_counter:
        return tf.ones_like(value)
    return tf.cast(np.random.default_rng(0).uniform(0.05, 0.1, value.shape), value.dtype)


def _whole_and_parts(batch: TensorNest) -> list[TensorNest]:
    """The shortest rows come first, so that the parts differ as much as they can."""
    rows = min(int(slicing.rows(batch)), splitting.TRIAL_ROWS)
    batch = slicing.cut(batch, 0, rows)
    columns = list(filter(gathering.has_rows, tf.nest.flatten(batch)))
    if columns and not any(isinstance(column, tf.SparseTensor) for column in columns):
        order = tf.argsort(sum(map(_lengths, columns)), stable=True)
        batch = tf.nest.map_structure(
            lambda each: tf.gather(each, order) if gathering.has_rows(each) else each, batch
        )
    return [slicing.cut(batch, part.start, part.stop) for part in (slice(0, rows), *splitting.parts(rows))]


def _lengths(column: Tensor) -> tf.Tensor:
    """Each row's words, or its values that are not 0."""
    if column.dtype == tf.string:
        column = tf.strings.length(tf.strings.split(column))
    is_set = tf.cast(column != tf.zeros([], column.dtype), tf.int32)
    return tf.reduce_sum(is_set, list(range(1, column.shape.rank)))


def _tolerance(model: keras.Model) -> float:
    """For rounding, as a share of a tensor's largest value."""
    if any("16" in str(layer.compute_dtype) for layer in internals.layers_of(model)):
        return 3e-2
    # A GPU multiplies with 10 bits, and picks its kernel by the batch's size.
    return 3e-3 if tf.config.get_visible_devices("GPU") else 2e-4
