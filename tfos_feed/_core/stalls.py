"""Why nothing is moving, in words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tfos_feed._core.messages import NodeStatus, WorkerStatus

ALONE_HINT = (
    "Every worker has to call fit, evaluate, predict and metric.result() on a model made under the "
    "strategy. For the chief to do so alone, use ctx.local_model(model)."
)


@dataclass(frozen=True)
class WorkerView:
    """One training worker, as the coordinator sees it."""

    name: str
    where: str
    quiet: float  # Seconds since its last progress.
    returned: bool
    worker: WorkerStatus
    node: NodeStatus


def mismatch(sights: Sequence[WorkerView]) -> str | None:
    """Says how the workers are out of step, if one is waiting because of that."""
    if all(s.worker.in_collective for s in sights) and len({s.worker.stepping for s in sights}) > 1:
        places = ", ".join(f"{s.name} in {s.worker.stepping or 'another'}" for s in sights)
        return (
            f"The workers wait in different collectives: {places}. Every worker has to take the same steps, so a "
            "callback that stops training has to do so on all of them."
        )
    reading = [s for s in sights if not s.returned and s.worker.pass_id is not None]
    if not any(s.worker.starving for s in reading):
        return None
    if len({s.worker.pass_id for s in reading}) > 1:
        places = ", ".join(f"{s.name} is in pass {s.worker.pass_id}" for s in reading)
        return (
            f"The workers are in different passes: {places}. Every worker has to open the same passes, "
            "with the same columns, and read them equally far."
        )
    tallies = [s.worker.tally for s in reading]
    ahead = max(t.rows for t in tallies) - min(t.rows for t in tallies)
    sizes = {t.batch_size for t in tallies}
    if any(s.node.holding for s in reading) and (len(sizes) > 1 or ahead > 2 * max(sizes)):
        rates = ", ".join(
            f"{s.name} has taken {t.rows:,} rows in batches of {t.batch_size:,}"
            for s, t in zip(reading, tallies, strict=True)
        )
        return (
            f"The workers read at different rates: {rates}. Rows are dealt evenly, so one worker cannot "
            "get further ahead than the other's queue holds."
        )
    return None


def is_deadlock(sights: Sequence[WorkerView], seconds: float) -> bool:
    """Whether workers that are out of step can be seen to wait for one another, rather than be slow."""
    running = [s for s in sights if not s.returned]
    return mismatch(sights) is not None and all(
        s.quiet >= seconds and (s.worker.starving or _waits_for_peers(s.worker, seconds)) for s in running
    )


def wait_for_one_another(running: Sequence[WorkerStatus]) -> bool:
    """While feeders are held: some workers are out of rows, and the others wait for those."""
    return any(each.starving for each in running) and all(
        each.starving or each.in_collective for each in running
    )


def _waits_for_peers(worker: WorkerStatus, seconds: float) -> bool:
    # A gather wakes at every heartbeat, so it never looks like one long op.
    return worker.gathering or (worker.op_seconds >= seconds and (worker.in_collective or worker.in_lockstep))


def _blamelessness(sight: WorkerView) -> tuple[bool, bool, bool, int, float]:
    """A worker that waits for rows or for a peer was stopped by another, whatever the clocks say."""
    worker = sight.worker
    waits = worker.starving or worker.in_collective
    return sight.returned, waits, worker.op_seconds > 0, -round(sight.quiet), worker.tally.steps


def describe(sights: Sequence[WorkerView], stacks: dict[str, str]) -> str:
    """A line for each worker, the one that stopped first on top, each with its Python stack."""
    ordered = sorted(sights, key=_blamelessness)
    lines = []
    for sight in ordered:
        took = f"last took rows {sight.quiet:.0f} s ago" if sight.worker.progress else "has taken no rows"
        state = "has returned" if sight.returned else f"{sight.node.rows:,} rows waiting, {took}"
        first = "  <- stopped first" if sight is ordered[0] and len(ordered) > 1 else ""
        lines.append(f"  {sight.name} ({sight.where})  {state}{first}")
        if not sight.returned:
            lines += [f"      {line}" for line in format_stack(stacks.get(sight.name, ""))]
    running = [s for s in sights if not s.returned]
    if 0 < sum(s.worker.in_collective for s in running) < len(sights):
        waiting = ", ".join(s.name for s in running if s.worker.in_collective)
        lines.append(f"{waiting} waits in a collective that the others have not joined. {ALONE_HINT}")
    elif running and len(running) < len(sights):
        early = ", ".join(s.name for s in sights if s.returned)
        lines.append(f"{early} returned early, if the others are waiting for it.")
    return "\n".join([*lines, *filter(None, [mismatch(sights)])])


_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_LIBRARY = re.compile(r"[/\\](site-packages|dist-packages|lib[/\\]python[\d.]+|tfos_feed)[/\\]|^<frozen")
_PLUMBING = re.compile(r"traceback_utils|/tfos_feed/(_worker/main\.py|_node/warm/)|^<string>|^<frozen")


def format_stack(dump: str) -> list[str]:
    """Shortens a `faulthandler` dump to the user's frames, innermost first, main thread first."""
    threads = [_FRAME.findall(part) for part in re.split(r"\n\s*\n", dump)]
    threads = [[f for f in frames if not _PLUMBING.search(f[0])] for frames in reversed(threads) if frames]
    lines: list[str] = []
    for number, frames in enumerate(threads):
        own = [index for index, frame in enumerate(frames) if not _LIBRARY.search(frame[0])]
        # A program that is itself an installed package has no frame that looks like the user's.
        shown = own if own or number else list(range(len(frames)))
        if shown and number:
            lines.append("in another thread:")
        for index in shown[:20]:
            path, line, function = frames[index]
            inside = f" (inside {frames[index - 1][2]})" if index == shown[0] and index else ""
            lines.append(f"{re.split(r'[/]', path)[-1]}:{line} in {function}{inside}")
    return lines or ["(no stack: the process did not answer)"]
