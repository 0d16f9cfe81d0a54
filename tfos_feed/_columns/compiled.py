"""The loops that have to visit every row, in C. Installed without a compiler, or zipped, we do without them."""

from typing import Any

speedups: Any
try:
    from tfos_feed._columns import _speedups as speedups
except ImportError:
    speedups = None
