"""What an estimator's workers are given, and what comes back. The driver imports it, so it has no Keras."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from tfos_feed._columns.request import ColumnChoice
from tfos_feed._core.labels import Encoding

if TYPE_CHECKING:
    import keras


@dataclass(frozen=True)
class Goal:
    """What the fitted model is to give."""

    kind: Literal["number", "class", "outputs"]
    largest_label: int = 0  # These two are for a class.
    encoding: Encoding = "auto"
    outputs: tuple[str, ...] = ()  # Those that `outputCols` names.


@dataclass(frozen=True)
class Training:
    build: Callable[..., keras.Model]
    hyperparameters: dict[str, Any]
    callbacks: Callable[[], list[keras.callbacks.Callback]] | None
    batch_size: int
    features: ColumnChoice
    labels: ColumnChoice  # None for a model that needs none.
    weight: str | None
    feed_options: dict[str, Any]
    seed: int | None
    validates: bool
    checkpoints: bool
    goal: Goal
    strategy_options: Mapping[str, Any] | Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class Facts:
    """What is known of a fitted model. A saved stage has these by their names."""

    history: dict[str, list[Any]] = field(default_factory=dict)
    logits: bool = False
    units: int = 1
    outputs: list[str] = field(default_factory=list)  # The model's own, by their own names.
    row_bytes: int = (
        0  # Of the widest output of a layer. 0 unless rows were seen to score alike in any batch.
    )
    why_no_keras: str | None = None  # Why `getModel` cannot give the model that was trained.
    probe: dict[str, Any] | None = None  # The "shapes" of made-up rows, and the layers' "notes" on those.


@dataclass(frozen=True)
class Fitted:
    graph: dict[str, bytes]  # The files of a SavedModel, to score with.
    keras_file: bytes | None  # For `getModel`, if Keras's own format keeps the model whole.
    loading: bytes | None
    facts: Facts


class WrongParam(ValueError):
    """An estimator's param does not fit the model that `build` has made."""


class NotFinite(ArithmeticError):
    """Training has come to NaN or infinity."""
