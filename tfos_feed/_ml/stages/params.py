"""How our pipeline stages declare their params, and keep those that only one stage has."""

from collections.abc import Callable, Mapping
from typing import Any

from pyspark.ml import Estimator
from pyspark.ml.param import Param, Params


def _param(name: str, doc: str, convert: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
    """A param, its setter and its getter."""

    def getter(self: Params) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    getter.__doc__ = f"Gets {doc}."
    return Param(Params._dummy(), name, doc, convert), setter_of(name, doc), getter


def setter_of(name: str, doc: str) -> Callable[[Params, Any], Params]:
    """Spark's shared params come without one."""

    def setter(self: Params, value: Any) -> Params:
        return self._set(**{name: value})

    setter.__doc__ = f"Sets {doc}."
    return setter


def add_param(stage: Params, name: str, convert: Callable[[Any], Any] | None = None) -> None:
    """Gives one stage a param that its class does not have."""
    if hasattr(stage, name) or name.startswith("_"):
        raise TypeError(f"A param named {name!r} would hide {type(stage).__name__}'s own {name}. Rename it.")
    setattr(stage, name, Param(stage, name, "a hyperparameter", convert))


class Stage(Params):
    """Spark drops the params that a stage's class does not have, and every point of a grid then trains alike."""

    @property
    def params(self) -> list[Param[Any]]:
        return [value for _, value in sorted(vars(self).items()) if isinstance(value, Param)]

    def set(self, param: Param[Any], value: Any) -> None:
        super().set(self._adopted(param), value)

    def copy(self, extra: Any = None) -> Any:
        for param in self.params:
            self._adopted(param)
        if isinstance(extra, dict):
            extra = {self._adopted(param): value for param, value in extra.items()}
        return super().copy(extra)

    def _adopted(self, param: Any) -> Any:
        if not (
            isinstance(param, Param)
            and param.parent in (self.uid, "undefined")
            and isinstance(self, Estimator)
        ):
            return param
        if self.hasParam(param.name) and self.getParam(param.name).parent != self.uid:
            delattr(self, param.name)
        if not self.hasParam(param.name):
            add_param(self, param.name, param.typeConverter)
        return self.getParam(param.name)


def _mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{value!r} is not a dict")
    return dict(value)
