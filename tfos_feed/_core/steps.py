"""How a worker's rows become steps, so that all workers take the same number of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from tfos_feed.errors import DataError

LOOK = 6  # One worker can read this many batches while no other reads any: a peek and its prefetch.


def rows_needed(steps: int, batch_size: int, drop_remainder: bool) -> int:
    """The rows that a worker must have before it hands out `steps` full batches of an unsealed pass.

    The surplus proves that none of them is the last batch, or one whose rows are to be spread,
    even though another worker may end up with a row less.
    """
    return steps * batch_size + (batch_size + 1 if drop_remainder else 2)


def ready(rows: int, batch_size: int, drop_remainder: bool) -> int:
    """The most steps for which so many rows are enough."""
    return max(rows - rows_needed(0, batch_size, drop_remainder), 0) // batch_size


@dataclass(frozen=True)
class Plan:
    """One worker's steps in a sealed pass: `full` whole batches, and then the sizes in `last`."""

    full: int
    last: tuple[int, ...]
    dropped: int = 0
    padded: int = 0
    micro_batch: str | None = None  # Its name, if these steps end one of a stream's, and not the pass.

    @property
    def steps(self) -> int:
        return self.full + len(self.last)


def plan(
    totals: Sequence[int], rank: int, batch_size: int, drop_remainder: bool, may_be_empty: bool = False
) -> Plan:
    """A micro-batch `may_be_empty` of steps, and so may what a checkpoint has left of a pass."""
    mine, fewest, most = totals[rank], min(totals), max(totals)
    if may_be_empty and (fewest < batch_size if drop_remainder else most == 0):
        return Plan(0, (), dropped=mine)
    if drop_remainder:
        steps = fewest // batch_size
        if steps == 0:
            raise DataError(
                f"drop_remainder=True leaves no batch: a worker has {fewest:,} rows, and the batch size "
                f"is {batch_size:,}."
            )
        return Plan(steps - 1, (batch_size,), dropped=mine - steps * batch_size)
    steps = -(-most // batch_size)
    if fewest > (steps - 1) * batch_size:
        return Plan(steps - 1, (mine - (steps - 1) * batch_size,))
    if batch_size == 1 or fewest == 0:
        return Plan(steps - 1, (1,), padded=most - mine)
    rest = mine - (steps - 2) * batch_size
    return Plan(steps - 2, (rest - rest // 2, rest // 2))


def steps_per_epoch(rows: int, workers: int, batch_size: int, drop_remainder: bool) -> int:
    return plan([rows // workers, -(-rows // workers)], 0, batch_size, drop_remainder).steps
