"""Where a shuffle puts each row. Checkpoints rely on these numbers, so they must never change.

Rows are numbered through all partitions. A row's *place* in the epoch is a keyed permutation of its number, which
any task can work out for its own rows alone. The rows from some place on go round to the workers, by place.
"""

import hashlib
from functools import lru_cache

import numpy as np

from tfos_feed._core.messages import ShuffleKey

_TABLE_MOST = 1 << 16  # A permutation of few bits would be far from uniform, so up to here it is drawn whole.
_ROUNDS = 5


def places(shuffle: ShuffleKey, total: int, numbers: np.ndarray) -> np.ndarray:
    return in_later_epoch(shuffle, total, _permuted((shuffle.entropy, shuffle.dealt), total, numbers))


def in_later_epoch(shuffle: ShuffleKey, total: int, first_places: np.ndarray) -> np.ndarray:
    """A cached row stays with its worker, so it moves only among that worker's places."""
    if not shuffle.lanes:
        return first_places
    turns, lanes = np.divmod(first_places, shuffle.lanes)
    for lane in np.flatnonzero(np.bincount(lanes)).tolist():
        own, key = lanes == lane, (shuffle.entropy, shuffle.dealt, shuffle.epoch, lane)
        turns[own] = _permuted(key, len(range(lane, total, shuffle.lanes)), turns[own])
    return turns * shuffle.lanes + lanes


def ranks(row_places: np.ndarray, skip: int, workers: int) -> np.ndarray:
    """-1 for the rows before `skip`, which a checkpoint has trained on."""
    return np.where(row_places < skip, -1, (row_places - skip) % workers)


def is_a_prefix(rows_by_rank: list[int]) -> bool:
    """Whether workers that have each had their first rows have together had the first of the epoch."""
    return rows_by_rank == sorted(rows_by_rank, reverse=True) and rows_by_rank[0] - rows_by_rank[-1] <= 1


def _random(key: tuple[int, ...], count: int) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(repr(key).encode()).digest(8 * count), "<u8")


@lru_cache(maxsize=8)
def _table(key: tuple[int, ...], total: int) -> np.ndarray:
    return np.argsort(_random(key, total), kind="stable")


def _permuted(key: tuple[int, ...], total: int, numbers: np.ndarray) -> np.ndarray:
    if total <= _TABLE_MOST:
        return _table(key, total)[numbers]
    bits, words = (total - 1).bit_length(), _random(key, 2 * _ROUNDS).reshape(-1, 2)
    mask, half = np.uint64((1 << bits) - 1), np.uint64(bits // 2)

    def mixed(values: np.ndarray) -> np.ndarray:
        """Each line permutes the numbers of so many bits."""
        for factor, offset in words:
            values *= factor | np.uint64(1)
            values += offset
            values &= mask
            values ^= values >> half
        return values

    result = mixed(numbers.astype(np.uint64))
    beyond = np.flatnonzero(result >= total)
    while len(beyond):  # Going on along its cycle, a number comes back into the range.
        result[beyond] = again = mixed(result[beyond])
        beyond = beyond[again >= total]
    return result.astype(np.int64)
