"""Nests: tuples and dicts of leaves, in the shape of a row. A leaf's *path* is the keys that lead to it."""

from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

from tfos_feed._core.messages import Name

Path = tuple[Name, ...]


class Fields(dict[str, Any]):
    """A named tuple on its way, since its class may not exist in the worker."""


class Inner(str):
    """A name such as "a.b" that stands for a field or a key, rather than for a column of that name."""


def split(name: str, known: Sequence[Any]) -> tuple[str | None, str | None]:
    """The longest known name that a dotted one is or starts with, and what follows it."""
    head = max(
        (each for each in known if f"{name}.".startswith(f"{each}.")),
        key=lambda each: len(str(each)),
        default=None,
    )
    return head, None if head is None or str(head) == name else name[len(str(head)) + 1 :]


def leaves(nest: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(nest, dict | tuple):
        for key, child in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from leaves(child, (*path, key))
    else:
        yield path, nest


def transform(function: Callable[[Path, Any], Any], nest: Any, path: Path = ()) -> Any:
    if isinstance(nest, dict):
        return type(nest)({key: transform(function, child, (*path, key)) for key, child in nest.items()})
    if isinstance(nest, tuple):
        return tuple(transform(function, child, (*path, key)) for key, child in enumerate(nest))
    return function(path, nest)


def builder(positions: Any) -> Callable[[Sequence[Any]], Any]:
    """From a nest of positions, a quick function that puts a flat list into that nest."""
    if not isinstance(positions, dict | tuple):
        return itemgetter(positions)
    inner = tuple(positions.values()) if isinstance(positions, dict) else positions
    children = list(map(builder, inner))
    is_flat = len(inner) > 1 and all(type(each) is int for each in inner)
    values = itemgetter(*inner) if is_flat else lambda flat: tuple([child(flat) for child in children])
    if isinstance(positions, tuple):
        return values
    keys = tuple(positions)
    if isinstance(positions, Fields):
        return lambda flat: _named_tuple(keys)(*values(flat))
    if len(keys) == 1:
        [key], [child] = keys, children
        return lambda flat: {key: child(flat)}
    return lambda flat: dict(zip(keys, values(flat), strict=True))


@lru_cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Batch", fields, rename=True)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def label(path: Path) -> str:
    return f"Column {(path[0] if len(path) == 1 else dotted(path))!r}" if path else "The rows' only column"


def option_for(option: Any, path: Path) -> Any:
    """A setting given as one value, or as a dict by column. A struct's field may be named as "a.b"."""
    if not isinstance(option, Mapping):
        return option
    return next((option[key] for key in keys_for(path) if key in option), None)


def keys_for(path: Path) -> list[Name]:
    """The names by which an option can mean this leaf, the nearest first."""
    parts = (*path[0].split("."), *path[1:]) if path and isinstance(path[0], Inner) else path
    return [*(dotted(parts[:length]) for length in range(len(parts), 0, -1)), *path[:1]]


def names_a_field_of(option: Any, path: Path) -> bool:
    inside = f"{dotted(path)}." if path else ""
    return isinstance(option, Mapping) and any(str(key).startswith(inside) for key in option)
