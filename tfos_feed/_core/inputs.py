"""What is known of an input from its earlier runs, for passes whose rows are numbered."""

import itertools
from dataclasses import dataclass, field, replace

from tfos_feed._core.checkpoint import Rest
from tfos_feed._core.messages import Deal, PartitionDigest, Terms

DOES_NOT_REPEAT = (
    "The input does not repeat: Spark gave other rows, or in another order, when it ran again. Each epoch still has "
    "its rows once, but the seed cannot make the run repeat. Write the input out, as Parquet for example, and train "
    "from that, or persist it."
)
HAS_CHANGED = (
    "The input has changed since the checkpoint, or comes in another order or other partitions, so the rest of this "
    "epoch may repeat or miss rows. To resume exactly, write the input out, as Parquet for example, "
    "and train from that."
)


@dataclass
class Input:
    partitions: int | None = None
    marks: dict[int, PartitionDigest] = field(default_factory=dict)  # How far each partition has been seen.
    starts: list[int] | None = None  # The number of each partition's first row, and then the total.
    is_steady: bool = True  # Its partitions have kept their lengths.

    def see(self, partition: int, mark: PartitionDigest, changed: bool) -> None:
        if changed or mark.is_last or mark.rows > self.marks.get(partition, PartitionDigest()).rows:
            self.marks[partition] = mark


def has_changed(expected: PartitionDigest, before: PartitionDigest, now: PartitionDigest) -> bool:
    """Whether a partition, on its way from one mark to the next, has turned out to differ from an earlier run."""
    if now.rows < expected.rows:
        return now.is_last
    is_comparable = expected.checksum is not None and before.rows < expected.rows
    if is_comparable and (now.rows, now.checksum) != (expected.rows, expected.checksum):
        return True
    return expected.is_last and now.rows > expected.rows


@dataclass
class Numbered:
    """A pass with numbered rows. For a shuffle, the input's first run only counts them."""

    deal: Deal
    input: Input
    rest: Rest | None  # What the checkpoint says, if the pass goes on from there.
    workers: int
    by_place: bool = False  # Whether the current run, or the last, deals by the shuffle.
    starts: list[int] | None = None  # As that run takes them to be.
    fed: dict[int, int] = field(default_factory=dict)  # The rows that it has seen of each partition.

    def start_run(self) -> None:
        self.by_place = self.deal.shuffle is not None and self.input.is_steady
        self.starts, self.fed = self.input.starts, {}

    @property
    def only_counts(self) -> bool:
        return self.by_place and self.starts is None

    @property
    def skip(self) -> int:
        """The places that the checkpoint has trained on."""
        return min(self.rest.rows, self.starts[-1]) if self.rest and self.rest.shuffle and self.starts else 0

    @property
    def warning(self) -> str | None:
        """For content that has changed, if that matters here."""
        return HAS_CHANGED if self.rest else DOES_NOT_REPEAT if self.deal.seeded else None

    def terms(self, partition: int) -> Terms:
        terms = Terms(True, self.input.marks.get(partition, PartitionDigest()), only_counts=self.only_counts)
        if not (self.by_place and self.starts):
            return replace(terms, done=self.rest.done.get(partition, b"") if self.rest else b"")
        start, end = (self.starts[min(n, len(self.starts) - 1)] for n in (partition, partition + 1))
        return replace(
            terms,
            shuffle=self.deal.shuffle,
            start=start,
            length=end - start,
            total=self.starts[-1],
            skip=self.skip,
        )

    def has_dealt(self, lengths: list[int]) -> bool:
        """Takes in a whole run. False if that has not dealt by the right numbers, so that another has to."""
        if not self.by_place:
            return True
        starts = [0, *itertools.accumulate(lengths)]
        self.input.starts = starts
        self.input.is_steady &= self.starts in (None, starts)
        return self.starts == starts
