"""A cluster's life over its attempts: starting, waiting in the caller's thread, and restarting."""

import contextlib
import math
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

from tfos_feed._core import report
from tfos_feed._core.checkpoint import Manifest
from tfos_feed._core.messages import Round
from tfos_feed._core.report import EpochReport, TrainReport
from tfos_feed._driver import outcome
from tfos_feed._driver.console import Progress
from tfos_feed._driver.coordinator import Coordinator, Site
from tfos_feed._driver.feeding import TrainCall
from tfos_feed._driver.hub import log
from tfos_feed._driver.launcher import Launcher
from tfos_feed.errors import ClusterError

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0

OnReport = Callable[[str, dict[str, Any]], object]


class Attempts:
    def __init__(self, site: Site, broadcasts: dict[int, Any]) -> None:
        self._site, self._broadcasts = site, broadcasts
        self._restarted_after: list[BaseException] = []
        self._earlier: list[EpochReport] = []  # This call's epochs from before the last restart.
        self._kept: list[EpochReport] = []  # Those of them that a checkpoint stands for.
        # The reports of earlier calls whose rows a worker may still be reading, each with its kept epochs.
        self._unsettled: list[tuple[TrainReport, Round, list[EpochReport]]] = []
        self._results: list[Any] | None = None
        self.call: TrainCall | None = None
        self.on_report: OnReport | None = None
        self._unlisted = 0
        self.report = TrainReport()
        self.raised = False
        self._launch(site.checkpoints.newest())
        hub = self.coordinator.hub
        if any(failure.kind in ("startup", "stopped") for failure in hub.failures):
            self.coordinator.close()
            assert hub.cause
            raise outcome.to_error(hub.cause, hub.failures)

    def _launch(self, checkpoint: Manifest | None) -> None:
        self.coordinator = Coordinator(self._site, len(self._restarted_after), checkpoint)
        with self.aborting():
            Launcher(self.coordinator, self._broadcasts).launch()

    @contextlib.contextmanager
    def aborting(self) -> Iterator[None]:
        """Whatever interrupts the caller, such as Ctrl-C, ends the nodes too."""
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        self.raised = True
        self.coordinator.abort("The cluster was stopped by an exception on the driver.")

    def feed(self, call: TrainCall, on_report: OnReport | None) -> None:
        if last := self.coordinator.feeding.round:
            self._unsettled.append((self.report, last, self._kept))
        self.call, self.on_report, self._earlier = call, on_report, []
        self.report, self._unlisted = TrainReport(), 0
        self.coordinator.feeding.begin(call)

    def wait(self, enough: Callable[[float], object]) -> None:
        """Until the cluster has ended well, or `enough(now)`, which is called with the lock held."""
        with self.aborting(), contextlib.closing(Progress()) as progress:
            while self._watch(enough, progress):
                hub = self.coordinator.hub
                if hub.cause is None or self.raised:
                    break
                self._update_report()
                self._restart_or_raise(outcome.to_error(hub.cause, hub.failures))
            self._update_report()

    def results(self) -> list[Any]:
        if self._results is None:
            workers = self.coordinator.hub.workers
            self._results = [pickle.loads(node.result) if node.result else None for node in workers]
            if self.coordinator.hub.cause is None and self._site.sc._jsc is not None:
                self._site.checkpoints.mark_finished()
        return self._results

    def _watch(self, enough: Callable[[float], object], progress: Progress) -> bool:
        """Whether the attempt has ended."""
        hub, meetings = self.coordinator.hub, self.coordinator.meetings
        meetings.listening, shown = self.on_report is not None, 0.0
        try:
            while True:
                with hub.changed:
                    now = time.monotonic()
                    message = meetings.reports.popleft() if meetings.reports else None
                    if message is None:
                        if hub.ended or (not (hub.ending or hub.failures) and enough(now)):
                            return hub.ended
                        hub.changed.wait(0.1)
                if message:
                    verdict = self.on_report(message.node, message.values.open()) if self.on_report else None
                    with hub.changed:
                        # NumPy's False counts, and None does not.
                        meetings.stop |= verdict is not None and not verdict
                        message.handled.set()
                        hub.changed.notify_all()
                if now - shown > 0.2:
                    shown = now
                    self._show(progress)
        finally:
            meetings.listening = False

    def _show(self, progress: Progress) -> None:
        feeding = self.coordinator.feeding
        with self.coordinator.hub.changed:
            current = next(iter(feeding.live_passes()), None)
            if current is None or self.call is None:
                return
            summary = report.summarize(current, feeding.schedule.workers, time.monotonic())
            total = feeding.schedule.sealed_rows.get(current.round.number, self.call.facts.get("count"))
            epoch = feeding.epochs_done() + 1
        progress.update(epoch, summary.rows, total, summary.seconds)

    def _update_report(self) -> None:
        coordinator, result = self.coordinator, self.report
        hub, resumed = coordinator.hub, coordinator.resumed_from
        with hub.changed:
            self._settle_earlier_reports()
            passes = coordinator.feeding.summaries()
            first_round = coordinator.feeding.round is None or coordinator.feeding.round.number == 1
        if not self._restarted_after and first_round:
            result._first_epoch = (resumed or 0) + 1
        # What was trained after the checkpoint is lost, and is trained, and counted, again.
        kept = self._earlier[: max((resumed or 0) - result._first_epoch + 1, 0)]
        if hub.cause and resumed is None and not any(each.steps for each in passes):
            kept = self._earlier
        result.epochs, self._kept = report.listed([*kept, *passes]), kept
        result.restarts, result.resumed_from = len(self._restarted_after), resumed
        if (hub.ended or coordinator.all_returned()) and hub.cause is None and not result.finished:
            result.finished, result.results = True, self.results()
        unlisted = sum(bool(each.steps) for each in [*kept, *passes]) - len(result.epochs)
        if unlisted > self._unlisted:
            self._unlisted = unlisted
            log.warning("%d more passes were cut short by the workers; the report leaves them out.", unlisted)

    def _settle_earlier_reports(self) -> None:
        feeding = self.coordinator.feeding
        for earlier, round_, kept in self._unsettled:
            earlier.epochs = report.listed([*kept, *feeding.summaries(round_)])
        self._unsettled = [each for each in self._unsettled if each[1].number > feeding.schedule.retired]

    def _restart_or_raise(self, error: BaseException) -> None:
        options, failed = self._site.options, self.coordinator
        cause = failed.hub.cause
        assert cause
        if isinstance(error, ClusterError):
            if options.retry_on and cause.kind != "stopped":
                error.retryable = bool(options.retry_on(error))
            retry = error.retryable
        else:
            retry = bool(options.retry_on and options.max_restarts and options.retry_on(error))
        for line in cause.traceback.splitlines():
            log.error("[%s] %s", cause.node, line)
        if (
            not retry
            or failed.leases.in_use
            or failed.out_of_time
            or len(self._restarted_after) >= options.max_restarts
            or (self.call and self.call.stream)
        ):
            if self._restarted_after and isinstance(error, ClusterError):
                earlier = "".join(
                    f"\n  {n}. {outcome.headline(e)}" for n, e in enumerate(self._restarted_after, 1)
                )
                error.args = (f"{error}\n\nEarlier attempts failed with:{earlier}",)
            raise error
        self._restart(error)

    def _restart(self, error: BaseException) -> None:
        options, failed = self._site.options, self.coordinator
        failed.close()
        self._restarted_after.append(error)
        self._unsettled = []
        self._earlier = [epoch for epoch in self.report.epochs if epoch.complete]
        if options.before_restart:
            options.before_restart(error)
        count = len(self._restarted_after)
        pause = min(_FIRST_PAUSE * math.pow(2, min(count - 1, 16)), _LONGEST_PAUSE)
        checkpoint = self._site.checkpoints.newest()
        start = (
            f"from the checkpoint of epoch {checkpoint.epoch}"
            if checkpoint
            else "at epoch 1, with no checkpoint"
        )
        if failed.feeding.round and failed.feeding.round.number > 1:
            start += ", and without the rows of earlier train calls"
        log.warning(
            "Restart %d of %d in %g s, %s, after %s",
            count,
            options.max_restarts,
            pause,
            start,
            outcome.headline(error),
        )
        time.sleep(pause)
        self._launch(checkpoint)
        self.coordinator.grace = failed.grace
        if self.call and not self.coordinator.hub.failures:
            self.coordinator.feeding.begin(self.call)
        if failed.hub.closing:
            self.coordinator.no_more_work()
