"""Promises 4, 5, 6 and 9."""

import base64
import io
import itertools
import logging
import sys
import threading
import time
from pathlib import Path

import faults
import pytest
from programs import assert_healthy, over_connect, run_defaults
from sampling import sample

from tfos_feed import TFCluster
from tfos_feed._driver import console
from tfos_feed._driver.coordinator import watchdog

# Over Spark Connect, a warm interpreter keeps more beside it than the leak check allows. It has a test of its own.
STARTS = ["cold"] if over_connect() else ["cold", "warm"]


@pytest.mark.connect
@pytest.mark.table
@pytest.mark.parametrize(("name", "start"), sample(itertools.product(faults.TABLE, STARTS), 20))
@pytest.mark.slow
def test_the_cause_comes_first_no_wait_is_endless_and_nothing_is_left(
    name, start, sc, tmp_path, no_leaks, monkeypatch
):
    monkeypatch.setitem(run_defaults(), "keep_warm", 300 if start == "warm" else 0)
    faults.TABLE[name](sc, str(tmp_path))
    no_leaks.assert_nothing_left()
    assert_healthy(sc)


def test_output_reaches_the_driver_by_node_and_at_a_bounded_rate(sc, capfd):
    def main(args, ctx):
        print("to stdout")
        print("to stderr", file=sys.stderr)
        logging.warning("to the log")
        for number in range(20_000 * ctx.rank):
            print("flood", number)

    TFCluster.run(sc, main, None, 2).shutdown()
    out, err = capfd.readouterr()
    assert "[worker:0] to stdout" in out and "[worker:0] to stderr" in err
    assert "[worker:0] WARNING:root:to the log" in err
    assert 500 < out.count("flood") < 5000 and "more lines were left out" in err


@pytest.mark.slow
def test_a_long_wait_says_who_waits_for_whom(sc, monkeypatch, caplog, capfd):
    import ipykernel  # noqa: F401  (As pyspark does where it is installed. That makes no notebook.)

    monkeypatch.setattr(watchdog, "NOTICE_SECONDS", 1)
    monkeypatch.setattr(console, "_PLAIN_EVERY", 0.5)

    def late(rows):
        time.sleep(3)
        return rows

    def main(args, ctx):
        for step, _ in enumerate(ctx.get_data_feed().batches(4)):
            time.sleep(4 * (step == 1))

    TFCluster.run(sc, main, None, 1).train(sc.parallelize(range(40), 1).mapPartitions(late))
    assert "The workers are waiting for Spark" in caplog.text
    assert "Spark is waiting for worker:0" in caplog.text
    assert "epoch 1: 8 of 40 rows" in capfd.readouterr().err


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    progress = console.Progress()
    progress.update(console.Step("epoch 2", 500, 1000, 1.0, waiting=False, loss=0.25))
    console.show_output("worker:0", [("stderr", "a line")])  # Draws the bar again below it.
    progress.close()
    assert all(
        text in terminal.getvalue() for text in ("epoch 2:  50%", "rows/s", "loss 0.25", "[worker:0] a line")
    )


def test_only_the_clusters_own_processes_know_the_key(sc, caplog, capfd):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        while feed.next_round():
            list(feed.batches(4))

    caplog.set_level(logging.DEBUG, "tfos_feed")
    with TFCluster.run(sc, main, None, 1, env={"TOKEN": "s3cret"}) as cluster:
        report = cluster.train(sc.range(9))
        key, node = cluster._attempts.coordinator.key, cluster.cluster_info[0]
        shown = {
            part: b"".join(
                Path(f"/proc/{node[name]}/{part}").read_bytes() for name in ("pid", "supervisor_pid")
            )
            for part in ("cmdline", "environ")
        }
    assert "Pass 1 is sealed" in caplog.text and b"s3cret" in shown["environ"]
    visible = "".join([str(node), str(report), caplog.text, *capfd.readouterr()]).encode() + shown["cmdline"]
    forms = key, key.hex().encode(), repr(key)[2:-1].encode(), base64.b64encode(key)
    assert not any(form in visible + shown["environ"] for form in forms) and b"s3cret" not in visible


def test_asking_for_stacks_does_not_crash_a_worker_whose_other_threads_are_busy(sc):
    def main(args, ctx):
        def descend(depth):
            return depth and next(descend(depth - 1) for _ in [0])

        def churn():
            while True:
                descend(40)

        threading.Thread(target=churn, daemon=True).start()
        ctx.get_data_feed().next_round()
        return sys.stdin.read()

    with TFCluster.run(sc, main, None, 1) as cluster:
        coordinator = cluster._attempts.coordinator
        with coordinator.state.changed:
            described = [coordinator.watchdog.describe() for _ in range(15)]
        assert cluster.shutdown() == [""]
    assert " in main" in described[-1] and "in another thread" in described[-1]
