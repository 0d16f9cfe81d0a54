"""What keeps several replicas from giving one process's result, in words for before the first step."""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfos_feed._worker.keras import internals

BATCH_NORM = (
    "BatchNormalization normalises over each replica's own rows, so the result is not that of one process. "
    "Give it synchronized=True, at the price of more collectives in each step."
)
MASKED_BATCH_NORM = (
    "Keras does not synchronise a BatchNormalization that gets a mask, so the result is not that of one "
    "process. LayerNormalization needs no other rows."
)
ONE_VALUE_LOSS = (
    "a loss function returns one value for the whole batch. It is taken for a mean over the rows; if it is "
    "anything else, the result is not that of one process. Return one value for each row."
)
UNREDUCED_LOSS = (
    "with reduction=None the logged loss is not that of one process, though the weights are. Give the loss "
    "reduction='sum', which trains alike."
)
RANDOM = (
    "the model draws random numbers, as Dropout does. They are not those that one process would draw, so the "
    "weights match only in distribution."
)
_OWN_STEP = (
    "{model} has a {method} of its own. Under the strategy, self.compute_loss and keras.losses give each of the "
    "{replicas} replicas 1/{replicas} of the loss, since their gradients are summed. For the result of one "
    "process, take gradients of that loss (divide any other term by n = self.distribute_strategy."
    "num_replicas_in_sync), and log it with tracker.update_state(loss * n, sample_weight=rows)."
)
_OWN_LOSS = (
    "{model} has a compute_loss of its own, which has to return each replica's part of the loss. "
    "super().compute_loss and keras.losses do. Divide any other mean by "
    "self.distribute_strategy.num_replicas_in_sync, or the loss is {replicas} times that of one process."
)
_JIT = "jit_compile=True is ignored, as a step with a collective in it cannot be compiled. The result is the same."
_OVERWRITTEN = (
    "variables with overwrite_with_gradient, such as the scales of float8, follow each replica's own rows, so "
    "the result is not that of one process."
)


def overrides(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def of_model(model: Any, step: str, replicas: int) -> Iterator[str]:
    for method, text in (step, _OWN_STEP), ("compute_loss", _OWN_LOSS):
        if overrides(model, method):
            yield text.format(model=type(model).__name__, method=method, replicas=replicas)
    if model.jit_compile:
        yield _JIT
    if any(getattr(variable, "overwrite_with_gradient", False) for variable in model.trainable_variables):
        yield _OVERWRITTEN


def draws_random_numbers() -> bool:
    """Whether the function that is being traced does."""
    operations = [] if tf.executing_eagerly() else tf.compat.v1.get_default_graph().get_operations()
    return any(
        op.type.startswith(("StatelessRandom", "Random")) and "Key" not in op.type for op in operations
    )


def refuse_what_is_no_plain_mean(model: Any) -> None:
    """For a Keras whose losses we cannot see into."""

    def is_plain(loss: Any) -> bool:
        return (
            loss is None
            or isinstance(loss, str)
            or (
                getattr(loss, "__module__", "").startswith("keras.")
                and getattr(loss, "reduction", "mean") in ("mean", "sum_over_batch_size")
                and (not hasattr(loss, "get_config") or loss.get_config().get("ignore_class") is None)
            )
        )

    masks = any(
        getattr(layer, "mask_zero", False) or isinstance(layer, keras.layers.Masking)
        for layer in internals.layers_of(model)
    )
    given = None if callable(model.loss) and hasattr(model.loss, "__self__") else model.loss
    if masks or not all(map(is_plain, keras.tree.flatten(given))):
        raise RuntimeError(
            f"With Keras {keras.__version__}, several replicas cannot weigh this model's loss as one process "
            "does: it has a mask, a loss of your own, or a reduction other than the mean. Train on one worker, or "
            "install a version of Keras that this tfos_feed has been run on."
        )
