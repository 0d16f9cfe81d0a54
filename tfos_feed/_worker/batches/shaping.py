"""From a stripe's columns to what was asked for: cast, chosen, stacked and padded."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfos_feed._columns import arrays
from tfos_feed._core import nest
from tfos_feed._core.nest import Path
from tfos_feed._worker.batches.options import Declared, Request
from tfos_feed.errors import DataError

Block = list[np.ndarray]  # The same rows of each column in a batch.


@dataclass
class _Leaf:
    path: Path
    column: np.ndarray


class Shaper:
    """It remembers each column's dtype and shape, so that they change only when a value needs it."""

    def __init__(self, request: Request, like: "Shaper | None" = None) -> None:
        """With `like`, the columns come in that one's order, whichever row is first."""
        self._request = request
        self._like: dict[Path, np.ndarray] = {}
        self._items: dict[Path, np.ndarray] = {}
        self._ragged: set[Path] = set()
        self._only_nulls: set[Path] = set()
        self._template: Any = like._template if like else None
        self.paths: list[Path] = []
        self.pads: list[Any] = []
        self.build: Callable[[Sequence[Any]], Any] = list

    def shape(self, stripe: Any) -> Block:
        found = dict(nest.leaves(stripe))
        first = not self.paths
        if self._template is None:
            self._template = nest.transform(lambda *_: 0, stripe)
            self._check_names(list(found))
        elif found.keys() != (expected := dict(nest.leaves(self._template))).keys():
            found = self._with_fields(found, list(expected))
        whole = nest.transform(lambda path, _: _Leaf(path, self._conform(path, found[path])), self._template)
        chosen = whole if self._request.columns is None else self._select(self._request.columns, whole)
        leaves = [leaf for _, leaf in nest.leaves(chosen)]
        if first:
            positions = itertools.count()
            self.build = nest.builder(nest.transform(lambda *_: next(positions), chosen))
            self.paths = [leaf.path for leaf in leaves]
            self.pads = [self._pad_for(leaf) if leaf.path in found else None for leaf in leaves]
        # A column that is chosen twice must not change in one place when the user changes it in the other.
        firsts = {id(leaf): number for number, leaf in reversed(list(enumerate(leaves)))}
        return [leaf.column if firsts[id(leaf)] == n else leaf.column.copy() for n, leaf in enumerate(leaves)]

    def batch(self, block: Block) -> Any:
        if any(self.pads):
            block = [
                pad(c, length, path) for c, length, path in zip(block, self.pads, self.paths, strict=True)
            ]
        return self.build(block)

    def declared(self, path: Path) -> Declared:
        return Declared.of(nest.option_for(self._request.dtypes, path))

    def _check_names(self, paths: list[Path]) -> None:
        known = {
            key for path in paths for n in range(len(path)) for key in (path[0], nest.dotted(path[: n + 1]))
        }
        for argument in ("fill_null", "dtypes", "pad") if self._request.columns is None else ():
            option = getattr(self._request, argument)
            for name in option.keys() - known if isinstance(option, Mapping) else ():
                raise DataError(
                    f"{argument} names the column {name!r}. The columns are {[nest.dotted(p) for p in paths]}."
                )

    def _with_fields(self, found: dict[Path, np.ndarray], expected: list[Path]) -> dict[Path, np.ndarray]:
        """A struct that is null in all of a chunk's rows, or a list of them that is empty, shows no fields."""
        spread = {}
        for path, column in found.items():
            hole, fields = arrays.is_hole(column), [p for p in expected if p[: len(path)] == path]
            for field in fields if fields and (hole or arrays.has_no_items(column)) else [path]:
                fill = nest.option_for(self._request.fill_null, field)
                spread[field] = arrays.objects([arrays.Hole(fill)] * len(column)) if hole else column
        if spread.keys() != set(expected):
            before, now = ([nest.dotted(path) for path in paths] for paths in (expected, spread))
            late = any(path[:n] in expected for path in spread for n in range(len(path)))
            advice = (
                " If a struct is null or empty in all the first rows, feed a DataFrame, which has a schema."
            )
            raise DataError(
                f"The rows differ in their fields: {before} in some, {now} in others.{advice * late}"
            )
        return spread

    def _conform(self, path: Path, column: np.ndarray) -> np.ndarray:
        like = self._like.get(path)
        if arrays.is_hole(column):
            fill, is_array = column[0].fill, like is not None and arrays.holds_arrays(like)
            # An option that names the column says that it holds arrays, even before one has been seen.
            varies = self._request.varies if is_array else self._request.names_as_varying
            if fill is not None and varies(path) and np.ndim(fill) == 0:
                column = np.empty((len(column), 0))
            else:
                column = arrays.filler(fill, len(column), like, path)
            if like is None:
                self._only_nulls.add(path)
        elif like is not None and path in self._only_nulls:
            self._only_nulls.remove(path)
            if arrays.holds_arrays(column) and not arrays.holds_arrays(like):
                raise DataError(
                    f"{nest.label(path)} is null in all the first rows, so they were filled with single values, "
                    f"and later rows hold arrays. Declare {nest.how_to_set('dtypes', path, repr('ragged'))}, or "
                    "give fill_null a list."
                )
        column = self._keep_item_type(path, column)
        if self._request.dtypes is not None:
            column = self._cast(path, column)
        if like is not None and path not in self._ragged and column.shape[1:] != like.shape[1:]:
            arrays.concat([like, column[:1]], path)  # Refuses single values beside arrays.
            self._ragged.add(path)
        if arrays.is_ragged(column) or path in self._ragged:
            self._ragged.add(path)
            column = arrays.as_ragged(column)
        elif like is not None and like.dtype != column.dtype:
            column = arrays.unify([like, column])[1]
        if like is None or (like.dtype, like.shape[1:]) != (column.dtype, column.shape[1:]):
            self._like[path] = column[:1].copy()
        return column

    def _keep_item_type(self, path: Path, column: np.ndarray) -> np.ndarray:
        """Empty lists do not tell their type, and neither text nor times may turn into numbers."""
        items = next((row for row in column if row.size), column[0]) if arrays.is_ragged(column) else column
        before = self._items.get(path)
        if not items.size:
            return column if before is None or items is not column else column.astype(before.dtype)
        if before is None or before.dtype != items.dtype:
            self._items[path] = items.reshape(-1)[:1].copy()
        if (
            before is not None
            and not arrays.is_ragged(before)
            and not arrays.is_ragged(items)
            and self._family(before, path) != self._family(items, path)
        ):
            raise DataError(
                f"{nest.label(path)} mixes {before.tolist()[0]!r} and {items.flat[0]!r}. "
                "Check its values, and fill_null."
            )
        return column

    def _family(self, items: np.ndarray, path: Path) -> str:
        if isinstance(items.flat[0], np.datetime64 | np.timedelta64) and self.declared(path).dtype is None:
            return "time"
        return "text" if arrays.is_text(items) else "number"

    def _cast(self, path: Path, column: np.ndarray) -> np.ndarray:
        declared = self.declared(path)
        if declared.ragged and column.ndim > 1:
            self._ragged.add(path)
        if declared.dtype is None:
            return column
        if arrays.is_ragged(column):
            lengths, items = arrays.unnest(column, path)
            return arrays.as_ragged(arrays.renest(self._cast(path, items), lengths))
        if arrays.is_text(column) and not isinstance(self._request.dtypes, Mapping):
            return column  # One dtype for all columns means the numbers.
        cast = arrays.exactly(column, declared.dtype, rounding=True)
        if cast is None:
            raise DataError(
                f"{nest.label(path)} holds {misfit(column, declared.dtype, rounding=True)!r}, which cannot be "
                f"{declared.dtype} without changing. Declare a wider type in dtypes=, or convert it in Spark."
            )
        return cast

    def _select(self, wanted: Any, whole: dict[Any, Any]) -> Any:
        if isinstance(wanted, Mapping):
            return {key: self._select(child, whole) for key, child in wanted.items()}
        if isinstance(wanted, tuple):
            return tuple(self._select(child, whole) for child in wanted)
        if isinstance(wanted, list):
            return self._stack([leaf for name in wanted for _, leaf in nest.leaves(whole[name])], wanted)
        return whole[wanted]

    def _stack(self, leaves: list[_Leaf], names: list[Any]) -> _Leaf:
        parts = []
        for leaf in leaves:
            length = self._pad_for(leaf)
            column = leaf.column if length is True else pad(leaf.column, length, leaf.path)
            if arrays.is_ragged(column):
                raise DataError(
                    f"{nest.label(leaf.path)} has arrays of unequal length, so it cannot be stacked into a matrix. "
                    f"Give {nest.how_to_set('pad', leaf.path, 'length')}."
                )
            parts.append(column.reshape(len(column), -1))
        parts = arrays.unify(parts)
        if parts[0].dtype == object and not all(map(arrays.is_text, parts)):
            raise DataError(
                f"No one dtype holds all values of the columns {names}. Declare one with dtypes=, or pick them apart."
            )
        return _Leaf((*leaves[0].path, "..."), np.concatenate(parts, axis=1))

    def _pad_for(self, leaf: _Leaf) -> Any:
        return nest.option_for(self._request.pad, leaf.path) if arrays.holds_arrays(leaf.column) else None


