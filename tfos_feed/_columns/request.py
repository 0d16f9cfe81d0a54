"""The arguments of `batches` and `dataset`, checked once."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tfos_feed._core import nest, options, steps
from tfos_feed._core.messages import ColumnSpec, Demand, Name, Rules
from tfos_feed._core.nest import Path

# A name; a list of names, to stack into a matrix; or a tuple or dict of any of those.
ColumnChoice: TypeAlias = "Name | list[Name] | tuple[ColumnChoice, ...] | Mapping[Any, ColumnChoice] | None"
PerColumn: TypeAlias = Any  # One value for all columns, or a dict from a column to its value.


@dataclass(frozen=True)
class Declared:
    """An entry of `dtypes`."""

    dtype: np.dtype | None = None
    ragged: bool = False
    sparse: bool = False

    @classmethod
    def of(cls, value: Any) -> Declared:
        if isinstance(value, str) and value.startswith(("ragged", "sparse")):
            dtype, sparse = cls.of(value[6:].strip() or None).dtype, value.startswith("sparse")
            if sparse and dtype is not None and (dtype.kind not in "biuf" or dtype == np.float16):
                raise ValueError(f"dtypes has {value!r}, and a sparse matrix cannot hold that type.")
            return cls(dtype, ragged=not sparse, sparse=sparse)
        if value is None:
            return cls()
        try:
            dtype = np.dtype(object if str(value) == "string" else getattr(value, "as_numpy_dtype", value))
        except TypeError:
            raise TypeError(
                f"dtypes must hold dtypes, 'ragged', 'sparse' or such as 'ragged int32', not {value!r}."
            ) from None
        return cls(np.dtype(object) if dtype.kind in "SU" else dtype.newbyteorder("="))


@dataclass(frozen=True)
class Request:
    batch_size: int
    columns: ColumnChoice = None
    drop_remainder: bool = False
    shuffle: int = 0
    seed: int | None = None
    fill_null: PerColumn = None
    dtypes: PerColumn = None
    pad: PerColumn = None
    truncate: PerColumn = None

    def __post_init__(self) -> None:
        options.whole("batch_size", self.batch_size, 1)
        if not isinstance(self.shuffle, bool):
            options.whole("shuffle", self.shuffle or 0, 0)
        options.whole("seed", self.seed or 0, 0)
        for each in _values(self.dtypes):
            Declared.of(each)
        for each in _values(self.pad):
            if not (each is None or isinstance(each, bool)):
                options.whole("pad", each, 1)
        for name, each in (
            self.truncate.items() if isinstance(self.truncate, Mapping) else [(None, self.truncate)]
        ):
            if each is not None and (
                isinstance(each, bool) or not isinstance(each, numbers.Integral) or not each
            ):
                raise ValueError(
                    f"truncate{'' if name is None else f' of the column {name!r}'} must be a number of items, "
                    f"negative for the last ones, not {each!r}."
                )
        for name in _keys(self.truncate, self.pad):
            if (
                self._is_sparse((name,))
                and isinstance(self.dtypes, Mapping)
                and self.names_as_varying((name,))
            ):
                raise ValueError(
                    f"Column {name!r} is declared sparse, so pad and truncate cannot apply to it."
                )
        self.form("train")

    def form(self, purpose: Any, extra: str | None = None) -> ColumnSpec:
        names = None if self.columns is None else tuple(sorted(set(_names(self.columns)), key=repr))
        sparse = self._is_sparse(()) or {key: self._is_sparse((key,)) for key in _keys(self.dtypes)}
        varying = self.varies(()) or {
            k: self.varies((k,)) for k in _keys(self.dtypes, self.pad, self.truncate)
        }
        rules = Rules(
            self.fill_null,
            None if self.fill_null is None else varying,
            sparse if any(_values(sparse)) else None,
        )
        with np.printoptions(threshold=sys.maxsize):
            text = repr(
                [sorted(v.items(), key=repr) if isinstance(v, Mapping) else v for v in vars(rules).values()]
            )
        return ColumnSpec(purpose, False, names, rules, text, tuple(self._demands()), extra)

    def _demands(self) -> Iterator[Demand]:
        for argument in "fill_null", "pad":
            yield from (Demand(argument, name) for name in _keys(getattr(self, argument)))
        for name in _keys(self.truncate):
            yield Demand("truncate", name, "arrays" if self.truncate[name] else None)
        for name in _keys(self.dtypes):
            declared = Declared.of(self.dtypes[name])
            is_number = declared.dtype is not None and declared.dtype != object
            yield Demand("dtypes", name, "vectors" if declared.sparse else "numbers" if is_number else None)

    def _is_sparse(self, path: Path) -> bool:
        return Declared.of(nest.option_for(self.dtypes, path)).sparse

    def varies(self, path: Path) -> bool:
        """Whether a column's arrays are declared to differ in length."""
        dtype, pad, truncate = (
            nest.option_for(each, path) for each in (self.dtypes, self.pad, self.truncate)
        )
        return Declared.of(dtype).ragged or bool(pad or truncate)

    def names_as_varying(self, path: Path) -> bool:
        """The same, but by the column's name, and not by one value that also stands for the scalars."""
        given = (each if isinstance(each, Mapping) else {} for each in (self.dtypes, self.pad, self.truncate))
        dtype, pad, truncate = (nest.option_for(each, path) for each in given)
        return Declared.of(dtype).ragged or bool(pad or truncate)

    def rows_for(self, count: int) -> int:
        """The rows that a worker has to take in before it has handed out `count` batches."""
        return steps.rows_needed(count, self.batch_size, self.drop_remainder) + (self.shuffle or 0)


def _values(option: PerColumn) -> list[Any]:
    return list(option.values()) if isinstance(option, Mapping) else [option]


def _keys(*options: Any) -> list[Name]:
    return [key for option in options if isinstance(option, Mapping) for key in option]


def _names(columns: Any) -> Iterator[Name]:
    if isinstance(columns, str | int) and not isinstance(columns, bool):
        yield columns
    elif isinstance(columns, tuple | list | Mapping) and len(columns):
        for child in columns.values() if isinstance(columns, Mapping) else columns:
            if isinstance(columns, list) and not isinstance(child, str | int):
                raise TypeError(
                    f"A list in columns is stacked into a matrix, so it holds names, not {child!r}."
                )
            yield from _names(child)
    else:
        raise TypeError(f"columns must be a name, or a tuple, list or dict of names, not {columns!r}.")
