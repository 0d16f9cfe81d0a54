"""Can a step be split by rows? It is tried on a few rows, whole and in parts, and here the outcomes are compared."""

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

TRIAL_ROWS = 32
LARGE_ROW = 1 << 14  # From this many values in a row, gathering costs more than most models' last layer.
_MOST_GATHERED_BYTES = 1 << 30
# A gradient that should be 0 is rounding of the others: at most this share of their tolerance.
_GRADIENT_NOISE = 1e-2


class Rule(enum.Enum):
    """How a tensor of the whole batch follows from those of its parts."""

    ROWS = "one after the other"
    ANY_ORDER = "together, in any order"
    MEAN = "their mean, by rows"
    SUM = "their sum"


@dataclass(frozen=True)
class Claim:
    """That a tensor of a step follows a rule."""

    rule: Rule
    about: str  # For the user.
    # A split step rests on the first two kinds. The others only choose how it is done.
    kind: Literal["needed", "gradient", "term", "size", "by row"] = "needed"
    owner: int = 0  # A term's number, or the id of a loss or a metric.


@dataclass(frozen=True)
class Plan:
    """What a trial has found."""

    summed_terms: frozenset[int] = (
        frozenset()
    )  # Those given to `add_loss`, by number, that are sums over rows.
    by_row: frozenset[int] = (
        frozenset()
    )  # The ids of losses and metrics on large outputs that need no gather.
    whole_because: str | None = None  # Why every replica has to compute all rows.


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
    largest = max(map(_magnitude, (whole, *of_parts)))
    return bool(np.allclose(joined, whole, rtol=0, atol=tolerance * largest + floor, equal_nan=True))


def _magnitude(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def verdicts(
    claims: Sequence[Claim], values: Sequence[Sequence[np.ndarray]], rows: Sequence[int], tolerance: float
) -> list[bool]:
    """Whether each claim holds. `values` and `rows` are for the whole batch, and then for each part."""
    whole, *of_parts = values
    gradients = [value for claim, value in zip(claims, whole, strict=True) if claim.kind == "gradient"]
    noise = _GRADIENT_NOISE * tolerance * max(map(_magnitude, gradients), default=0)

    def verdict(claim: Claim, of_whole: np.ndarray, *others: np.ndarray) -> bool:
        if claim.kind == "size":
            return bool(of_whole / rows[0] >= LARGE_ROW)
        return holds(
            claim.rule, of_whole, others, rows[1:], tolerance, noise if claim.kind == "gradient" else 0
        )

    return list(map(verdict, claims, whole, *of_parts))


def fingerprint(values: Sequence[np.ndarray]) -> np.ndarray:
    """For each tensor its length as a vector, and a projection."""
    flat = (np.nan_to_num(each.ravel(), posinf=0, neginf=0) for each in values)
    return np.array(
        [[np.linalg.norm(each), np.sin(np.arange(1, len(each) + 1)) @ each] for each in flat]
    ).reshape(-1, 2)


def are_alike(fingerprints: Sequence[np.ndarray], tolerance: float) -> bool:
    """Whether workers have come to the same values on the same rows."""
    first = fingerprints[0]
    allowed = 10 * tolerance * (first[:, :1] + _GRADIENT_NOISE * first[:, 0].max(initial=0))
    return all(each.shape == first.shape and (abs(each - first) <= allowed).all() for each in fingerprints)


def plan(claims: Sequence[Claim], holding: Sequence[bool]) -> Plan:
    found = list(zip(claims, holding, strict=True))
    for claim, is_true in found:
        if claim.kind in ("needed", "gradient") and not is_true:
            is_per_row = claim.rule in (Rule.ROWS, Rule.ANY_ORDER)
            fault = "depends on the other rows of the batch" if is_per_row else "is no mean over the rows"
            return Plan(whole_because=f"{claim.about} {fault}")
    terms = {(claim.owner, claim.rule): is_true for claim, is_true in found if claim.kind == "term"}
    if any(terms[number, Rule.MEAN] == terms[number, Rule.SUM] for number, _ in terms):
        return Plan(whole_because="a term of add_loss is not plainly a mean or a sum over the rows")
    summed = {number for (number, rule), is_true in terms.items() if is_true and rule is Rule.SUM}
    tried = {claim.owner for claim in claims if claim.kind == "by row"}
    failed = {claim.owner for claim, is_true in found if claim.kind in ("size", "by row") and not is_true}
    return Plan(frozenset(summed), frozenset(tried - failed))


def refuse_large_gathers(
    claims: Sequence[Claim], values: Sequence[np.ndarray], scale: float, found: Plan
) -> None:
    """`values` are the claims' in the trial, and a step has `scale` times its rows."""
    for claim, value in zip(claims, values, strict=True):
        nbytes = 4 * float(value) * scale if claim.kind == "size" else 0
        if nbytes > _MOST_GATHERED_BYTES and claim.owner not in found.by_row and not found.whole_because:
            raise ValueError(
                f"For one process's result, {claim.about} has to see all rows of a step together, and those are "
                f"{nbytes / 2**30:.1f} GiB. The limit is 1 GiB. Use one of Keras's own losses or metrics (with "
                "sample weights or ignore_class to leave values out), give a value for each row, or use a "
                "smaller batch."
            )
