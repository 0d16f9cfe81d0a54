"""Gives every wait an end: missed heartbeats, the feed timeout, and workers that wait for each other."""

import dataclasses

from tfos_feed._core import failures, stalls
from tfos_feed._core.failures import Failure
from tfos_feed._core.log import NOTICE_SECONDS, log
from tfos_feed._core.messages import BEAT
from tfos_feed._core.options import spill_bytes
from tfos_feed._core.stalls import WorkerView
from tfos_feed._driver.coordinator.feeding import Feeding
from tfos_feed._driver.coordinator.inference import Leases
from tfos_feed._driver.coordinator.reports import Reports
from tfos_feed._driver.coordinator.state import Node, State

_LET_GO_SECONDS = 30.0
_COLLECTIVE_SECONDS = 5.0
_STACK_SECONDS = 2.0
_STALE_SECONDS = 2.0
_LONG_OP_SECONDS = 600.0
_AFTER_A_PAUSE_SECONDS = 5.0
_SAVING_FACTOR = 10  # Saving through `ctx` is progress, for at most this many feed timeouts.
_A_STREAM_WAITS = (
    " A stream with checkpoints gives its next micro-batch only when this one has been saved: a loop of your own has "
    "to call step() after each batch."
)


class Watchdog:
    """Call its methods with the lock held."""

    def __init__(self, state: State, feeding: Feeding, leases: Leases, reports: Reports) -> None:
        self._state, self._feeding, self._leases, self._reports = state, feeding, leases, reports
        self._excused = 0.0  # When the workers last had a reason to be idle.
        self._noticed = 0.0
        self.last_on_offer = self.last_for_spark = 0.0

    def check(self, now: float) -> None:
        state = self._state
        for node in state.nodes.values():
            if now - node.last_status > _STALE_SECONDS:
                # Its status thread cannot get the GIL, so it is not waiting for anyone.
                node.worker = dataclasses.replace(
                    node.worker,
                    starving=False,
                    wants_rows=False,
                    in_collective=False,
                    gathering=False,
                    op_seconds=0,
                )
            if now - node.last_beat > state.heartbeat_timeout:
                text = (
                    f"{node.name} ({node.where}) has missed its heartbeats for {state.heartbeat_timeout:g} s: "
                    "it is frozen, or its host or the network is down. TFOS_HEARTBEAT_TIMEOUT sets the limit."
                )
                return state.fail(Failure("lost", text, node.name))
        self._check_returned(now)
        self._check_feed(now)
        self._check_spill(now)
        for lease in list(self._leases.active.values()):
            quiet = now - max(lease.since, lease.node.last_progress)
            self._notice(now, quiet, f"Spark is waiting for {lease.node.name} to score a chunk")
            if quiet > lease.feed_timeout:
                return self.time_out(
                    f"Timeout in inference: {lease.node.name} has neither taken a row nor given a result for "
                    f"{lease.feed_timeout:g} s.",
                    "Each row needs one result from batch_results. If a batch can take this long, raise feed_timeout.",
                )

    def quiet(self, now: float) -> float:
        """Seconds since any worker made progress."""
        return now - max([self._feeding.began, *(node.last_progress for node in self._state.workers)])

    def describe(self, nodes: list[Node] | None = None) -> str:
        state = self._state
        nodes = nodes or state.workers
        sights = self._sights(state.now(), nodes)
        running = [node for node in nodes if not node.returned]
        for node in running:
            node.stack = None
            state.tell(node).stacks()
        state.wait(lambda: all(node.stack is not None or node.gone for node in running), _STACK_SECONDS)
        return stalls.describe(sights, {node.name: node.stack or "" for node in nodes})

    def time_out(self, headline: str, advice: str, final: bool = False) -> None:
        self._state.fail(Failure("timeout", f"{headline}\n{self.describe()}\n{advice}", final=final))

    def blame(self, cause: Failure) -> Failure:
        """Who is really at fault, where the coordinator knows more than the one who reported."""
        pause = self._state.clock.longest_pause(cause.when - _AFTER_A_PAUSE_SECONDS)
        if pause > self._state.heartbeat_timeout - 2 * BEAT and (
            cause.kind in ("lost", "died") or failures.is_symptom(cause)
        ):
            self._state.failures.clear()
            text = (
                f"The driver was paused or blocked for {pause:.0f} s, and its nodes have ended, as they do after "
                f"{self._state.heartbeat_timeout:g} s without an answer. TFOS_HEARTBEAT_TIMEOUT sets the limit."
            )
            return Failure("link", text)
        # A peer's error that follows the letting go of a worker is that worker's doing.
        early = next((node for node in self._state.workers if node.let_go), None)
        if (
            early
            and cause.node not in ("", early.name)
            and (failures.is_symptom(cause) or cause.is_tensorflow("Op"))
        ):
            return dataclasses.replace(self._returned_early(early, cause.node), traceback=cause.traceback)
        return cause

    def _sights(self, now: float, nodes: list[Node]) -> list[WorkerView]:
        began = self._feeding.began
        return [
            WorkerView(n.name, n.where, now - max(n.last_progress, began), n.returned, n.worker, n.status)
            for n in nodes
        ]

    def _check_feed(self, now: float) -> None:
        feeding, call, workers = self._feeding, self._feeding.call, self._state.workers
        if for_spark := feeding.waiting_for_spark():
            self.last_for_spark = now
        if not (call and feeding.on_offer()):
            self._excused = now
            return
        self.last_on_offer = now
        quiet = self.quiet(now)
        saving = any(node.worker.saving for node in workers) and quiet < _SAVING_FACTOR * call.feed_timeout
        if for_spark or saving:
            self._excused = now
        sights = self._sights(now, workers)
        if for_spark:
            self._notice(now, quiet, "The workers are waiting for Spark to deliver rows")
        else:
            slow = ", ".join(s.name for s in sights if not (s.returned or s.worker.starving)) or "the workers"
            self._notice(now, quiet, f"Spark is waiting for {slow} to take rows", stalls.mismatch(sights))
        quiet = min(quiet, now - self._excused)
        if quiet > call.feed_timeout:
            self.time_out(
                f"Timeout while feeding epoch {feeding.epochs_done() + 1}: no worker has taken a row for "
                f"{call.feed_timeout:g} s.",
                "If one step can really take this long, raise feed_timeout."
                + (_A_STREAM_WAITS if call.keeps_offsets else ""),
            )
        elif quiet > NOTICE_SECONDS and stalls.is_deadlock(sights, NOTICE_SECONDS):
            self._state.fail(Failure("data", f"The workers are waiting for one another.\n{self.describe()}"))

    def _check_spill(self, now: float) -> None:
        """Only the workers can make room on the disks, so they must not be the ones who wait for the other job."""
        feeding, stuck = self._feeding, self._feeding.runs.stuck_in_the_way()
        statuses = [node.worker for node in self._state.workers]
        for_other_rows = any(s.starving and not (s.wants_rows and s.pass_id in stuck) for s in statuses)
        waiting = for_other_rows or self._reports.being_handled or feeding.waiting_for_driver()
        if stuck and waiting and self.quiet(now) > _STALE_SECONDS:
            limit = spill_bytes(self._state.options.queue_bytes)
            text = (
                "The workers wait for a Spark job that has no task slot. To give theirs up, the feeders of an open "
                f"pass have to finish their partitions, and those fill more than {limit >> 20:,} MiB of a node's disk. "
                "Use smaller partitions, or raise queue_bytes: the limit is 256 times that, and at least 1 GiB."
            )
            self._state.fail(Failure("data", text))

    def _check_returned(self, now: float) -> None:
        workers = self._state.workers
        returned = [node for node in workers if node.returned]
        for peer in workers if returned else []:
            if peer.returned:
                continue
            quiet = now - max(peer.last_progress, returned[0].last_progress)
            if peer.worker.in_collective and min(peer.worker.op_seconds, quiet) > _COLLECTIVE_SECONDS:
                failure = self._returned_early(returned[0], peer.name)
                return self._state.fail(
                    dataclasses.replace(failure, text=f"{failure.text}\n{self.describe()}")
                )
            current = self._feeding.schedule.live.get(peer.worker.pass_id or 0)
            # Outside a pass, one long op may well be the chief's own work.
            call = self._feeding.call
            limit = (
                _LET_GO_SECONDS
                if current
                else max(call.feed_timeout if call else _LONG_OP_SECONDS, _LET_GO_SECONDS)
            )
            if min(quiet, peer.worker.op_seconds) > limit:
                # If the peer is in an all-reduce, that fails once the worker is gone. If not, no harm is done.
                for node in returned:
                    seat = current.seats.get(node.role.rank or 0) if current else None
                    if not node.let_go and not (seat and seat.tally.finished):
                        node.let_go = True
                        self._state.tell(node).release()

    def _returned_early(self, early: Node, peer: str) -> Failure:
        text = (
            f"{early.name} returned early, while {peer} was still waiting for it in a collective operation. All "
            f"workers have to take the same steps, and stop together. {stalls.ALONE_HINT}"
        )
        return Failure("early", text, early.name)

    def _notice(self, now: float, quiet: float, what: str, why: str | None = None) -> None:
        if quiet > NOTICE_SECONDS and now - self._noticed > max(NOTICE_SECONDS, quiet / 2):
            self._noticed = now
            log.warning("%s (%.0f s so far).%s", what, quiet, f" {why}" if why else "")
