"""What the workers agree on before a `fit` or an `evaluate`, so that they hold one model."""

from __future__ import annotations

import secrets

import google_crc32c
import keras
import numpy as np
import tensorflow as tf

from tfos_feed._tensorflow.keras import internals, mirroring
from tfos_feed._tensorflow.keras.team import Team

_SEPARATE = "_tfos_feed_is_separate"


def mark_as_separate(model: keras.Model) -> None:
    """It is meant to be each worker's own."""
    vars(model)[_SEPARATE] = True


def refuse_separate_models(model: keras.Model) -> None:
    """For a model without a strategy, where several workers share the rows."""
    if not vars(model).get(_SEPARATE):
        raise ValueError(
            f"The model {model.name!r} was made outside the strategy's scope, so each worker would train a model of "
            "its own on its share of the rows. To train one model on all rows, make it inside "
            "`with ctx.strategy().scope():`. To train a separate model on each worker, fit ctx.local_model(model)."
        )


def check_weights_are_mirrored(model: keras.Model) -> None:
    if outside := [each.path for each in model.trainable_weights if not mirroring.is_mirrored(each)]:
        raise ValueError(
            f"The weight {outside[0]!r} was made outside the strategy's scope, so the workers cannot share it. "
            "Make or load every layer that is trained, and build the model, inside `with ctx.strategy().scope():`. "
            "To train a separate model on each worker, fit ctx.local_model(model) outside the scope."
        )


def take_weights(model: keras.Model, team: Team, source: int = 0) -> None:
    """Gives every worker the weights and the optimizers' state of the rank `source`. Only what differs is sent."""
    if team.workers == 1:
        return
    per_row = set(map(id, model.weights)) - set(map(id, internals.shared_weights(model)))
    held = (variable for owner in (model, *internals.optimizers_of(model)) for variable in owner.variables)
    variables = list({id(variable): variable for variable in held if id(variable) not in per_row}.values())
    own = [(tuple(variable.shape), _checksum(variable.numpy())) for variable in variables]
    everyones = team.gather("weights", own)
    if any([shape for shape, _ in theirs] != [shape for shape, _ in own] for theirs in everyones):
        raise ValueError(
            f"The workers' models {model.name!r} differ in the number or the shapes of their variables. Build the same "
            "model on every worker: a size that comes from a worker's own rows differs, so use feed.adapt."
        )
    for variable, *checksums in zip(variables, *everyones, strict=True):
        if len(set(checksums)) > 1:
            value = variable.numpy()
            wide: np.ndarray = np.asarray(
                value if team.rank == source else np.zeros_like(value), _wire_type(value)
            )
            variable.assign(tf.cast(team.strategy.reduce("SUM", tf.constant(wide), None), variable.dtype))


def _wire_type(value: np.ndarray) -> type:
    return np.int64 if value.dtype.kind in "biu" else np.float64 if value.dtype == np.float64 else np.float32


def _checksum(value: np.ndarray) -> int:
    return int(google_crc32c.value(np.asarray(value).tobytes()))


def shuffle_seed(team: Team) -> int | None:
    """The chief's, if `keras.utils.set_random_seed` has given it one."""
    return team.gather("seed", internals.global_seed())[0]


def array_seed(team: Team) -> int | None:
    """Each worker shuffles arrays by itself and then takes its share, so all need one seed. None if they have it."""
    seeds = team.gather("seed", (internals.global_seed(), secrets.randbits(30)))
    (seed, drawn), are_alike = seeds[0], len({seed for seed, _ in seeds}) == 1
    return drawn if seed is None else None if are_alike else seed
