"""Keeps each `train` call's report true, across restarts and after the call has returned."""

from tfos_feed._core import report
from tfos_feed._core.log import log
from tfos_feed._core.messages import Round
from tfos_feed._core.report import EpochReport, TrainReport
from tfos_feed._driver.coordinator.monitor import Coordinator


class Reporting:
    def __init__(self) -> None:
        self.report = TrainReport()
        self._earlier: list[EpochReport] = []  # This call's epochs from before the last restart.
        self._kept: list[EpochReport] = []  # Those of them that a checkpoint stands for.
        # The reports of earlier calls whose rows a worker may still be reading, each with its kept epochs.
        self._unsettled: list[tuple[TrainReport, Round, list[EpochReport]]] = []
        self._unlisted = 0

    def next_call(self, last: Round | None) -> None:
        if last:
            self._unsettled.append((self.report, last, self._kept))
        self.report, self._earlier, self._unlisted = TrainReport(), [], 0

    def next_attempt(self) -> None:
        self._unsettled = []
        self._earlier = [epoch for epoch in self.report.epochs if epoch.complete]

    def update(self, coordinator: Coordinator, restarts: int) -> None:
        result, feeding, resumed = self.report, coordinator.feeding, coordinator.resumed_from
        passes_done = resumed.passes if resumed else 0
        with coordinator.state.changed:
            for earlier, round_, kept in self._unsettled:
                earlier.epochs = report.listed([*kept, *feeding.summaries(round_)])
            self._unsettled = [each for each in self._unsettled if each[1].number > feeding.schedule.retired]
            passes = feeding.summaries()
            first_round = feeding.round is None or feeding.round.number == 1
        if not restarts and first_round:
            result._first_epoch = passes_done + 1
        # What was trained after the checkpoint is lost, and is trained, and counted, again.
        kept = self._earlier[: max(passes_done - result._first_epoch + 1, 0)]
        if coordinator.state.cause and resumed is None and not any(each.steps for each in passes):
            kept = self._earlier
        result.epochs, self._kept = report.listed([*kept, *passes]), kept
        result.restarts, result.resumed_from = restarts, resumed.epoch if resumed else None
        result.resumed_step = resumed.step if resumed else 0
        unlisted = sum(bool(each.steps or each.dropped) for each in [*kept, *passes]) - len(result.epochs)
        if unlisted > self._unlisted:
            self._unlisted = unlisted
            log.warning("%d more passes were cut short by the workers; the report leaves them out.", unlisted)
