"""For a shuffle or a checkpoint, a feeder numbers its rows, and sums up their content to see whether they repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import compress, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from tfos_feed._columns import from_rows
from tfos_feed._core import inputs, permutation, row_sets
from tfos_feed._core.messages import ColumnSpec, PartitionDigest, Terms
from tfos_feed._feeder.digest import Digest

if TYPE_CHECKING:
    import pyarrow as pa

# An RDD's rows are summed up as columns, whose types depend on the rows that are converted together. So checkpoints
# rely on these cuts: a group has twice the rows of the one before, as far as that one's size and these limits allow.
_GROUP_ROWS, _GROUP_BYTES = 256, 1 << 20
_FIRST_REPORT_BYTES, _REPORT_BYTES = 64 << 10, 1 << 20  # Rows wait until their mark has been reported.
_REPORT_ROWS = 16384


class Numbering:
    def __init__(self, terms: Terms, partition: int, report: Callable[[PartitionDigest, bool], None]) -> None:
        """`report` gets a mark that covers all rows before they are dealt, and whether the content has changed."""
        self.terms, self._partition, self._report = terms, partition, report
        self.mark, self._digest, self._changed = PartitionDigest(), Digest(), False
        self._done = row_sets.mask(terms.done)
        self._left = np.flatnonzero(~self._done)
        self._numbered = 0

    def rows(self, rows: Iterable[Any], form: ColumnSpec) -> Iterator[Any]:
        """Those that are to be dealt."""
        rest, count, due = iter(rows), 1, _FIRST_REPORT_BYTES
        waiting: list[Any] = []
        while group := list(islice(rest, count)):
            before = self._digest.nbytes
            self._digest.add_columns(from_rows.convert(group, form))
            keep = self._dealt_of(len(group))
            self._pass(len(group))
            waiting += group if keep is None else compress(group, keep.tolist())
            fitting = _GROUP_BYTES * len(group) // (self._digest.nbytes - before + 1)
            count = max(min(2 * count, _GROUP_ROWS, fitting), 1)
            if self._digest.nbytes >= due or len(waiting) >= _REPORT_ROWS:
                due = self._digest.nbytes + _REPORT_BYTES
                self._report(self.mark, self._changed)
                yield from waiting
                waiting = []
        self._report(self.mark, self._changed)
        yield from waiting

    def batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """The same for Arrow. The mark of an earlier run may lie inside a batch."""
        for batch in filter(len, batches):
            keep = self._dealt_of(len(batch))
            to_expected = max(self.terms.expected.rows - self.mark.rows, 0)
            for part in filter(len, (batch.slice(0, to_expected), batch.slice(min(to_expected, len(batch))))):
                self._digest.add_arrow(part)
                self._pass(len(part))
            self._report(self.mark, self._changed)
            if keep is None or keep.any():
                yield batch if keep is None else batch.filter(keep)

    def end(self) -> None:
        self._reach(replace(self.mark, is_last=True))
        self._report(self.mark, self._changed)

    def ids(self, count: int) -> np.ndarray:
        """Of the next rows that are dealt: their places in a shuffle, or else their ids."""
        terms, numbers = self.terms, np.arange(self._numbered, self._numbered + count)
        self._numbered += count
        if terms.shuffle:
            # Rows beyond the expected length get no place. Such a run is done again.
            known = permutation.places(
                terms.shuffle, terms.total, terms.start + numbers[numbers < terms.length]
            )
            return np.concatenate([known, np.full(count - len(known), -1)])
        gaps = self._left[self._numbered - count : self._numbered]
        numbers += len(self._done) - len(self._left)
        numbers[: len(gaps)] = gaps
        return row_sets.ids(self._partition, numbers)

    def _dealt_of(self, count: int) -> np.ndarray | None:
        """Which of the next rows are dealt; None for all."""
        if self.terms.only_counts:
            return np.zeros(count, bool)
        done = self._done[self.mark.rows : self.mark.rows + count]
        return ~np.pad(done, (0, count - len(done))) if done.any() else None

    def _pass(self, count: int) -> None:
        self._reach(PartitionDigest(self.mark.rows + count, self._digest.checksum))

    def _reach(self, mark: PartitionDigest) -> None:
        self._changed |= inputs.has_changed(self.terms.expected, self.mark, mark)
        self.mark = mark
