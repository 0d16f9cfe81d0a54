"""Which of the batches that have been handed out have been trained on. tf.data may be several ahead."""

import threading
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from tfos_feed._core import row_sets
from tfos_feed._core.messages import Shuffle
from tfos_feed._core.row_sets import RowSet

_MOST_LOOSE_BATCHES = 4096


@dataclass
class Place:
    """How far one worker has trained in a pass."""

    pass_id: int
    number: int  # How many passes had been trained on before it.
    resumes: bool
    batch_size: int
    shuffle: Shuffle | None = None  # Then its first `rows` say it all, after the `skip` of a checkpoint.
    skip: int = 0
    rows: int = 0
    done: RowSet = field(default_factory=dict)  # Otherwise these, beyond those that it has told of before.
    told_before: bool = False
    finished: bool = False


@dataclass
class _Reading:
    place: Place
    untrained: deque[np.ndarray] = field(default_factory=deque)  # Each batch's ids.
    trained: list[np.ndarray] = field(default_factory=list)
    has_ended: bool = False

    def fold(self) -> None:
        if self.trained and not self.place.shuffle:
            self.place.done = row_sets.union(self.place.done, row_sets.of(np.concatenate(self.trained)))
        self.trained = []


class Trail:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readings: deque[_Reading] = deque()
        self._last: _Reading | None = None  # Of the last step.

    def begin(self, place: Place | None) -> None:
        """A reader has started; None if its rows have no numbers. Earlier ones count only if tf.data has run on."""
        with self._lock:
            self._readings = deque(r for r in self._readings if r.has_ended and r.untrained and r.place.rows)
            self._readings += [_Reading(place)] if place else []

    def hand_out(self, ids: np.ndarray, is_last: bool) -> None:
        with self._lock:
            self._readings[-1].untrained.append(ids.copy())
            self._readings[-1].has_ended = is_last

    def step(self) -> None:
        with self._lock:
            while len(self._readings) > 1 and not self._readings[0].untrained:
                self._readings.popleft()
            if self._readings and (reading := self._readings[0]).untrained:
                reading.trained.append(reading.untrained.popleft())
                reading.place.rows += len(reading.trained[-1])
                reading.place.finished = reading.has_ended and not reading.untrained
                self._last = reading
                if len(reading.trained) > _MOST_LOOSE_BATCHES:
                    reading.fold()
            elif not (self._last and self._last.place.finished):
                self._last = None

    def end_epoch(self) -> None:
        with self._lock:
            self._readings = deque(r for r in self._readings if not (r.has_ended and r.place.rows))
            self._last = None

    def tell(self) -> Place | None:
        """As of the last step. None if that did not train on a batch with numbered rows."""
        with self._lock:
            if (reading := self._last) is None:
                return None
            reading.fold()
            told, reading.place = reading.place, replace(reading.place, done={}, told_before=True)
            return told
