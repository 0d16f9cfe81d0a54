"""Nests: tuples and dicts of leaves, in the shape of a row. A leaf's *path* is the keys that lead to it."""

import contextlib
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import optree

from tfos_feed._core.messages import Name

Path = tuple[Name, ...]
Nest: TypeAlias = Any  # A leaf, or a tuple or dict of nests.


class Fields(dict[str, Any]):
    """A named tuple on its way, since its class may not exist in the worker."""


class Inner(str):
    """A name such as "a.b" that stands for a field or a key, rather than for a column of that name."""


class Names:
    """Those of a row's or a struct's fields. A table may have 20,000, so none is searched for."""

    def __init__(self, names: Iterable[Name]) -> None:
        self.all = list(names)
        self.positions: dict[Name, list[int]] = {}
        for position, name in enumerate(self.all):
            self.positions.setdefault(name, []).append(position)
        self._by_text = {str(name): name for name in self.all}

    def split(self, dotted_name: str) -> tuple[Name | None, str | None]:
        """The longest of these that a dotted name is or starts with, and what follows it."""
        head = dotted_name
        while head not in self._by_text:
            if "." not in head:
                return None, None
            head = head.rpartition(".")[0]
        return self._by_text[head], None if head == dotted_name else dotted_name[len(head) + 1 :]


def _is_list(value: object) -> bool:
    return type(value) is list


def _taken_apart(fields: Any) -> tuple[list[Nest], tuple[str, ...], tuple[str, ...]]:
    return list(fields.values()), tuple(fields), tuple(fields)


def _put_together(names: Any, values: Iterable[Nest]) -> Fields:
    return Fields(zip(names, values, strict=True))


# Columns keep their order, and a list of them is one leaf. All this holds only in our own namespace.
_RULES: dict[str, Any] = {"namespace": "tfos_feed", "none_is_leaf": True, "is_leaf": _is_list}
_for_good = contextlib.ExitStack()
_for_good.enter_context(optree.dict_insertion_ordered(True, namespace="tfos_feed"))
optree.register_pytree_node(Fields, _taken_apart, _put_together, namespace="tfos_feed")


def leaves(nest: Nest) -> Iterator[tuple[Path, Any]]:
    paths, values, _ = optree.tree_flatten_with_path(nest, **_RULES)
    return zip(paths, values, strict=True)


def transform(function: Callable[[Path, Any], Any], nest: Nest, path: Path = ()) -> Nest:
    """`function` gets each leaf's path, from `path` on, and the leaf."""
    return optree.tree_map_with_path(lambda inner, leaf: function((*path, *inner), leaf), nest, **_RULES)


def builder(like: Nest) -> Callable[[Sequence[Any]], Nest]:
    """A function that puts a flat list into such a nest, with named tuples again for its `Fields`."""

    def restored(node: Nest) -> Nest:
        if isinstance(node, Fields):
            return _named_tuple(tuple(node))(*map(restored, node.values()))
        if isinstance(node, dict):
            return {key: restored(child) for key, child in node.items()}
        return tuple(map(restored, node)) if isinstance(node, tuple) else 0

    return optree.tree_structure(restored(like), **_RULES).unflatten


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
