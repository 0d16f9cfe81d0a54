"""What the user sees on the driver: the workers' output, and the progress of an epoch."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, TextIO

from tfos_feed._core.log import log
from tfos_feed._core.messages import Line

_PLAIN_EVERY, _PLAIN_WAIT_EVERY = 15.0, 5.0


def show_output(node: str, lines: list[Line]) -> None:
    for kind, line in lines:
        if kind == "noise":
            log.debug("[%s] %s", node, line)
        else:
            _write(getattr(sys, kind), f"[{node}] {line}")


def _write(stream: TextIO, line: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # A closed console must not stop training.
        if "tqdm" in sys.modules and stream.isatty():
            sys.modules["tqdm"].tqdm.write(line, file=stream)
        else:
            stream.write(line + "\n")
        stream.flush()


class Progress:
    """A bar on a terminal or in a notebook, and a plain line now and then elsewhere."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._label = ""
        self._shown = time.monotonic()
        shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
        self._interactive = hasattr(shell, "kernel") or bool(sys.stderr and sys.stderr.isatty())

    def update(self, label: str, rows: int, total: int | None, seconds: float, waiting: bool) -> None:
        """While the first batch is `waiting`, there is no other sign of life."""
        if not self._interactive:
            if rows and time.monotonic() - self._shown > (_PLAIN_WAIT_EVERY if waiting else _PLAIN_EVERY):
                self._shown = time.monotonic()
                of = f" of {total:,}" if total else ""
                _write(sys.stderr, f"{label}: {rows:,}{of} rows, {rows / max(seconds, 1e-3):,.0f} rows/s")
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc=label, unit=" rows", unit_scale=True, leave=False)
        if label != self._label:
            self._label = label
            self._bar.set_description_str(label, refresh=False)
            self._bar.reset()
        self._bar.total = total
        self._bar.update(rows - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
