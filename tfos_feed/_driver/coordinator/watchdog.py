"""Gives every wait an end: missed heartbeats, the feed timeout, and workers that wait for each other."""

import dataclasses
import time

from tfos_feed._core import failures, stalls
from tfos_feed._core.failures import Failure
from tfos_feed._core.log import NOTICE_SECONDS, log
from tfos_feed._core.stalls import Sight
from tfos_feed._driver.coordinator.feeding import Feeding
from tfos_feed._driver.coordinator.inference import Leases
from tfos_feed._driver.coordinator.state import Hub, Node

_LET_GO_SECONDS = 30.0
_COLLECTIVE_SECONDS = 5.0
_STACK_SECONDS = 2.0
_STALE_SECONDS = 2.0
_LONG_OP_SECONDS = 600.0
_SAVING_FACTOR = 10  # Saving through `ctx` is progress, for at most this many feed timeouts.


class Watchdog:
    """Call its methods with the lock held."""

    def __init__(self, hub: Hub, feeding: Feeding, leases: Leases) -> None:
        self._hub, self._feeding, self._leases = hub, feeding, leases
        self._excused = 0.0  # When the workers last had a reason to be idle.
        self._noticed = 0.0
        self.last_on_offer = self.last_for_spark = 0.0

    def check(self, now: float) -> None:
        hub = self._hub
        for node in hub.nodes.values():
            if now - node.last_status > _STALE_SECONDS:
                # Its status thread cannot get the GIL, so it is not waiting for anyone.
                node.worker = dataclasses.replace(
                    node.worker, starving=False, in_collective=False, gathering=False, op_seconds=0
                )
            if now - node.last_beat > hub.patience:
                text = (
                    f"{node.name} ({node.where}) has missed its heartbeats for {hub.patience:g} s: it is frozen, "
                    "or its host or the network is down. TFOS_HEARTBEAT_TIMEOUT sets the limit."
                )
                return hub.fail(Failure("lost", text, node.name))
        self._check_returned(now)
        self._check_feed(now)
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
        return now - max([self._feeding.began, *(node.last_progress for node in self._hub.workers)])

    def describe(self, nodes: list[Node] | None = None) -> str:
        hub = self._hub
        nodes = nodes or hub.workers
        sights = self._sights(time.monotonic(), nodes)
        running = [node for node in nodes if not node.returned]
        for node in running:
            node.stack = None
            hub.tell(node, "stacks")
        hub.wait(lambda: all(node.stack is not None or node.gone for node in running), _STACK_SECONDS)
        return stalls.describe(sights, {node.name: node.stack or "" for node in nodes})

    def time_out(self, headline: str, advice: str) -> None:
        self._hub.fail(Failure("timeout", f"{headline}\n{self.describe()}\n{advice}"))

    def blame(self, cause: Failure) -> Failure:
        """A peer's error that follows the letting go of a worker is that worker's doing."""
        early = next((node for node in self._hub.workers if node.let_go), None)
        if (
            early
            and cause.node not in ("", early.name)
            and (failures.is_symptom(cause) or cause.is_tensorflow("Op"))
        ):
            return dataclasses.replace(self._returned_early(early, cause.node), traceback=cause.traceback)
        return cause

    def _sights(self, now: float, nodes: list[Node]) -> list[Sight]:
        began = self._feeding.began
        return [
            Sight(n.name, n.where, now - max(n.last_progress, began), n.returned, n.worker, n.status)
            for n in nodes
        ]

    def _check_feed(self, now: float) -> None:
        feeding, call, workers = self._feeding, self._feeding.call, self._hub.workers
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
                "If one step can really take this long, raise feed_timeout.",
            )
        elif quiet > NOTICE_SECONDS and stalls.is_deadlock(sights, NOTICE_SECONDS):
            self._hub.fail(Failure("data", f"The workers are waiting for one another.\n{self.describe()}"))

    def _check_returned(self, now: float) -> None:
        workers = self._hub.workers
        returned = [node for node in workers if node.returned]
        for peer in workers if returned else []:
            if peer.returned:
                continue
            quiet = now - max(peer.last_progress, returned[0].last_progress)
            if peer.worker.in_collective and min(peer.worker.op_seconds, quiet) > _COLLECTIVE_SECONDS:
                failure = self._returned_early(returned[0], peer.name)
                return self._hub.fail(dataclasses.replace(failure, text=f"{failure.text}\n{self.describe()}"))
            current = self._feeding.schedule.live.get(peer.worker.pass_id or 0)
            # Outside a pass, one long op may well be the chief's own work.
            call = self._feeding.call
            patience = (
                _LET_GO_SECONDS
                if current
                else max(call.feed_timeout if call else _LONG_OP_SECONDS, _LET_GO_SECONDS)
            )
            if min(quiet, peer.worker.op_seconds) > patience:
                # If the peer is in an all-reduce, that fails once the worker is gone. If not, no harm is done.
                for node in returned:
                    seat = current.seats.get(node.role.rank or 0) if current else None
                    if not node.let_go and not (seat and seat.tally.finished):
                        node.let_go = True
                        self._hub.tell(node, "release")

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
