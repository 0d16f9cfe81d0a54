"""Pickles `map_fun` and its arguments, and says what is in the way when that fails."""

from __future__ import annotations

import contextlib
import inspect
import io
from collections.abc import Iterator
from types import CodeType
from typing import Any

from tfos_feed._spark.engine import Engine


def pack(engine: Engine, map_fun: Any, tf_args: Any) -> tuple[bytes, dict[int, Any]]:
    """The program, and the broadcast variables that it uses, by id."""
    try:
        return _dumps((map_fun, tf_args)), engine.take_broadcasts()
    except Exception as error:
        name = getattr(map_fun, "__name__", "map_fun")
        where, culprit = (
            _culprit(name, map_fun, set()) or _culprit("tf_args", tf_args, set()) or (name, map_fun)
        )
        raise TypeError(
            f"{name} cannot be sent to the workers: {where}, of type {type(culprit).__name__}, cannot be "
            f"pickled ({error})"
        ) from error
    finally:
        engine.take_broadcasts()


def _dumps(value: Any) -> bytes:
    from pyspark import Accumulator, cloudpickle

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, obj: Any) -> Any:
            if isinstance(obj, Accumulator):
                raise TypeError(
                    "a worker is no Spark task, so what it adds to an accumulator would be lost; return the "
                    "value from map_fun, or send it with ctx.report"
                )
            if type(obj).__name__ == "SparkSession" and type(obj).__module__.startswith("pyspark."):
                raise TypeError("a worker has no SparkContext or SparkSession; feed it what it needs")
            return super().reducer_override(obj)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _culprit(where: str, value: Any, seen: set[int]) -> tuple[str, Any] | None:
    """The innermost part of a value that cannot be pickled, with the way to it."""
    if id(value) in seen:
        return None
    seen.add(id(value))
    with contextlib.suppress(Exception):
        _dumps(value)
        return None
    inner = (_culprit(f"{where} -> {name}", part, seen) for name, part in _parts(value))
    return next(filter(None, inner), (where, value))


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if inspect.isfunction(value):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield name, cell.cell_contents
        yield from (
            (name, value.__globals__[name]) for name in _names(value.__code__) if name in value.__globals__
        )
    elif inspect.ismethod(value):
        yield "self", value.__self__
    elif isinstance(value, dict | list | tuple):
        yield from value.items() if isinstance(value, dict) else enumerate(value)
    elif not type(value).__module__.startswith(("pyspark", "py4j")):
        yield from getattr(value, "__dict__", {}).items()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
