"""Runs many clusters, each with a random fault at a random moment, and checks the cause and the leaks."""

import argparse
import contextlib
import faulthandler
import gc
import itertools
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import common
import harness
from harness import faults, programs, resuming

from tfos_feed import ClusterError, FeedTimeoutError, TFCluster, WorkerDiedError, WorkerError

ROWS, BATCH, EPOCHS = 6000, 20, 2

# A fault's action, whether a timer may set it off in the midst of anything, and what the user must get.
FAULTS: dict[str, tuple[Any, bool, Any, str]] = {
    "exception": (faults.raise_error, False, WorkerError, "the original text"),
    "sys.exit(3)": (lambda: sys.exit(3), False, WorkerError, "SystemExit: 3"),
    "put on the error queue": (faults.complain, False, WorkerError, "the vocabulary is stale"),
    "SIGKILL": (faults.kill_self, True, WorkerDiedError, "SIGKILL"),
    "segfault": (faults.segfault, True, WorkerDiedError, "SIGSEGV"),
    "os._exit(0)": (lambda: os._exit(0), True, WorkerDiedError, "exited with code 0"),
    "supervisor killed": (faults.kill_supervisor, True, WorkerDiedError, "supervisor"),
    "node frozen (limit 3 s)": (faults.freeze_node, True, WorkerDiedError, "heartbeats"),
    "hang (limit 5 s)": (faults.hang_with_the_gil, False, FeedTimeoutError, "hang_with_the_gil"),
    "hang in output_dir (limit 5 s)": (
        faults.hang_in_output_dir,
        False,
        FeedTimeoutError,
        "hang_in_output_dir",
    ),
    "Ctrl-C": (None, True, KeyboardInterrupt, ""),
    "long pause of the driver (limit 3 s)": (None, True, ClusterError, "The driver was paused"),
}
# These do no harm: every epoch has to be exact.
HARMLESS = [
    "feed task dies",
    "task fails upstream",
    "validation in mid-epoch",
    "Spark job in on_report",
    "short pause of the driver",
    "driver's output blocked",
    "scoring after a short pass",
    "several train calls",
]
RESUMED = "killed at a random step, and resumed"


def killed_and_resumed(sc: Any, rng: random.Random, folder: str) -> None:
    """Every row is trained on once in each epoch, and after a shuffle the model is that of an undisturbed run."""
    rows, shuffle = 600, rng.choice([0, 50, True, True])
    data, how = (
        sc.range(rows, numSlices=rng.choice([1, 3, 10])),
        {"shuffle": shuffle, "seed": rng.randrange(99)},
    )
    workers, cache = [rng.randint(1, 3) for _ in range(2)], shuffle is not True and rng.random() < 0.5
    report = resuming.run(sc, data, folder, workers, [rng.randrange(2 * rows)], cache=cache, **how)
    counts, digest = report.results[0]
    assert counts == [2] * rows and all(epoch.exact for epoch in report.epochs)
    if shuffle is True:
        undisturbed = TFCluster.run(sc, programs.read_ids, {"batch_size": resuming.GLOBAL_BATCH, **how}, 1)
        assert digest == resuming.digest_of(undisturbed.train(data, 2))


