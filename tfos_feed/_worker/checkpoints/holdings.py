"""The variables and optimizers that a model holds, and their way into and out of a checkpoint."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from tfos_feed._worker.checkpoints.items import Items


class Variable(Protocol):
    shape: Any

    def numpy(self) -> Any: ...

    def assign(self, value: Any) -> Any: ...


BuildOptimizer = Callable[[Any, list[Variable]], None]


class Mismatch(ValueError):
    """The checkpoint is of another model. The text says how that shows."""


class Holdings:
    def __init__(self, model: Any, optimizer: Any) -> None:
        """Each is what `restore` was given: one thing, or a list, tuple or dict of such."""
        self.variables: list[Variable] = []
        self.optimizers: list[Any] = []
        self.parts: list[Any] = []  # Layers and modules.
        self._seen: set[int] = set()
        self._models, self._given_optimizers = list(_spread(model)), list(_spread(optimizer))
        for given in [*self._given_optimizers, *self._models]:
            if given is not None and not self._take(given):
                raise TypeError(
                    f"A checkpoint cannot hold a {type(given).__name__}. restore takes models, layers, modules, "
                    "optimizers and variables, or lists or dicts of them. Keep other state in a tf.Variable."
                )

    @property
    def is_built(self) -> bool:
        return all(getattr(model, "built", True) for model in self._models if not _is_optimizer(model))

    def are_same_as(self, other: "Holdings") -> bool:
        own, theirs = ([*map(id, each.variables), *map(id, each.optimizers)] for each in (self, other))
        return own == theirs

    def items(self) -> Items:
        optimizers = [
            {"variables": values_of(_variables_of(optimizer)), "built_for": self._built_for(optimizer)}
            for optimizer in self.optimizers
        ]
        return {"model": values_of(self.variables), "optimizers": optimizers}

    def _built_for(self, optimizer: Any) -> list[int | None]:
        """The places of the variables that it updates."""
        if hasattr(optimizer, "_index_dict"):  # Keras 2's knows them by keys.
            updatable = (
                (place, each) for place, each in enumerate(self.variables) if hasattr(each, "_unique_id")
            )
            by_key = {optimizer._var_key(variable): place for place, variable in updatable}
            return [by_key.get(key) for key in optimizer._index_dict]
        by_id = {id(variable): place for place, variable in enumerate(self.variables)}
        return [by_id.get(id(variable)) for variable in getattr(optimizer, "_trainable_variables", ())]

    def put_back(self, items: Items, build: BuildOptimizer) -> None:
        if "optimizers" not in items:
            return self._put_back_format_2(items, build)
        assign(self.variables, items["model"], "model")
        if len(items["optimizers"]) != len(self.optimizers):
            raise Mismatch(
                f"it has {len(items['optimizers'])} optimizers, and this one has {len(self.optimizers)}"
            )
        for optimizer, stored in zip(self.optimizers, items["optimizers"], strict=True):
            places = stored["built_for"]
            if not places and hasattr(optimizer, "built") and optimizer.built:
                # It had taken no step, so all it has are its settings, which come first.
                assign(_variables_of(optimizer)[: len(stored["variables"])], stored["variables"], "optimizer")
                continue
            built_for = [self.variables[place] for place in places] if None not in places else []
            self._put_back_optimizer(optimizer, stored["variables"], built_for, build)

    def _put_back_format_2(self, items: Items, build: BuildOptimizer) -> None:
        """It has only what the model lists as its variables, and one optimizer."""
        [model], [optimizer] = self._models, self._given_optimizers
        assign(_listed_variables(model), items["model"], "model")
        if optimizer is not None or items["optimizer"]:
            self._put_back_optimizer(optimizer, items["optimizer"], [], build)

    def _put_back_optimizer(
        self, optimizer: Any, values: list[np.ndarray], built_for: list[Variable], build: BuildOptimizer
    ) -> None:
        is_built = optimizer is None or getattr(optimizer, "built", False)
        if not is_built and len(values) > len(_variables_of(optimizer)):
            trained = [each for model in self._models for each in getattr(model, "trainable_variables", ())]
            build(optimizer, built_for or trained)
        assign(_variables_of(optimizer), values, "optimizer")

    def _take(self, value: Any) -> bool:
        """Whether it is of a kind that can be saved."""
        if _is_a(value, "Metric", "CompileLoss"):
            return False  # Reading one is a collective operation, and the chief is alone here.
        is_part = hasattr(type(value), "variables") or "variables" in getattr(value, "__dict__", ())
        is_part |= _is_a(value, "AutoTrackable") and not _is_a(
            value, "Generator"
        )  # As a loaded SavedModel is.
        if not (is_part or _is_variable(value) or _is_a(value, "Generator", "SeedGenerator")):
            return False
        if id(value) in self._seen:
            return True
        self._seen.add(id(value))
        if _is_optimizer(value):
            self.optimizers.append(value)
        elif _is_variable(value):
            self.variables.append(value)
        elif is_part:
            self._take_part(value)
        else:
            return self._take(getattr(value, "state", None))
        return True

    def _take_part(self, part: Any) -> None:
        """Keras lists neither optimizers nor TensorFlow's variables, and a `tf.Module` lists none of Keras 3's."""
        self.parts.append(part)
        self._seen.update(map(id, getattr(part, "metrics_variables", ())))
        for variable in _listed_variables(part):
            self._take(variable)
        # A lookup's own variables are a part of its vocabulary, and a function's graph holds none of its own.
        if not _is_a(part, "IndexLookup", "ConcreteFunction"):
            for name, value in list(getattr(part, "__dict__", {}).items()):
                for each in () if name.startswith("_self_") else _spread(value):
                    self._take(each)


def values_of(variables: Sequence[Variable]) -> list[np.ndarray]:
    """Copies."""
    values = (variable.numpy() for variable in variables)
    return [np.asarray(value, object if isinstance(value, bytes) else None) for value in values]


def assign(variables: Sequence[Variable], values: Sequence[np.ndarray], owner: str) -> None:
    if len(values) != len(variables):
        raise Mismatch(f"its {owner} has {len(values)} variables, and this one has {len(variables)}")
    for variable, value in zip(variables, values, strict=True):
        if value.shape != tuple(variable.shape):
            label = getattr(variable, "path", None) or getattr(variable, "name", "a variable")
            raise Mismatch(f"{label} is {value.shape} there, and {tuple(variable.shape)} here")
        variable.assign(value)


def _spread(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _spread(each)
    else:
        yield value


def _is_a(value: Any, *names: str) -> bool:
    """By name, so that Keras 2 and Keras 3 both count."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def _is_variable(value: Any) -> bool:
    return hasattr(type(value), "assign") and hasattr(type(value), "numpy")


def _is_optimizer(value: Any) -> bool:
    return hasattr(type(value), "apply_gradients")


def _variables_of(owner: Any) -> list[Variable]:
    variables = getattr(owner, "variables", ())
    return list(variables() if callable(variables) and not isinstance(variables, list) else variables)


def _listed_variables(model: Any) -> list[Variable]:
    of_metrics = set(map(id, getattr(model, "metrics_variables", ())))
    return [variable for variable in _variables_of(model) if id(variable) not in of_metrics]
