"""The driver's side of a running fit: what it shows, `onEpoch`, and Ctrl-C."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from html import escape
from types import FrameType
from typing import Any

from tfos_feed._core import curves
from tfos_feed._core.log import log
from tfos_feed._driver import console
from tfos_feed._driver.attempts import Attempts, OnReport

OnEpoch = Callable[[int, dict[str, Any]], object]

_REDRAW_SECONDS = 0.5


class _Lines:
    """A line for each epoch, above the usual progress."""

    def __init__(self, epochs: int) -> None:
        self._epochs = epochs

    def progress(self) -> console.ShowsProgress:
        return console.Progress()

    def add(self, epoch: int, logs: dict[str, Any]) -> None:
        console.show_line(curves.line(epoch, self._epochs, logs))


class _Curves:
    """One output of a notebook's cell, which is drawn again in its place."""

    def __init__(self, epochs: int) -> None:
        from IPython.display import DisplayHandle

        self._epochs, self._handle, self._drawn = epochs, DisplayHandle(), 0.0
        self._logs: dict[int, dict[str, Any]] = {}
        self._last_line = ""
        self._handle.display({"text/plain": "starting the workers"}, raw=True)

    def progress(self) -> console.ShowsProgress:
        return self

    def add(self, epoch: int, logs: dict[str, Any]) -> None:
        self._logs[epoch], self._last_line = logs, curves.line(epoch, self._epochs, logs)
        self._draw_if_due("")

    def update(self, step: console.Step) -> None:
        self._draw_if_due(step.text())

    def close(self) -> None:
        self._draw("")

    def _draw_if_due(self, status: str) -> None:
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._draw(status)

    def _draw(self, status: str) -> None:
        self._drawn, text = time.monotonic(), "\n".join(filter(None, [self._last_line, status]))
        page = f"<div>{curves.html(self._logs, self._epochs)}</div><pre>{escape(text)}</pre>"
        self._handle.update({"text/html": page, "text/plain": text}, raw=True)


class Watcher:
    def __init__(self, epochs: int, on_epoch: OnEpoch | None, on_report: OnReport | None) -> None:
        self._on_epoch, self._on_report = on_epoch, on_report
        self._view: _Lines | _Curves | None = None
        if log.isEnabledFor(logging.WARNING):
            self._view = _Curves(epochs) if console.is_in_a_notebook() else _Lines(epochs)
        self._epoch: int | None = None
        self._reporters: set[str] = set()  # Of that epoch.
        self.is_interrupted = False

    def on_report(self, node: str, values: dict[str, Any]) -> bool:
        """Every worker reports each epoch, with the same logs. After a restart an epoch may come again."""
        verdicts = [self._on_report(node, dict(values))] if self._on_report else []
        epoch = values.pop("epoch")
        if epoch != self._epoch or node in self._reporters:
            self._epoch, self._reporters = epoch, set()
            if self._view:
                self._view.add(epoch + 1, dict(values))
            if self._on_epoch:
                verdicts.append(self._on_epoch(epoch, values))
        self._reporters.add(node)
        return all(verdict is None or verdict for verdict in verdicts)

    @contextlib.contextmanager
    def watching(self, attempts: Attempts) -> Iterator[None]:
        """The first Ctrl-C asks the workers to stop, if they have trained at all. Any other does what it always did."""
        if self._view:
            attempts.make_progress = self._view.progress
        before = signal.getsignal(signal.SIGINT)
        if not callable(before) or threading.current_thread() is not threading.main_thread():
            yield
            return

        def interrupted(number: int, frame: FrameType | None) -> None:
            signal.signal(signal.SIGINT, before)
            if attempts.has_trained():
                self.is_interrupted = True
                attempts.interrupt()
            else:
                before(number, frame)

        signal.signal(signal.SIGINT, interrupted)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)
