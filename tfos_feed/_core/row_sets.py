"""Sets of rows: for each partition a compressed bitmap. A row's *id* is its partition and its number in that."""

import zlib
from collections.abc import Mapping

import numpy as np

_NUMBER_BITS = 40

RowSet = Mapping[int, bytes]


def ids(partition: int, numbers: np.ndarray) -> np.ndarray:
    return numbers + (partition << _NUMBER_BITS)


def of(row_ids: np.ndarray) -> RowSet:
    ordered, found = np.sort(row_ids), {}
    for own in (
        np.split(ordered, np.flatnonzero(np.diff(ordered >> _NUMBER_BITS)) + 1) if len(ordered) else ()
    ):
        numbers = own & ((1 << _NUMBER_BITS) - 1)
        marked = np.zeros(numbers[-1] + 1, bool)
        marked[numbers] = True
        found[int(own[0] >> _NUMBER_BITS)] = zlib.compress(np.packbits(marked).tobytes(), 1)
    return found


def union(one: RowSet, other: RowSet) -> RowSet:
    both = {**one, **other}
    for partition in one.keys() & other.keys():
        short, long = sorted((_bytes(each[partition]).copy() for each in (one, other)), key=len)
        long[: len(short)] |= short
        both[partition] = zlib.compress(long.tobytes(), 1)
    return both


def mask(bitmap: bytes) -> np.ndarray:
    """By number. No row past its end is in the set."""
    return np.unpackbits(_bytes(bitmap)).view(bool) if bitmap else np.zeros(0, bool)


def _bytes(bitmap: bytes) -> np.ndarray:
    return np.frombuffer(zlib.decompress(bitmap), np.uint8)
