"""What the user sees on the driver: the workers' output, and the progress of an epoch."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, NamedTuple, Protocol, TextIO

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


def show_line(line: str) -> None:
    _write(sys.stderr, line)


def is_in_a_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class Step(NamedTuple):
    """How far an epoch has come."""

    label: str
    rows: int
    total: int | None
    seconds: float
    waiting: bool  # For the first batch. There is no other sign of life then.
    loss: float | None

    def text(self) -> str:
        of = f" of {self.total:,}" if self.total else ""
        loss = "" if self.loss is None else f", loss {self.loss:.4g}"
        return (
            f"{self.label}: {self.rows:,}{of} rows, {self.rows / max(self.seconds, 1e-3):,.0f} rows/s{loss}"
        )


class ShowsProgress(Protocol):
    def update(self, step: Step) -> None: ...

    def close(self) -> None: ...


class Progress:
    """A bar on a terminal or in a notebook, and a plain line now and then elsewhere."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._label = ""
        self._shown = time.monotonic()
        self._interactive = is_in_a_notebook() or bool(sys.stderr and sys.stderr.isatty())

    def update(self, step: Step) -> None:
        if not self._interactive:
            every = _PLAIN_WAIT_EVERY if step.waiting else _PLAIN_EVERY
            if step.rows and time.monotonic() - self._shown > every:
                self._shown = time.monotonic()
                show_line(step.text())
            return
        if self._bar is None:
            from tqdm import tqdm

            self._bar = tqdm(desc=step.label, unit=" rows", unit_scale=True, leave=False)
        if step.label != self._label:
            self._label = step.label
            self._bar.set_description_str(step.label, refresh=False)
            self._bar.reset()
        self._bar.total = step.total
        self._bar.set_postfix_str("" if step.loss is None else f"loss {step.loss:.4g}", refresh=False)
        self._bar.update(step.rows - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
