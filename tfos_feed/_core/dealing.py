"""Which row goes to which worker.

Row i of a partition goes to rank i mod W. The partition's *tail*, its last rows when they are fewer
than W, goes round-robin from a cursor that all partitions share, so totals differ by at most one.
"""

from collections.abc import Sequence

from tfos_feed.errors import DataError


def stripe(rows: int, rank: int, workers: int, cursor: int) -> tuple[slice, int | None]:
    """A rank's share of a chunk: its evenly dealt rows, and the index of its tail row if it gets one."""
    even = rows - rows % workers
    extra = even + (rank - cursor) % workers
    return slice(rank, even, workers), extra if extra < rows else None


class Ledger:
    """The coordinator's account of one pass: where each tail goes, and each worker's total."""

    def __init__(self, workers: int, cursor: int = 0) -> None:
        self.totals = [0] * workers
        self._cursor = cursor % workers
        self._partitions: dict[int, tuple[int, int]] = {}

    def tail(self, partition: int, rows: int) -> int:
        """The cursor for a partition's tail. Every attempt at the partition gets the same answer."""
        if partition not in self._partitions:
            workers = len(self.totals)
            self._partitions[partition] = rows, self._cursor
            for rank in range(workers):
                self.totals[rank] += rows // workers + ((rank - self._cursor) % workers < rows % workers)
            self._cursor = (self._cursor + rows) % workers
        return self._cursor_of(partition, rows)

    def book(self, partition: int, rows: int, shares: Sequence[int]) -> int:
        """For a partition whose rows go by their places in a shuffle."""
        if partition not in self._partitions:
            self._partitions[partition] = rows, 0
            self.totals = [total + share for total, share in zip(self.totals, shares, strict=True)]
        return self._cursor_of(partition, rows)

    @property
    def lengths(self) -> list[int]:
        return [rows for _, (rows, _) in sorted(self._partitions.items())]

    def _cursor_of(self, partition: int, rows: int) -> int:
        dealt, cursor = self._partitions[partition]
        if dealt != rows:
            raise DataError(
                f"Partition {partition} had {dealt:,} rows, and {rows:,} when Spark ran it again. {UNSTABLE}"
            )
        return cursor

    def forget_partitions(self) -> None:
        """Makes room for a stream's next micro-batch, whose partitions are numbered from 0 again."""
        self._partitions.clear()


UNSTABLE = "The input is not deterministic: persist or checkpoint it before training."


def check_enough(rows: int, workers: int, what: str = "training") -> None:
    if rows == 0:
        raise DataError(f"The {what} input is empty.")
    if rows < workers:
        raise DataError(
            f"The {what} input has fewer rows than workers: {rows} for {workers}. Each worker needs a row."
        )
