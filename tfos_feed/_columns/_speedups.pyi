from collections.abc import Iterator
from typing import Any

import numpy as np

def fill(
    rows: Iterator[Any], columns: tuple[tuple[tuple[Any, ...], np.ndarray], ...], count: int, multiple: int
) -> tuple[int, list[Any]]:
    """How many rows it has copied, a `multiple` up to `count`, and those that it has taken beyond them."""

def views(items: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """An object array, of a view of the items between each offset and the next."""

def gather(values: np.ndarray, starts: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Fills `out` between each offset and the next, with the values from that start on."""
