"""The steps of a `fit`, which its epoch iterator hands out: counts them, and starts them in the middle."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


class EpochSteps:
    def __init__(self, iterator: Any, before: Callable[[], bool], after: Callable[[], None]) -> None:
        """`before` says whether the epoch goes on. `after` comes when all callbacks have seen a step."""
        self._iterator, self._before, self._after = iterator, before, after
        self._skip = 0
        self._is_in_a_step = self._reads_a_rest = False
        self._stock, iterator._enumerate_iterator = iterator._enumerate_iterator, self._steps

    @property
    def per_epoch(self) -> int | None:
        """With this, Keras keeps its place in the data from one epoch to the next."""
        return self._iterator.steps_per_epoch

    @property
    def goes_on(self) -> bool:
        """After an epoch: whether the next one takes its batches from the same iterator."""
        return bool(
            self.per_epoch and self._iterator._current_iterator is not None and self._iterator._steps_seen
        )

    def skip(self, steps: int) -> None:
        """The next epoch has had so many."""
        self._skip = min(steps, self.per_epoch - 1) if self.per_epoch else steps

    def read_a_rest(self) -> None:
        """The next pass is shorter than the others, and Keras must take neither length for the other."""
        self._reads_a_rest, self._iterator._num_batches = True, None

    def end_epoch(self, was_stopped: bool, pass_is_over: bool) -> None:
        if was_stopped and self._is_in_a_step:
            self._after()
        self._is_in_a_step = False
        knows_the_length = self._iterator.data_adapter.num_batches is not None
        if self._reads_a_rest and (not self.goes_on or (pass_is_over and knows_the_length)):
            self._reads_a_rest = False
            self._iterator.reset()

    def _steps(self) -> Iterator[Any]:
        skip, self._skip = self._skip, 0
        for step in self._stock():
            if step[0] < skip:
                continue
            if not self._before():
                return
            self._is_in_a_step = True
            yield step
            self._is_in_a_step = False
            self._after()
