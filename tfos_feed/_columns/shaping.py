"""From a stripe's columns to what was asked for: cast, chosen, stacked and padded."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfos_feed._columns import arrays, casts, cutting, sizes
from tfos_feed._columns.layouts import Column, Dense, Gaps, Ragged, Sparse, Text, Unfilled, are_all, as_dense
from tfos_feed._columns.request import ColumnChoice, Declared, Request
from tfos_feed._columns.steady import SteadyColumn, shows_items
from tfos_feed._core import nest
from tfos_feed._core.advice import Cure, SetOption
from tfos_feed._core.demands import Content, check_demands
from tfos_feed._core.messages import Name
from tfos_feed._core.nest import Nest, Path
from tfos_feed.errors import DataError

Block = list[Column]  # The same rows of each column in a batch.

_GROWN_BYTES = 1 << 20


@dataclass
class _Leaf:
    path: Path
    column: Column


class Shaper:
    def __init__(
        self, request: Request, warn: Callable[[str], None] = lambda _: None, like: Shaper | None = None
    ) -> None:
        """With `like`, the columns come in that one's order, whichever row is first."""
        self._request, self.warn = request, warn
        self._columns: dict[Path, SteadyColumn] = {}
        self._template: Nest = like._template if like else None
        self.paths: list[Path] = []
        self.pads: list[int | bool | None] = []
        self.build: Callable[[Sequence[Any]], Any] = list

    def blocks(self, stripes: Iterable[Nest], read_ahead: int = 0) -> Iterator[Block]:
        """While a column has shown only nulls and empty arrays, up to `read_ahead` bytes wait for one that tells."""
        stripes, held, nbytes = iter(stripes), [], 0
        telling: dict[Path, Unfilled] = {}
        for stripe in stripes:
            held.append(stripe)
            found = dict(nest.leaves(stripe))
            telling = {path: column for path, column in found.items() if shows_items(column)} | telling
            if (
                found.keys() <= telling.keys()
                or (nbytes := nbytes + sum(map(sizes.of_column, found.values()))) >= read_ahead
            ):
                break
        for path, column in nest.leaves(held[0]) if len(held) > 1 else ():
            if path in telling and not shows_items(column):
                present = _present(telling[path])
                assert present is not None
                self._column(path).conform(arrays.example(present))
        telling.clear()
        for stripe in itertools.chain((held.pop(0) for _ in range(len(held))), stripes):
            yield from map(self.shape, self._in_slices(stripe))

    def _in_slices(self, stripe: Nest) -> Iterator[Nest]:
        found = list(nest.leaves(stripe))
        growth = sum(self._column(path).growth(c) for path, c in found if type(c) is not np.ndarray)
        if not growth:
            yield stripe
            return
        rows = max(int(_GROWN_BYTES // growth), self._request.batch_size)
        for start in range(0, len(found[0][1]), rows):
            yield nest.transform(lambda _, column: column[start : start + rows], stripe)  # noqa: B023

    def shape(self, stripe: Nest) -> Block:
        found = dict(nest.leaves(stripe))
        first = not self.paths
        if self._template is None:
            self._template = nest.transform(lambda *_: 0, stripe)
            self._check_options(found)
        elif found.keys() != (expected := dict(nest.leaves(self._template))).keys():
            found = self._with_fields(found, list(expected))
        whole = nest.transform(
            lambda path, _: _Leaf(path, self._column(path).conform(found[path])), self._template
        )
        chosen = whole if self._request.columns is None else self._select(self._request.columns, whole)
        leaves = [leaf for _, leaf in nest.leaves(chosen)]
        if first:
            self.build = nest.builder(chosen)
            self.paths = [leaf.path for leaf in leaves]
            self.pads = [self._pad_for(leaf) if leaf.path in found else None for leaf in leaves]
        # A column that is chosen twice must not change in one place when the user changes it in the other.
        firsts = {id(leaf): number for number, leaf in reversed(list(enumerate(leaves)))}
        return [leaf.column if firsts[id(leaf)] == n else leaf.column.copy() for n, leaf in enumerate(leaves)]

    def batches(self, block: Block, count: int) -> Iterator[Nest]:
        """So many of equal size, as `batches` hands them out."""
        columns = map(cutting.batches, block, itertools.repeat(count), self.pads, self.paths)
        return map(self.build, zip(*columns, strict=True))

    def batch_bytes(self, block: Block) -> int:
        """About what each batch from this block adds to a bundle. Some are only made when their turn comes."""
        size, nbytes = self._request.batch_size, 0
        for column, pad in zip(block, self.pads, strict=False):
            if pad:
                items = arrays.unnest(column)[1]
                nbytes += size * pad * 8 * math.prod(getattr(items, "shape", ())[1:])
            elif not cutting.is_binary(column):
                nbytes += sizes.of_column(column[:size])
        return nbytes

    def declared(self, path: Path) -> Declared:
        return Declared.of(nest.option_for(self._request.dtypes, path))

    def _column(self, path: Path) -> SteadyColumn:
        if path not in self._columns:
            self._columns[path] = SteadyColumn(self._request, path, self.warn)
        return self._columns[path]

    def _check_options(self, found: dict[Path, Unfilled]) -> None:
        contents = {path: _content(column) for path, column in found.items()}
        check_demands(self._request.form("train"), contents)
        for path, content in contents.items():
            if content and not content.arrays and len(path) == 1 and self._request.names_as_varying(path):
                self.warn(f"{nest.label(path)} holds no arrays, so pad and 'ragged' do nothing to it.")

    def _with_fields(self, found: dict[Path, Unfilled], expected: list[Path]) -> dict[Path, Unfilled]:
        """A struct that is null in all of a chunk's rows, or a list of them that is empty, shows no fields."""
        spread: dict[Path, Unfilled] = {}
        below: dict[Path, list[Path]] = {}
        for path in expected:
            for length in range(len(path) + 1):
                below.setdefault(path[:length], []).append(path)
        for path, column in found.items():
            fields = below.get(path, [])
            spread |= dict.fromkeys(fields if fields and not shows_items(column) else [path], column)
        if spread.keys() != set(expected):
            before, now = ([nest.dotted(path) for path in paths] for paths in (expected, spread))
            problem, known = (
                f"The rows differ in their fields: {before} in some, {now} in others.",
                set(expected),
            )
            if any(path[:n] in known for path in spread for n in range(len(path))):
                problem += " If a struct is null or empty in all the first rows, feed a DataFrame, which has a schema."
            raise DataError(problem)
        return spread

    def _select(self, wanted: ColumnChoice, whole: dict[Name, Nest]) -> Nest:
        if isinstance(wanted, Mapping):
            return {key: self._select(child, whole) for key, child in wanted.items()}
        if isinstance(wanted, tuple):
            return tuple(self._select(child, whole) for child in wanted)
        if isinstance(wanted, list):
            return self._stack([leaf for name in wanted for _, leaf in nest.leaves(whole[name])], wanted)
        assert wanted is not None
        return whole[wanted]

    def _stack(self, leaves: list[_Leaf], names: list[Name]) -> _Leaf:
        parts: list[Dense] = []
        for leaf in leaves:
            if isinstance(leaf.column, Sparse):
                raise DataError(
                    f"{nest.label(leaf.path)} is declared sparse, so it cannot be stacked into a matrix. Choose "
                    "it on its own, or join the columns in Spark with VectorAssembler."
                )
            length = self._pad_for(leaf)
            column = leaf.column if length is True else arrays.pad(leaf.column, length, leaf.path)
            if isinstance(column, Ragged):
                raise DataError(
                    f"{nest.label(leaf.path)} has arrays of unequal length, so it cannot be stacked into a matrix.",
                    Cure("Give {}.", SetOption("pad", leaf.path, "length")),
                )
            parts.append(as_dense(column).reshape(len(column), -1))
        path = (*leaves[0].path, "...")
        if are_all(parts, Text) and all(part.kind == "string" for part in parts):
            ends = np.cumsum([part.size for part in parts])
            order = [np.arange(e - p.size, e).reshape(p.shape) for p, e in zip(parts, ends, strict=True)]
            flat = Text.join([part.reshape(-1) for part in parts])
            return _Leaf(path, flat[np.concatenate(order, axis=1).ravel()].reshape(len(parts[0]), -1))
        unified = casts.unify(list(map(arrays.plain, parts)))
        if unified[0].dtype == object and not all(map(arrays.is_text, unified)):
            raise DataError(
                f"No one dtype holds all values of the columns {names}.",
                Cure("Declare one with {}, or pick them apart.", SetOption("dtypes")),
            )
        return _Leaf(path, np.concatenate(unified, axis=1))

    def _pad_for(self, leaf: _Leaf) -> int | bool | None:
        applies = arrays.holds_arrays(leaf.column) and not isinstance(leaf.column, Sparse)
        return nest.option_for(self._request.pad, leaf.path) if applies else None


def _present(column: Unfilled) -> Column | None:
    return column.present if isinstance(column, Gaps) else column


def _content(sent: Unfilled) -> Content | None:
    column = _present(sent)
    if column is None:
        return None
    return Content(
        arrays.holds_arrays(column), isinstance(column, Sparse), arrays.is_text(arrays.innermost(column))
    )
