from collections.abc import Iterator
from typing import Any

import numpy as np

def fill(
    rows: Iterator[Any], columns: tuple[tuple[tuple[Any, ...], np.ndarray], ...], count: int, multiple: int
) -> tuple[int, list[Any]]:
    """How many rows it has copied, a `multiple` up to `count`, and those that it has taken beyond them."""

def views(items: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """An object array, of a view of the items between each offset and the next."""

_Rows = slice | np.ndarray

def measure(pieces: list[tuple[np.ndarray, np.ndarray, _Rows]], out: np.ndarray) -> None:
    """Each piece is offsets, values and some of its rows. Fills `out` with the offsets of all those rows, from 0."""

def gather(pieces: list[tuple[np.ndarray, np.ndarray, _Rows]], out: np.ndarray) -> None:
    """Fills `out` with their values."""

def spread(items: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> None:
    """Starts each row of `out` with its number of the items."""
