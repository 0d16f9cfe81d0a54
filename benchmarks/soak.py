"""Runs many clusters, each with a random fault at a random moment, and checks the cause and the leaks."""

import argparse
import faulthandler
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import common
import harness
from harness import faults, programs

from tfos_feed import ClusterError, FeedTimeoutError, TFCluster, WorkerDiedError, WorkerError

ROWS, BATCH, EPOCHS = 6000, 20, 2

# A fault's action, whether a timer may set it off in the midst of anything, and what the user must get.
FAULTS: dict[str, tuple[Any, bool, Any, str]] = {
    "exception": (faults.raise_error, False, WorkerError, "the original text"),
    "sys.exit(3)": (lambda: sys.exit(3), False, WorkerError, "SystemExit: 3"),
    "SIGKILL": (faults.kill_self, True, WorkerDiedError, "SIGKILL"),
    "segfault": (faults.segfault, True, WorkerDiedError, "SIGSEGV"),
    "os._exit(0)": (lambda: os._exit(0), True, WorkerDiedError, "exited with code 0"),
    "supervisor killed": (faults.kill_supervisor, True, WorkerDiedError, "supervisor"),
    "node frozen (limit 3 s)": (faults.freeze_node, True, WorkerDiedError, "heartbeats"),
    "hang (limit 5 s)": (faults.hang_with_the_gil, False, FeedTimeoutError, "hang_with_the_gil"),
    "Ctrl-C": (None, True, KeyboardInterrupt, ""),
    "feed task dies": (None, False, None, ""),
}


def one_cluster(sc: Any, rng: random.Random, name: str, folder: str) -> float | None:
    action, any_time, expected, text = FAULTS[name]
    workers, delay = rng.randint(1, 3), rng.uniform(0, 1.5)
    victim, at, doomed_row = (
        rng.randrange(workers),
        rng.randrange(EPOCHS * ROWS // BATCH // workers),
        rng.randrange(ROWS),
    )
    driver = os.getpid()

    def strike() -> None:
        faults.strike(folder)
        action() if action else os.kill(driver, signal.SIGINT)

    def main(args: None, ctx: Any) -> list[Any]:
        feed, epochs, step = ctx.get_data_feed(), [], 0
        feed.next_round()
        if any_time and ctx.rank == victim:
            threading.Timer(delay, strike).start()
        for _ in range(EPOCHS):
            epochs.append([])
            for batch in feed.batches(BATCH):
                if action and not any_time and (ctx.rank, step) == (victim, at):
                    strike()
                epochs[-1].append(batch.tolist())
                step += 1
                programs.lockstep(ctx)
        if any_time:
            threading.Event().wait()  # The timer is still to come.
        return epochs

    def maybe_die(row: int) -> int:
        if expected is None and row == doomed_row and programs.first_time(f"{folder}/died"):
            os._exit(1)
        return row

    rdd = sc.parallelize(range(ROWS), rng.choice([1, 3, 10])).map(maybe_die)
    try:
        with TFCluster.run(sc, main, None, workers, queue_bytes=rng.choice([1, 4096, 1 << 20])) as cluster:
            report = cluster.train(rdd, EPOCHS, feed_timeout=5)
    except (ClusterError, KeyboardInterrupt) as error:
        assert type(error) is expected and text in str(error), f"wrong cause: {error!r}"
        assert getattr(error, "node", f"worker:{victim}") == f"worker:{victim}", f"wrong node: {error!r}"
        return faults.since_strike(folder)
    assert expected is None and Path(folder, "died").exists()
    programs.assert_exact(report, ROWS, BATCH, EPOCHS)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, results, began = random.Random(args.seed), defaultdict(list), time.monotonic()
    logging.getLogger("tfos_feed").setLevel(logging.CRITICAL)
    os.environ["TFOS_HEARTBEAT_TIMEOUT"] = "3"
    with harness.spark_and_leak_check() as (sc, check):
        for number in range(args.clusters):
            name = rng.choice(list(FAULTS))
            print(number, name, flush=True)
            faulthandler.dump_traceback_later(90, exit=True)  # A hang ends the soak, with all stacks.
            with tempfile.TemporaryDirectory() as folder:
                results[name].append(one_cluster(sc, rng, name, folder))
            check.assert_nothing_left()
        faulthandler.cancel_dump_traceback_later()
    table = [
        [
            name,
            len(seconds),
            *(
                ["exact", ""]
                if None in seconds
                else [f"{statistics.median(seconds):.1f}", f"{max(seconds):.1f}"]
            ),
        ]
        for name, seconds in sorted(results.items())
    ]
    common.print_table(["Fault", "Clusters", "Median seconds", "Most"], table)
    print(f"{args.clusters} clusters in {time.monotonic() - began:.0f} s: no hang, no wrong cause, no leak.")


if __name__ == "__main__":
    main()
