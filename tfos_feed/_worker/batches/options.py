"""The arguments of `batches` and `dataset`, checked once."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tfos_feed._core import nest, options, steps
from tfos_feed._core.messages import Form, Name, Nulls
from tfos_feed._core.nest import Path


@dataclass(frozen=True)
class Declared:
    """An entry of `dtypes`."""

    dtype: np.dtype | None = None
    ragged: bool = False

    @classmethod
    def of(cls, value: Any) -> "Declared":
        if isinstance(value, str) and value.startswith("ragged"):
            return cls(cls.of(value.removeprefix("ragged").strip() or None).dtype, ragged=True)
        if value is None:
            return cls()
        try:
            dtype = np.dtype(object if str(value) == "string" else getattr(value, "as_numpy_dtype", value))
        except TypeError:
            raise TypeError(
                f"dtypes must hold dtypes, 'ragged' or such as 'ragged int32', not {value!r}."
            ) from None
        return cls(np.dtype(object) if dtype.kind in "SU" else dtype)


@dataclass(frozen=True)
class Request:
    batch_size: int
    columns: Any = None
    drop_remainder: bool = False
    shuffle: int = 0
    seed: int | None = None
    fill_null: Any = None
    dtypes: Any = None
    pad: Any = None

    def __post_init__(self) -> None:
        options.whole("batch_size", self.batch_size, 1)
        if self.shuffle is True:
            raise TypeError("shuffle is the size of a buffer in rows, such as 10_000, not True.")
        options.whole("shuffle", self.shuffle or 0, 0)
        options.whole("seed", self.seed or 0, 0)
        for each in _values(self.dtypes):
            Declared.of(each)
        for each in _values(self.pad):
            if not (each is None or isinstance(each, bool)):
                options.whole("pad", each, 1)
        self.form("train")

    def form(self, purpose: Any) -> Form:
        names = None if self.columns is None else tuple(sorted(set(_names(self.columns)), key=repr))
        if self.fill_null is None:
            return Form(purpose, False, names)
        by_column = [option for option in (self.dtypes, self.pad) if isinstance(option, Mapping)]
        varying = self.varies(()) or {key: self.varies((key,)) for option in by_column for key in option}
        with np.printoptions(threshold=sys.maxsize):
            text = repr(
                [
                    sorted(v.items(), key=repr) if isinstance(v, Mapping) else v
                    for v in (self.fill_null, varying)
                ]
            )
        return Form(purpose, False, names, Nulls(self.fill_null, varying), text)

    def varies(self, path: Path) -> bool:
        """Whether a column's arrays are declared to differ in length."""
        return Declared.of(nest.option_for(self.dtypes, path)).ragged or bool(nest.option_for(self.pad, path))

    def names_as_varying(self, path: Path) -> bool:
        """The same, but by the column's name, and not by one value that also stands for the scalars."""
        dtypes, pad = (option if isinstance(option, Mapping) else None for option in (self.dtypes, self.pad))
        return replace(self, dtypes=dtypes, pad=pad).varies(path)

    def rows_for(self, count: int) -> int:
        """The rows that a worker has to take in before it has handed out `count` batches."""
        return steps.rows_needed(count, self.batch_size, self.drop_remainder) + (self.shuffle or 0)


def _values(option: Any) -> list[Any]:
    return list(option.values()) if isinstance(option, Mapping) else [option]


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
