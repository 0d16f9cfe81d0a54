"""What `train` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

from tfos_feed._core.passes import Pass, Seat


@dataclass(frozen=True)
class EpochReport:
    """One pass.

    Attributes:
        rows, rows_per_worker: The input rows that were handed to the workers.
        steps: The batches that each worker took.
        dropped: Rows that `drop_remainder` left out.
        padded: Rows that were repeated, so that all workers take the same number of steps.
        exact: False if a row may have been missed or repeated, as when a retried partition had other content.
        complete: False if the workers cut it short.
    """

    rows: int
    rows_per_worker: list[int]
    steps: int
    seconds: float
    dropped: int
    padded: int
    exact: bool
    complete: bool
    _waited: float = field(default=0.0, repr=False)


def summarize(each: Pass, workers: int, now: float, not_before: float = 0.0) -> EpochReport:
    tallies = [each.seats.get(rank, Seat()).tally for rank in range(workers)]
    return EpochReport(
        rows=sum(t.rows for t in tallies),
        rows_per_worker=[t.rows for t in tallies],
        steps=max(t.steps for t in tallies),
        seconds=max(0.0, (each.ended or now) - max(each.opened, not_before)),
        dropped=sum(t.dropped for t in tallies),
        padded=sum(t.padded for t in tallies),
        exact=each.exact,
        complete=each.is_epoch(workers),
        _waited=sum(t.waited for t in tallies) / workers,
    )


def listed(passes: Sequence[EpochReport]) -> list[EpochReport]:
    """The epochs, and last the pass that the workers cut short, if that is how they ended."""
    begun = [each for each in passes if each.steps or each.dropped]
    return [each for each in begun if each.complete or each is begun[-1]]


def verdict(share_waited: float) -> str:
    percent = round(100 * share_waited)
    if 20 <= percent <= 80:
        return "Spark and the model both took time"
    return "The bottleneck was Spark" if percent > 80 else "The bottleneck was the model"


@dataclass(repr=False)
class TrainReport:
    """What `train` has done. It prints as a table, and says whether Spark or the model was the bottleneck.

    Attributes:
        epochs: An `EpochReport` for each epoch, and one for a last pass that the workers cut short.
        finished: Whether all workers have returned.
        results: If so, what they have returned, by rank.
        restarts: How often the nodes were started again.
        resumed_from, resumed_step: The epochs, and the steps of the next, in the checkpoint that it went on from.
    """

    epochs: list[EpochReport] = field(default_factory=list)
    finished: bool = False
    results: list[Any] | None = None
    restarts: int = 0
    resumed_from: int | None = None  # The number of epochs in the checkpoint that training went on from.
    _first_epoch: int = 1
    resumed_step: int = 0  # The steps of the next epoch that it held.

    def _table(self) -> list[list[str]]:
        table = [["epoch", "rows", "rows per worker", "steps", "seconds", "rows/s", "notes"]]
        for number, epoch in enumerate(self.epochs, self._first_epoch):
            notes = {
                "cut short": not epoch.complete,
                "not exact": not epoch.exact,
                f"{epoch.dropped:,} dropped": epoch.dropped,
                f"{epoch.padded:,} padded": epoch.padded,
            }
            fewest, most = min(epoch.rows_per_worker), max(epoch.rows_per_worker)
            table.append(
                [
                    str(number),
                    f"{epoch.rows:,}",
                    f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}",
                    f"{epoch.steps:,}",
                    f"{epoch.seconds:.1f}",
                    f"{epoch.rows / max(epoch.seconds, 1e-6):,.0f}",
                    ", ".join(note for note, applies in notes.items() if applies),
                ]
            )
        return table

    def _remarks(self) -> str:
        remarks = ["All workers have returned." if self.finished else "The workers are still running."]
        seconds = sum(epoch.seconds for epoch in self.epochs)
        if seconds:
            share = min(1.0, sum(epoch._waited for epoch in self.epochs) / seconds)
            remarks.append(f"{verdict(share)}: workers waited for rows {share:.0%} of the time.")
        if self.restarts:
            remarks.append(f"Restarts: {self.restarts}.")
        if self.resumed_from is not None and self.resumed_step:
            remarks.append(f"Resumed after step {self.resumed_step:,} of epoch {self.resumed_from + 1}.")
        elif self.resumed_from is not None:
            remarks.append(f"Resumed after epoch {self.resumed_from}.")
        return " ".join(remarks)

    def __repr__(self) -> str:
        table = self._table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]).rstrip() for row in table]
        return "\n".join([*lines, self._remarks()])

    def _repr_html_(self) -> str:
        head, *body = self._table()
        rows = ["".join(f"<th>{cell}</th>" for cell in head)]
        rows += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in body]
        return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table><p>{self._remarks()}</p>"
