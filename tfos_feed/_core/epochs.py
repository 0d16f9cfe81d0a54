"""Is this pass an epoch? Workers and the coordinator both ask here."""

import enum

from tfos_feed._core.messages import Tally

HEAD = 16  # A worker keeps this many batches, so that a look at the start of a pass can be rewound.


class Extent(enum.Enum):
    """What one worker has made of a pass. A pass that is WHOLE for all workers is an epoch."""

    LOOK = "look"  # So little that the pass can start over, and leaves no trace.
    PEEK = "peek"  # Too much for that, but by Keras for building its model, and not for training.
    PART = "part"
    WHOLE = "whole"


def extent(tally: Tally, total: int | None = None) -> Extent:
    """Give the worker's `total` for `next_batch`, which may hand out the last row before it knows that."""
    if tally.peek:
        return Extent.PEEK if tally.steps > HEAD else Extent.LOOK
    # Whoever cannot know that a lone batch is all there is has only looked at it.
    if tally.rows == total or (tally.finished and (tally.steps > 1 or tally.settled)):
        return Extent.WHOLE
    return Extent.PART if tally.steps > (0 if tally.settled else HEAD) else Extent.LOOK
