from collections.abc import Iterator
from typing import Any

import numpy as np

def fill(
    rows: Iterator[Any], columns: tuple[tuple[tuple[Any, ...], np.ndarray], ...], count: int, multiple: int
) -> tuple[int, list[Any]]:
    """How many rows it has copied, a `multiple` up to `count`, and those that it has taken beyond them."""

def views(items: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """An object array, of a view of the items between each offset and the next."""

def texts(data: np.ndarray, offsets: np.ndarray, decode: bool, count: int, first: int) -> np.ndarray:
    """An object array, of the bytes between each of `count` offsets and the next, or of those as a string."""

def categories(data: np.ndarray, offsets: np.ndarray) -> np.ndarray | None:
    """All those strings, with equal ones as one object. None unless they are short and repeat."""

_Rows = slice | np.ndarray

def measure(pieces: list[tuple[np.ndarray, np.ndarray, _Rows]], out: np.ndarray) -> None:
    """Each piece is offsets, values and some of its rows. Fills `out` with the offsets of all those rows, from 0."""

def gather(
    pieces: list[tuple[np.ndarray | None, np.ndarray, _Rows]], out: np.ndarray, streams: bool
) -> int | None:
    """Fills `out` with their values; with no offsets, a row is one. Returns the CRC-32C, if it `streams` and can."""

def collect(arrays: list[np.ndarray], spans: np.ndarray, out: np.ndarray) -> int | None:
    """The same for long rows in any order. Three numbers of `spans` give a row's array, start and end."""

def spread(items: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> None:
    """Starts each row of `out` with its number of the items."""
