"""For a shuffle or a checkpoint, a feeder numbers its rows, and sums up their content to see whether they repeat."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, compress
from types import SimpleNamespace
from typing import Any

import google_crc32c
import numpy as np

from tfos_feed._columns import from_rows
from tfos_feed._core import inputs, order, row_sets
from tfos_feed._core.messages import Form, Mark, Terms
from tfos_feed._feeder import chunks

_GROUP_BYTES = 1 << 20  # Marks lie between groups, whose cuts must not depend on the number of workers.


class Numbering:
    def __init__(self, terms: Terms, partition: int, report: Callable[[Mark, bool], None]) -> None:
        """`report` gets each mark, before its rows are dealt, and whether the content has changed."""
        self.terms, self._partition, self._report = terms, partition, report
        self.mark, self._checksum, self._changed = Mark(), 0, False
        self._done = row_sets.mask(terms.done)
        self._left = np.flatnonzero(~self._done)
        self._numbered = 0

    def rows(self, rows: Iterable[Any], form: Form) -> Iterator[Any]:
        """Those that are to be dealt."""

        def kept(group: list[Any]) -> Iterable[Any]:
            pickler = pickle.Pickler(SimpleNamespace(write=self._add), 5)
            pickler.fast = True  # Otherwise equal values would differ by which of them are one object.
            pickler.dump(from_rows.convert(group, form))
            keep = self._passed(len(group))
            return group if keep is None else compress(group, keep.tolist())

        groups = chunks.lists_of(rows, 1, chunks.targets(_GROUP_BYTES))
        return chain.from_iterable(kept(group) for group, _ in groups if group)

    def batches(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The same for Arrow."""
        for batch in filter(len, batches):
            for buffer in filter(None, chain.from_iterable(column.buffers() for column in batch.columns)):
                self._add(buffer)
            keep = self._passed(len(batch))
            if keep is None or keep.any():
                yield batch if keep is None else batch.filter(keep)

    def end(self) -> None:
        self._reach(replace(self.mark, is_last=True))

    def ids(self, count: int) -> np.ndarray:
        """Of the next rows that are dealt: their places in a shuffle, or else their ids."""
        terms, numbers = self.terms, np.arange(self._numbered, self._numbered + count)
        self._numbered += count
        if terms.shuffle:
            # Rows beyond the expected length get no place. Such a run is done again.
            known = order.places(terms.shuffle, terms.total, terms.start + numbers[numbers < terms.length])
            return np.concatenate([known, np.full(count - len(known), -1)])
        gaps = self._left[self._numbered - count : self._numbered]
        numbers += len(self._done) - len(self._left)
        numbers[: len(gaps)] = gaps
        return row_sets.ids(self._partition, numbers)

    def _add(self, data: Any) -> None:
        raw = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self._checksum = google_crc32c.extend(self._checksum, np.frombuffer(raw, np.uint8))

    def _passed(self, count: int) -> np.ndarray | None:
        """Which of these rows are dealt; None for all."""
        done = self._done[self.mark.rows : self.mark.rows + count]
        self._reach(Mark(self.mark.rows + count, self._checksum))
        if self.terms.only_counts:
            return np.zeros(count, bool)
        return ~np.pad(done, (0, count - len(done))) if done.any() else None

    def _reach(self, mark: Mark) -> None:
        self._changed |= inputs.has_changed(self.terms.expected, self.mark, mark)
        self.mark = mark
        self._report(mark, self._changed)
