"""Can a step be split by rows? It is tried on a few rows, whole and in parts, and here the outcomes are compared."""

import enum
import itertools
from collections.abc import Sequence

import numpy as np

TRIAL_ROWS = 32


class Rule(enum.Enum):
    """How a tensor of the whole batch follows from those of its parts."""

    ROWS = "one after the other"
    ANY_ORDER = "together, in any order"
    MEAN = "their mean, by rows"
    SUM = "their sum"


def parts(rows: int) -> list[slice]:
    """Unequal, so that a mean of means shows. One is small, so that the longest rows differ between them."""
    bounds = sorted({0, min(2, rows // 2), rows * 2 // 5 if rows > 9 else rows, rows})
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def holds(
    rule: Rule,
    whole: np.ndarray,
    of_parts: Sequence[np.ndarray],
    rows: Sequence[int],
    tolerance: float,
    floor: float = 0,
) -> bool:
    """`tolerance` is a share of the largest value. A difference below `floor` is rounding."""
    if rule is Rule.ANY_ORDER:
        whole, joined = np.sort(whole, None), np.sort(np.concatenate([part.ravel() for part in of_parts]))
    elif rule is Rule.ROWS:
        if any(part.shape[1:] != whole.shape[1:] for part in of_parts):
            return False
        joined = np.concatenate(of_parts)
    elif any(part.shape != whole.shape for part in of_parts):
        return False
    else:
        weights = [count / sum(rows) if rule is Rule.MEAN else 1 for count in rows]
        joined = np.asarray(sum(part * weight for part, weight in zip(of_parts, weights, strict=True)))
    if joined.shape != whole.shape:
        return False
    largest = max(map(magnitude, (whole, *of_parts)))
    return bool(np.allclose(joined, whole, rtol=0, atol=tolerance * largest + floor, equal_nan=True))


def magnitude(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))
