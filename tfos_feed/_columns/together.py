"""Many columns of numbers leave the JVM as one array for each type, and become columns again in the feeder.

From version 4 on, Spark asks every Arrow column for its size after every row. On a wide table that is half of the scan.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfos_feed._columns.layouts import arrow_numbers

if TYPE_CHECKING:
    import pyarrow as pa

Groups = Sequence[Sequence[int]]  # For each column that Spark sends, the places of those that it holds.

_NUMBERS = {"byte", "short", "integer", "long", "float", "double"}
_FEWEST = 12  # Below that, making the arrays costs what it saves.


def groups(kinds: Sequence[str]) -> Groups | None:
    """Given the names of the columns' types. None if they are better sent as they are."""
    if "binary" in kinds:  # Spark would copy those values once more.
        return None
    found: dict[str | int, list[int]] = {}
    many = {kind for kind in _NUMBERS if kinds.count(kind) >= _FEWEST}
    for place, kind in enumerate(kinds):
        found.setdefault(kind if kind in many else place, []).append(place)
    return list(found.values()) if len(found) < len(kinds) else None


def expressions(names: Sequence[str], groups: Groups) -> list[str]:
    """In SQL, for columns whose names are identifiers."""
    listed = (", ".join(f"`{names[place]}`" for place in group) for group in groups)
    return [f"array({each}) AS _{n}" if groups[n][1:] else f"{each} AS _{n}" for n, each in enumerate(listed)]


def apart(groups: Groups, batch: pa.RecordBatch) -> pa.RecordBatch:
    import pyarrow as pa
    import pyarrow.compute as pc

    columns = {}
    for group, sent in zip(groups, batch.columns, strict=True):
        if len(group) == 1:
            columns[group[0]] = sent
            continue
        values, firsts = sent.flatten(), arrow_numbers(np.arange(len(batch)) * len(group))
        for number, place in enumerate(group):
            columns[place] = pc.take(
                values.slice(number), firsts, boundscheck=False, memory_pool=pa.system_memory_pool()
            )
    places = sorted(columns)
    return pa.RecordBatch.from_arrays([columns[place] for place in places], list(map(str, places)))
