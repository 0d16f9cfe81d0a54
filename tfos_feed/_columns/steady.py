"""One column over a pass: filled, cut and cast, in a type and shape that change only when a value needs it."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tfos_feed._columns import arrays, casts, nulls, vectors
from tfos_feed._columns.layouts import OBJECT, Column, Dense, Gaps, Ragged, Sparse, Unfilled
from tfos_feed._columns.request import Declared, Request
from tfos_feed._core import nest
from tfos_feed._core.advice import Cure, SetOption
from tfos_feed._core.nest import Path
from tfos_feed.errors import DataError

_WIDE = 10_000  # Values in a vector.


def shows_items(column: Unfilled) -> bool:
    """Nulls and empty arrays do not tell all of a column's shape."""
    present = column.present if isinstance(column, Gaps) else column
    return present is not None and len(arrays.innermost(present)) > 0


class SteadyColumn:
    def __init__(self, request: Request, path: Path, warn: Callable[[str], None]) -> None:
        self._request, self._path, self._warn = request, path, warn
        self._declared = Declared.of(nest.option_for(request.dtypes, path))
        self._fill = nest.option_for(request.fill_null, path)
        self._truncate = nest.option_for(request.truncate, path)
        self._like: Column | None = None  # A row of what has been handed out.
        self._nulls_were: str | None = None  # What nulls were made, where the rows so far had to decide.

    def growth(self, column: Unfilled) -> float:
        """The bytes that a row may grow to. Nulls and zeros take no room on their way."""
        if isinstance(column, Gaps):
            like = column.present if shows_items(column) else self._like
            if like is None or np.ndim(self._fill):
                return np.inf
            return like[:1].nbytes if isinstance(like, np.ndarray) else self.growth(like)
        items = arrays.innermost(column)
        if not isinstance(items, Sparse) or (self._declared.sparse and items is column):
            return 0
        return 8 * int(items.sizes.max(initial=0)) if items is column else np.inf

    def conform(self, column: Unfilled) -> Column:
        if not isinstance(column, np.ndarray):
            column = self._filled(column) if isinstance(column, Gaps) else self._seen(self._expanded(column))
        else:
            self._seen(column)
        if not isinstance(column, Sparse) and arrays.holds_arrays(column):
            if self._declared.ragged or self._truncate:
                column = arrays.as_ragged(column)
            if self._truncate:
                if not isinstance(column, Ragged):
                    raise DataError(
                        f"{nest.label(self._path)} holds arrays that differ in their number of axes, so it "
                        "cannot be truncated."
                    )
                column = arrays.truncate(column, self._truncate)
        if self._fill is not None:
            column = arrays.on_items(lambda items: nulls.without_nan(items, self._fill), column)
        if self._declared.dtype is not None:
            column = arrays.on_items(self._cast, column)
        like = self._like
        if isinstance(column, Sparse):
            self._check_sizes(column)
        if like is None or arrays.kind_of(column) != arrays.kind_of(like):
            if like is not None:
                self._check_family(arrays.innermost(like), arrays.innermost(column))
                column = arrays.concat([like, column], self._path)[len(like) :]
            if like is None or shows_items(column) or not shows_items(like):
                self._like = arrays.example(column)
        elif not shows_items(like):
            self._like = arrays.example(column)
        if self._nulls_were == "arrays of their neighbours' length" and isinstance(column, Ragged):
            raise self._misfilled("later rows differ in length")
        return column

    def _expanded(self, column: Column) -> Column:
        items = arrays.innermost(column)
        if not isinstance(items, Sparse) or (self._declared.sparse and items is column):
            return column
        if items is column and (size := int(items.sizes.max(initial=0))) >= _WIDE:
            self._warn(
                f"{nest.label(self._path)} holds sparse vectors of size {size:,}, which are read with all their "
                f"zeros. To keep them sparse, give {SetOption('dtypes', self._path, repr('sparse')).worded('feed')}."
            )
        return arrays.dense(column)

    def _seen(self, column: Column) -> Column:
        """Holds the first rows that are not null against what was made of the nulls before them."""
        if self._nulls_were in ("single values", "empty arrays") and len(column):
            if arrays.holds_arrays(column) if self._nulls_were == "single values" else column.ndim > 1:
                raise self._misfilled(
                    "later rows hold arrays of one length" if column.ndim > 1 else "later rows hold arrays"
                )
            self._nulls_were = None
        return column

    def _filled(self, gaps: Gaps) -> Column:
        path, like = self._path, self._like
        present = None if gaps.present is None else self._seen(self._expanded(gaps.present))
        if present is not None and (len(present) or like is None):
            varies = (
                like is not None
                and arrays.kind_of(like)[1] != arrays.kind_of(present)[1]
                and not isinstance(present, Sparse)
                and arrays.holds_arrays(like)
                and shows_items(like)
            )
            like = arrays.as_ragged(present) if varies or isinstance(like, Ragged) else present
        if like is None and self._declared.sparse and isinstance(self._request.dtypes, Mapping):
            like = vectors.of_dense(np.empty((0, 0)))
        if self._fill is not None and np.ndim(self._fill) == 0:
            like = self._like_for_one_value(like)
        return nulls.filled(Gaps(gaps.places, present), self._fill, like, path)

    def _like_for_one_value(self, like: Column | None) -> Column | None:
        if isinstance(like, Sparse):
            if not len(like):
                raise DataError(
                    f"{nest.label(self._path)} is null in all the first rows, so the size of its vectors is not "
                    "known. Drop such rows in Spark, or give fill_null a whole vector."
                )
            return like
        if like is None:
            # An option that names the column says that it holds arrays, even before one has been seen.
            if self._request.names_as_varying(self._path):
                return Ragged(np.zeros(1, np.int64), np.empty(0))
            self._nulls_were = "single values"
        elif arrays.holds_arrays(like) and self._request.varies(self._path):
            return arrays.as_ragged(like)
        elif like.ndim > 1:
            self._nulls_were = "arrays of their neighbours' length" if len(like) else "empty arrays"
            return like if len(like) else arrays.as_ragged(like)
        return like

    def _misfilled(self, but: str) -> DataError:
        start = "has nulls" if "neighbours" in str(self._nulls_were) else "is null in all the first rows"
        return DataError(
            f"{nest.label(self._path)} {start}, which were filled with {self._nulls_were}, and {but}.",
            Cure("Declare {}, or give fill_null a list.", SetOption("dtypes", self._path, repr("ragged"))),
        )

    def _check_sizes(self, column: Sparse) -> None:
        size = (self._like if isinstance(self._like, Sparse) else column).sizes[0]
        if len(others := column.sizes[column.sizes != size]):
            raise DataError(
                f"{nest.label(self._path)} has vectors of size {size:,} and of size {others[0]:,}, which no "
                "sparse matrix holds."
            )

    def _check_family(self, before: Dense | Sparse, items: Dense | Sparse) -> None:
        """Neither text nor times may turn into numbers."""
        if isinstance(before, Sparse) or isinstance(items, Sparse) or not (before.size and items.size):
            return
        first, second = (arrays.plain(each[:1]).flat[0] for each in (before, items))
        if self._family(first) != self._family(second):
            shown = first.item() if isinstance(first, np.number) else first
            raise DataError(
                f"{nest.label(self._path)} mixes {shown!r} and {second!r}. Check its values, and fill_null."
            )

    def _family(self, value: object) -> str:
        if isinstance(value, np.datetime64 | np.timedelta64) and self._declared.dtype is None:
            return "time"
        return "text" if isinstance(value, str | bytes) else "number"

    def _cast(self, items: Column) -> Column:
        dtype = self._declared.dtype
        assert dtype is not None
        if isinstance(items, Sparse):
            return items.with_values(self._cast(items.values.items))
        # One dtype for all columns means the numbers.
        if arrays.is_text(items) and (dtype == OBJECT or not isinstance(self._request.dtypes, Mapping)):
            return items
        items = arrays.plain(items)
        cast = casts.exactly(items, dtype, rounding=True)
        if cast is None:
            raise DataError(
                f"{nest.label(self._path)} holds {casts.misfit(items, dtype, rounding=True)!r}, which cannot be "
                f"{dtype} without changing.",
                Cure("Declare a wider type in {}, or convert it in Spark.", SetOption("dtypes")),
            )
        return cast
