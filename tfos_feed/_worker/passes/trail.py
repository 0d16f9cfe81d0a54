"""Which of the batches that have been handed out have been trained on. tf.data may be several ahead."""

import threading
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from tfos_feed._core import row_sets
from tfos_feed._core.messages import ShuffleKey
from tfos_feed._core.row_sets import RowSet

_MOST_LOOSE_BATCHES = 4096
_MOST_AHEAD = 4096  # A loop that is further behind does not count its steps.


@dataclass
class Trained:
    """How far one worker has trained in a pass."""

    pass_id: int
    number: int  # How many passes had been trained on before it.
    resumes: bool
    batch_size: int
    cursor: int = 0  # As `Position` had it at the start of the pass.
    shuffle: ShuffleKey | None = None  # Then its first `rows` say it all, after the `skip` of a checkpoint.
    skip: int = 0
    rows: int = 0
    done: RowSet = field(default_factory=dict)  # Otherwise these, beyond those that it has told of before.
    told_before: bool = False
    finished: bool = False


@dataclass
class _Reading:
    place: Trained
    untrained: deque[np.ndarray] = field(default_factory=deque)  # Each batch's ids.
    trained: list[np.ndarray] = field(default_factory=list)
    has_ended: bool = False

    def fold(self) -> None:
        if self.trained and not self.place.shuffle:
            self.place.done = row_sets.union(self.place.done, row_sets.of(np.concatenate(self.trained)))
        self.trained = []


class Trail:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._readings: deque[_Reading] = deque()
        self._last: _Reading | None = None  # Of the last step.

    @property
    def is_at_end(self) -> bool:
        """Whether the last step had the last batch of a pass."""
        return self._last is not None and self._last.place.finished

    @property
    def has_untrained_end(self) -> bool:
        with self._lock:
            return any(each.has_ended and each.untrained and each.place.rows for each in self._readings)

    def begin(self, place: Trained | None, repeats: bool = False) -> None:
        """A reader has started; None if its rows have no numbers.

        Earlier ones count only if tf.data has run on from them. If it `repeats`, it may be whole passes ahead.
        """
        with self._lock:
            ahead = (each for each in self._readings if each.has_ended and each.untrained)
            self._readings = deque(each for each in ahead if each.place.rows or repeats)
            self._readings += [_Reading(place)] if place else []

    def hand_out(self, ids: np.ndarray, is_last: bool) -> None:
        with self._lock:
            reading = self._readings[-1]
            reading.untrained.append(ids.copy())
            reading.has_ended = is_last
            if len(reading.untrained) > _MOST_AHEAD or len(self._readings) > _MOST_AHEAD:
                self.step()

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
            elif not self.is_at_end:
                self._last = None

    def catch_up(self) -> None:
        """For a loop that does not count its steps: it has trained on all that it was handed."""
        with self._lock:
            for _ in range(sum(len(each.untrained) for each in self._readings)):
                self.step()

    def end_pass(self) -> None:
        """The loop takes no more from the pass of its last step."""
        with self._lock:
            self._readings = deque(r for r in self._readings if not (r.has_ended and r.place.rows))
            self._last = None

    def forget_ended(self) -> None:
        """Before a loop: what has been read so far was not for its steps."""
        with self._lock:
            self._readings, self._last = deque(r for r in self._readings if not r.has_ended), None

    def tell(self) -> Trained | None:
        """As of the last step. None if that did not train on a batch with numbered rows."""
        with self._lock:
            if (reading := self._last) is None:
                return None
            reading.fold()
            told, reading.place = reading.place, replace(reading.place, done={}, told_before=True)
            return told


class StreamTrail:
    """The same for a stream, of which only the ends of its micro-batches matter."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._untrained: deque[str | None] = deque(
            maxlen=_MOST_AHEAD
        )  # The micro-batch that each batch ends.
        self.last_whole = ""  # The name of the last one that has been trained on to its end.
        self.is_between = True  # No step has come since.

    @property
    def untrained(self) -> int:
        return len(self._untrained)

    def begin(self) -> None:
        with self._lock:
            self._untrained.clear()

    def hand_out(self, ends: str | None) -> None:
        with self._lock:
            self._untrained.append(ends)

    def step(self) -> bool:
        """Whether it has ended a micro-batch."""
        with self._lock:
            if not self._untrained:
                return False
            name = self._untrained.popleft()
            self.last_whole, self.is_between = name or self.last_whole, bool(name)
            return self.is_between

    def catch_up(self) -> None:
        for _ in range(self.untrained):
            self.step()
