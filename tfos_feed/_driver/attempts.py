"""A cluster's life over its attempts: starting, waiting in the caller's thread, and restarting."""

from __future__ import annotations

import contextlib
import math
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tfos_feed._core import report
from tfos_feed._core.checkpoint import Manifest
from tfos_feed._core.log import log
from tfos_feed._core.options import ClusterOptions
from tfos_feed._driver import exceptions
from tfos_feed._driver.console import Progress, ShowsProgress, Step
from tfos_feed._driver.coordinator.feeding import TrainCall
from tfos_feed._driver.coordinator.monitor import Coordinator, Site
from tfos_feed._driver.executors import EXECUTOR_SECONDS
from tfos_feed._driver.launcher import Launcher
from tfos_feed._driver.reporting import Reporting
from tfos_feed._spark.engine import Engine
from tfos_feed.errors import ClusterError

if TYPE_CHECKING:
    from pyspark import Broadcast

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0

OnReport = Callable[[str, dict[str, Any]], object]


class Attempts:
    def __init__(self, engine: Engine, site: Site, broadcasts: dict[int, Broadcast[Any]]) -> None:
        self._engine, self._site, self._broadcasts = engine, site, broadcasts
        self._restarted_after: list[BaseException] = []
        self.reporting = Reporting()
        self._results: list[Any] | None = None
        self.call: TrainCall | None = None
        self.on_report: OnReport | None = None
        self.make_progress: Callable[[], ShowsProgress] = Progress
        self._is_interrupted = self._has_said_so = False
        self._launch(site.checkpoints.newest(), site.options)
        self._per_executor = self._most_on_one_executor()
        state = self.coordinator.state
        if any(failure.kind in ("startup", "stopped") for failure in state.failures):
            self.coordinator.close()
            assert state.cause
            raise exceptions.to_error(state.cause, state.failures)

    def _launch(self, checkpoint: Manifest | None, options: ClusterOptions) -> None:
        self.coordinator = Coordinator(
            replace(self._site, options=options), len(self._restarted_after), checkpoint
        )
        with self.aborting():
            Launcher(self._engine, self.coordinator, self._broadcasts).launch()

    def _most_on_one_executor(self) -> int:
        offers = self.coordinator.members.placed
        on_executors = (offers[role] for role in self.coordinator.members.wanted if role in offers)
        return max(Counter((offer.host, offer.executor) for offer in on_executors).values(), default=1)

    def _options_for_restart(self) -> ClusterOptions:
        """With `min_workers`, nodes do not crowd onto the executors that are left."""
        options, engine = self._site.options, self._engine
        if options.min_workers in (None, options.workers) or engine.deployment.is_dynamic:
            return options

        def possible() -> int:
            live = engine.executors.live()
            return (
                options.workers if live is None else options.workers_with_room_for(self._per_executor * live)
            )

        timeout = min(EXECUTOR_SECONDS, options.reservation_timeout / 2)
        deadline = time.monotonic() + timeout
        if possible() < options.workers:
            log.warning("Waiting up to %g s for the lost executors to be replaced.", timeout)
        while possible() < options.workers and time.monotonic() < deadline:
            time.sleep(0.1)
        if (workers := possible()) < options.workers:
            log.warning(
                "The executors have not come back: going on with %d of %d workers.", workers, options.workers
            )
        return replace(options, num_executors=options.num_executors - options.workers + workers)

    @contextlib.contextmanager
    def aborting(self) -> Iterator[None]:
        """Whatever interrupts the caller, such as Ctrl-C, ends the nodes too."""
        try:
            yield
        except BaseException:
            self.abort()
            raise

    def abort(self) -> None:
        self.coordinator.abort("The cluster was stopped by an exception on the driver.")

    def interrupt(self) -> None:
        """Has the feed end at one step on all workers. It takes no lock, so a signal's handler may call it."""
        self._is_interrupted = self.coordinator.reports.interrupted = True

    def has_trained(self) -> bool:
        """Whether this attempt has taken a step of an estimator's fit, and has not failed."""
        coordinator = self.coordinator
        is_training = coordinator.reports.has_any or self.running_loss() is not None
        return is_training and not coordinator.state.failures

    def running_loss(self) -> float | None:
        losses = (node.worker.loss for node in list(self.coordinator.state.nodes.values()))
        return next((loss for loss in losses if loss is not None), None)

    def feed(self, call: TrainCall, on_report: OnReport | None) -> None:
        self.reporting.next_call(self.coordinator.feeding.round)
        self.call, self.on_report = call, on_report
        self.coordinator.feeding.begin(call)

    def wait(self, enough: Callable[[float], object]) -> None:
        """Until the cluster has ended well, or `enough(now)`, which is called with the lock held."""
        with self.aborting(), contextlib.closing(self.make_progress()) as progress:
            while self._watch(enough, progress):
                state = self.coordinator.state
                if state.cause is None:
                    break
                self._update_report()
                self._restart_or_raise(exceptions.to_error(state.cause, state.failures))
            self._update_report()

    def let_go(self) -> None:
        """Of the last call's input, once no restart can need it."""
        self.call = self.on_report = None

    def results(self) -> list[Any]:
        if self._results is None:
            workers = self.coordinator.state.workers
            self._results = [pickle.loads(node.result) if node.result else None for node in workers]
            if not (self.coordinator.state.cause or self._is_interrupted or self._site.jobs.is_stopped()):
                self._site.checkpoints.mark_finished()
        return self._results

    def _watch(self, enough: Callable[[float], object], progress: ShowsProgress) -> bool:
        """Whether the attempt has ended."""
        state, reports = self.coordinator.state, self.coordinator.reports
        reports.listening, shown = self.on_report is not None, 0.0
        try:
            while True:
                with state.changed:
                    now = state.now()
                    message = reports.pending.popleft() if reports.pending else None
                    if message is None:
                        if state.ended or (not (state.ending or state.failures) and enough(now)):
                            return state.ended
                        state.changed.wait(0.1)
                if message:
                    reports.being_handled = True
                    verdict = self.on_report(message.node, message.values.open()) if self.on_report else None
                    with state.changed:
                        # NumPy's False counts, and None does not.
                        reports.stop |= verdict is not None and not verdict
                        reports.being_handled = False
                        message.handled.set()
                        state.changed.notify_all()
                if self._is_interrupted and not self._has_said_so:
                    self._has_said_so = True
                    log.warning(
                        "Stopping at the next step, to keep the model. Interrupt again to end at once."
                    )
                if now - shown > 0.2:
                    shown = now
                    self._show(progress)
        finally:
            reports.listening = False

    def _show(self, progress: ShowsProgress) -> None:
        feeding = self.coordinator.feeding
        with self.coordinator.state.changed:
            current = next(iter(feeding.live_passes()), None)
            if current is None or self.call is None:
                return
            summary = report.summarize(current, feeding.schedule.workers, self.coordinator.state.now())
            total = feeding.schedule.sealed_rows.get(current.round.number, self.call.facts.get("count"))
            label, rows, numbered = f"epoch {feeding.epochs_done() + 1}", summary.rows, current.numbered
            waiting = bool(numbered and numbered.deal.whole and not rows)
            if numbered and waiting:
                label += ", counting" if numbered.only_counts else ", shuffling"
                rows, total = sum(numbered.fed.values()), numbered.starts[-1] if numbered.starts else total
        progress.update(
            Step(label, rows, total, summary.seconds, waiting, None if waiting else self.running_loss())
        )

    def _update_report(self) -> None:
        coordinator, result = self.coordinator, self.reporting.report
        self.reporting.update(coordinator, len(self._restarted_after))
        state = coordinator.state
        if (state.ended or coordinator.all_returned()) and state.cause is None and not result.finished:
            result.finished, result.results = True, self.results()

    def _restart_or_raise(self, error: BaseException) -> None:
        options, failed = self._site.options, self.coordinator
        cause = failed.state.cause
        assert cause
        if isinstance(error, ClusterError):
            if options.retry_on and cause.kind != "stopped":
                error.retryable = bool(options.retry_on(error))
            retry = error.retryable
        else:
            retry = bool(options.retry_on and options.max_restarts and options.retry_on(error))
        for line in cause.traceback.splitlines():
            log.error("[%s] %s", cause.node, line)
        log.debug("The restart policy says %s to %s.", "yes" if retry else "no", type(error).__name__)
        if (
            not retry
            or failed.leases.in_use
            or cause.final
            or self._is_interrupted
            or len(self._restarted_after) >= options.max_restarts
            or (self.call and self.call.stream and not self.call.keeps_offsets)
        ):
            if self._restarted_after and isinstance(error, ClusterError):
                earlier = "".join(
                    f"\n  {n}. {exceptions.headline(e)}" for n, e in enumerate(self._restarted_after, 1)
                )
                error.args = (f"{error}\n\nEarlier attempts failed with:{earlier}",)
            raise error
        self._restart(error)

    def _restart(self, error: BaseException) -> None:
        options, failed = self._site.options, self.coordinator
        failed.close()
        self._restarted_after.append(error)
        self.reporting.next_attempt()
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
        if checkpoint and checkpoint.step:
            start += f" and {checkpoint.step} steps"
        if failed.feeding.round and failed.feeding.round.number > 1:
            start += ", and without the rows of earlier train calls"
        log.warning(
            "Restart %d of %d in %g s, %s, after %s",
            count,
            options.max_restarts,
            pause,
            start,
            exceptions.headline(error),
        )
        time.sleep(pause)
        self._launch(checkpoint, self._options_for_restart())
        if self.call and not self.coordinator.state.failures:
            self.coordinator.feeding.begin(self.call)