def one_cluster(sc: Any, rng: random.Random, name: str, folder: str) -> float | None:
    action, any_time, expected, text = FAULTS.get(name, (None, False, None, ""))
    workers, delay = rng.randint(1, 3), rng.uniform(0, 1.5)
    victim, at = rng.randrange(workers), rng.randrange(EPOCHS * ROWS // BATCH // workers)
    doomed_row, driver = rng.randrange(ROWS), os.getpid()

    def strike(ctx: Any) -> None:
        faults.strike(folder)
        if action:
            action()
        elif name == "Ctrl-C":
            os.kill(driver, signal.SIGINT)
        elif "validation" in name:
            assert list(ctx.get_data_feed().validation.batches(1))
        elif "on_report" in name:
            ctx.report({})
        elif "output" in name:
            print("a line for the driver")

    def main(args: None, ctx: Any) -> list[Any]:
        feed, epochs, step = ctx.get_data_feed(), [], 0
        feed.next_round()
        if any_time and ctx.rank == victim:
            threading.Timer(delay, strike, [ctx]).start()
        for _ in range(EPOCHS):
            epochs.append([])
            for batch in feed.batches(BATCH):
                if not any_time and (ctx.rank, step) == (victim, at):
                    strike(ctx)
                epochs[-1].append(batch.tolist())
                step += 1
                programs.lockstep(ctx)
        if any_time:
            threading.Event().wait()  # The timer is still to come.
        while "several" in name and feed.next_round():
            epochs.append([batch.tolist() for batch in feed.batches(BATCH)])
        return epochs

    def stop_and_score(args: None, ctx: Any) -> None:
        for _ in itertools.islice(batches := ctx.get_data_feed().batches(BATCH), at % 40):
            programs.lockstep(ctx)
        scoring = ctx.get_data_feed(train_mode=False)
        for batch in scoring.batches(BATCH):
            scoring.batch_results(batch * 2)
        batches.close()

    def maybe_fail(row: int) -> int:
        if "task" in name and row == doomed_row and programs.first_time(f"{folder}/failed"):
            os._exit(1) if "dies" in name else faults.raise_error()
        return row

    def make_rows() -> Any:
        rows = sc.parallelize(range(ROWS), rng.choice([1, 3, 10])).map(maybe_fail)
        if "upstream" in name:  # Past the JVM, the feeder is in another Python process.
            return rows.union(sc.emptyRDD())
        return (
            rows
            if "task" in name
            else rows.mapPartitions(lambda part: random.sample(part := list(part), len(part)))
        )

    def pause_driver() -> None:
        harness.leaks.wait_until(Path(folder, "struck").exists, 60)
        faults.pause(driver, 4 if "long" in name else 1.5)
        faults.strike(folder)

    options = {"feed_timeout": 5, "validation": sc.range(7), "on_report": lambda *_: sc.range(9).count()}
    console = faults.BlockedConsole(4, lambda: None) if "output blocked" in name else sys.stdout
    queue_bytes = rng.choice([1, 4096, 1 << 20])
    try:
        with (
            ThreadPoolExecutor(1) as thread,
            contextlib.redirect_stdout(console),
            TFCluster.run(
                sc, stop_and_score if "scoring" in name else main, None, workers, queue_bytes=queue_bytes
            ) as cluster,
        ):
            if "pause" in name:
                thread.submit(pause_driver)
            first_rows = weakref.ref(rows := make_rows())
            report = cluster.train(rows, EPOCHS, **options)
            if "scoring" in name:
                assert cluster.inference(sc.range(9)).collect() == list(range(0, 18, 2))
                return None
            if "several" in name:
                del rows
                assert [cluster.train(make_rows(), 1).epochs[0].rows for _ in range(2)] == [ROWS] * 2
                gc.collect()
                assert first_rows() is None, "an input is still held"
                assert all(
                    programs.ids_of(cluster.shutdown(), n) == list(range(ROWS)) for n in range(EPOCHS + 2)
                )
                return None
    except (ClusterError, KeyboardInterrupt) as error:
        assert type(error) is expected and text in str(error), f"wrong cause: {error!r}"
        assert getattr(error, "node", f"worker:{victim}") == f"worker:{victim}", f"wrong node: {error!r}"
        return faults.since_strike(folder)
    assert expected is None and Path(folder, "failed" if "task" in name else "struck").exists()
    programs.assert_exact(report, ROWS, BATCH, EPOCHS)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the faults with this in their name")
    parser.add_argument("--warm", action="store_true", help="with keep_warm")
    args = parser.parse_args()
    programs.run_defaults()["keep_warm"] = 300 if args.warm else 0
    rng, results, began = random.Random(args.seed), defaultdict(list), time.monotonic()
    logging.getLogger("tfos_feed").setLevel(logging.CRITICAL)
    os.environ["TFOS_HEARTBEAT_TIMEOUT"] = "3"
    with harness.spark_and_leak_check() as (sc, check):
        for number in range(args.clusters):
            name = rng.choice([each for each in [*FAULTS, *HARMLESS, RESUMED] if args.only in each])
            print(number, name, flush=True)
            faulthandler.dump_traceback_later(90, exit=True)  # A hang ends the soak, with all stacks.
            with tempfile.TemporaryDirectory() as folder:
                run = killed_and_resumed if name == RESUMED else partial(one_cluster, name=name)
                results[name].append(run(sc, rng, folder=folder))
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