def in_slices(stripe: Any, rows: int) -> Iterator[Any]:
    """A column of nulls takes no room on its way, and may take much once it is filled."""
    found = [column for _, column in nest.leaves(stripe)]
    if not any(map(arrays.is_hole, found)):
        yield stripe
        return
    for start in range(0, len(found[0]), rows):
        yield nest.transform(lambda _, column: column[start : start + rows], stripe)  # noqa: B023


def misfit(column: np.ndarray, dtype: np.dtype, rounding: bool = False) -> Any:
    """A value that keeps the column from being `dtype`."""
    values = column.reshape(-1)
    while len(values) > 1:
        half = values[: len(values) // 2]
        values = half if arrays.exactly(half, dtype, rounding) is None else values[len(half) :]
    return values.tolist()[0]


def pad(column: np.ndarray, length: int | bool | None, path: Path) -> np.ndarray:
    """Fills rows up with zeros or empty strings: to `length`, or if that is True to the longest."""
    if not length:
        return column
    lengths, items = arrays.unnest(column, path)
    if arrays.is_ragged(items):
        items = pad(items, True, path)
    return pad_items(items, lengths, length, path)


def pad_items(items: np.ndarray, lengths: np.ndarray, length: int | bool, path: Path) -> np.ndarray:
    longest = int(lengths.max(initial=0))
    width = longest if length is True else length
    if longest > width:
        raise DataError(
            f"{nest.label(path)} has an array of length {longest}, more than pad={width}. Nothing is cut off silently."
        )
    padded = np.zeros((len(lengths), width, *items.shape[1:]), items.dtype)
    if arrays.is_text(items) or (items.dtype == object and not items.size):
        padded[...] = items.flat[0][:0] if items.size else ""
    padded[np.arange(width) < lengths[:, None]] = items
    return padded
