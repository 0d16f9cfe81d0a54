"""The fault table. Each row brings a fault about with real processes and signals, and checks what the user gets.

A row calls `strike(folder)` at the moment of the fault, so that benchmarks/faults.py can time the rest.
"""

import atexit
import contextlib
import ctypes
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import connect_server
import leaks
import numpy as np
import programs
import psutil
import pyspark_daemon
import pytest
from programs import assert_exact, first_time, ids, ids_in, lockstep, over_connect, read_ids, through

from tfos_feed import (
    ClusterError,
    DataError,
    FeedTimeoutError,
    StartupError,
    TFCluster,
    WorkerDiedError,
    WorkerError,
)
from tfos_feed._worker.context import Context

TABLE = {}


def row(name):
    def add(function):
        TABLE[name] = function
        return function

    return add


def strike(folder):
    Path(folder, "struck").write_text(str(time.time()))


def since_strike(folder):
    return time.time() - float(Path(folder, "struck").read_text())


def endless(sc):
    return ids(sc, 10**12, 4)


@contextlib.contextmanager
def expect(folder, kind, *texts):
    with pytest.raises(kind) as caught:
        yield caught
    if Path(folder, "struck").exists():
        Path(folder, "seconds").write_text(str(since_strike(folder)))
    assert caught.type is kind or kind is Exception
    for text in texts:
        assert text in str(caught.value), str(caught.value)
    if isinstance(caught.value, ClusterError):
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (str(copy), vars(copy)) == (str(caught.value), vars(caught.value))


# What a worker can do wrong.


class Stubborn(Exception):
    def __init__(self, text):
        super().__init__(text)
        self.lock = threading.Lock()


def raise_error():
    raise KeyError("the original text")


def raise_stubborn():
    raise Stubborn("the original text")


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def supervisor():
    """Its pid. It is the parent only of a cold worker."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.connect(Context._current._link.setup.node)
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)


def kill_supervisor():
    os.kill(supervisor(), signal.SIGKILL)
    time.sleep(600)


def freeze_node():
    os.kill(supervisor(), signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)


def hang_in_python():
    threading.Event().wait()


def hang_with_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(600)


def complain():
    Context._current.mgr.get_queue("error").put("the vocabulary is stale")
    hang_in_python()


def hang_in_output_dir():
    with Context._current.output_dir(tempfile.gettempdir()):
        hang_in_python()


def misbehave(args, ctx):
    """Rank 1 does `action` at a step: -1 is before it reads, and None after its last batch."""
    folder, action, at = args

    def maybe(step):
        if ctx.rank == 1 and step == at:
            strike(folder)
            action()

    maybe(-1)
    for step, _ in enumerate(ctx.get_data_feed().batches(8)):
        maybe(step)
        lockstep(ctx)
    maybe(None)


def worker_row(name, action, at, kind, *texts, small=False, feed_timeout=600, heartbeat="60"):
    @row(name)
    def _(sc, folder):
        rdd = ids(sc, 800) if small or at is None else endless(sc)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TFOS_HEARTBEAT_TIMEOUT", heartbeat)
            cluster = TFCluster.run(sc, misbehave, (folder, action, at), 2, queue_bytes=1 << 18)
        with expect(folder, kind, "worker:1", *texts) as caught:
            cluster.train(rdd, 1, feed_timeout=feed_timeout)
        if issubclass(kind, WorkerError):
            assert caught.value.node == "worker:1"
        if action is raise_error:
            assert (
                isinstance(caught.value.__cause__, KeyError)
                and "raise_error" in caught.value.remote_traceback
            )
        if kind is FeedTimeoutError:
            first = next(line for line in str(caught.value).splitlines() if "<- stopped first" in line)
            assert "has taken a row for 3 s" in str(caught.value) and since_strike(folder) < 10 * feed_timeout
            assert "worker:1" in first and "worker:0" in str(caught.value)
        cluster.shutdown()


worker_row("raises before reading", raise_error, -1, WorkerError, "KeyError", "the original text")
worker_row("raises in mid-epoch", raise_error, 30, WorkerError, "KeyError", "the original text")
worker_row("raises after the last batch", raise_error, None, WorkerError, "the original text")
worker_row("calls sys.exit(3)", lambda: sys.exit(3), 30, WorkerError, "SystemExit: 3")
worker_row("raises what cannot be pickled", raise_stubborn, 30, WorkerError, "Stubborn: the original text")
worker_row("puts on the error queue", complain, 30, WorkerError, "the vocabulary is stale")
worker_row("is killed", kill_self, 30, WorkerDiedError, "SIGKILL", "memory")
worker_row("segfaults", segfault, 30, WorkerDiedError, "SIGSEGV", "in segfault")
worker_row("calls os._exit(0)", lambda: os._exit(0), 30, WorkerDiedError, "exited with code 0")
worker_row("supervisor is killed", kill_supervisor, 30, WorkerDiedError, "supervisor")
worker_row("node freezes (limit 4 s)", freeze_node, 30, WorkerDiedError, "heartbeats", heartbeat="4")
for _name, _action, _at, _small in [
    ("hangs before its first read", hang_in_python, -1, False),
    ("hangs in Python", hang_in_python, 30, False),
    ("hangs holding the GIL", hang_with_the_gil, 30, False),
    ("hangs with all rows queued", hang_in_python, 30, True),
    ("hangs inside ctx.output_dir", hang_in_output_dir, 30, False),
]:
    worker_row(
        f"{_name} (limit 3 s)",
        _action,
        _at,
        FeedTimeoutError,
        f"in {_action.__name__}",
        small=_small,
        feed_timeout=3,
    )


@row("a feed task fails with the worker's traceback")
def _(sc, folder):
    before = len(connect_server.events()) if over_connect() else 0
    with expect(folder, WorkerError):
        TFCluster.run(sc, misbehave, (folder, raise_error, 300), 2, queue_bytes=1).train(endless(sc))

    def task_errors():
        if over_connect():
            return connect_server.events()[before:].decode(errors="replace")
        tracker, store = sc.statusTracker(), sc._jsc.sc().statusStore()
        tasks = store.taskList(max(tracker.getJobInfo(max(tracker.getJobIdsForGroup())).stageIds), 0, 100)
        return "".join(tasks.apply(n).errorMessage().toString() for n in range(tasks.size()))

    leaks.wait_until(lambda: "in raise_error" in task_errors(), 20, "Spark's UI to show the traceback")


def all_reduce(args, ctx):
    import tensorflow as tf

    folder, action = args
    strategy = ctx.strategy()
    for step, _ in enumerate(ctx.get_data_feed().batches(8)):
        if ctx.is_chief and step == 20:
            time.sleep(0.5)  # For the peer to be inside the all-reduce.
            strike(folder)
            if action is None:
                return
            action()
        strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), axis=None)


def all_reduce_row(name, action, kind, *texts):
    @row(f"{name} while its peer all-reduces")
    def _(sc, folder):
        with expect(folder, kind, *texts) as caught:
            TFCluster.run(sc, all_reduce, (folder, action), 2, queue_bytes=1 << 18).train(endless(sc))
        assert caught.value.node == "worker:0"


all_reduce_row("raises", raise_error, WorkerError, "the original text")
all_reduce_row("is killed", kill_self, WorkerDiedError, "SIGKILL")
all_reduce_row("returns", None, WorkerError, "worker:0 returned early", "worker:1")


def at_different_rates(folder, ctx):
    for _ in ctx.get_data_feed().batches(8 if ctx.is_chief else 400):
        lockstep(ctx)
        strike(folder)


@row("workers read at different rates (limit 3 s)")
def _(sc, folder):
    with expect(folder, FeedTimeoutError, "different rates", "batches of 400"):
        TFCluster.run(sc, at_different_rates, folder, 2, queue_bytes=1).train(endless(sc), feed_timeout=3)


@row("workers are in different passes (limit 3 s)")
def _(sc, folder):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        for step, _ in enumerate(feed.batches(8)):
            lockstep(ctx)
            if ctx.is_chief and step == 30:
                strike(folder)
                next(feed.batches(8))

    with expect(folder, FeedTimeoutError, "different passes", "worker:0 is in pass 2"):
        TFCluster.run(sc, main, None, 2, queue_bytes=1).train(endless(sc), feed_timeout=3)


@row("a slow worker and a slow Spark stage")
def _(sc, folder):
    def late(rows):
        time.sleep(4)
        return rows

    def main(args, ctx):
        return [[(time.sleep(0.5), ids_in(batch).tolist())[1] for batch in ctx.get_data_feed().batches(2)]]

    report = TFCluster.run(sc, main, None, 2).train(through(ids(sc, 32, 1), late), 1, feed_timeout=2)
    assert_exact(report, 32, 2, 1)


def untidy_row(name, leave_behind):
    @row(f"returns, leaving {name}")
    def _(sc, folder):
        def main(args, ctx):
            leave_behind()
            strike(folder)
            return ctx.rank

        assert TFCluster.run(sc, main, None, 2).shutdown() == [0, 1]
        assert not leaks.processes()
        Path(folder, "seconds").write_text(str(since_strike(folder)))


def stubborn_children():
    for detached in (False, True):
        subprocess.Popen(
            ["sh", "-c", "trap '' TERM; while true; do sleep 1; done"], start_new_session=detached
        )


untidy_row("a thread", lambda: threading.Thread(target=hang_in_python).start())
untidy_row("a hanging atexit hook", lambda: atexit.register(hang_in_python))
untidy_row("children that ignore SIGTERM", stubborn_children)


@row("shutdown runs out of time (limit 1 s)")
def _(sc, folder):
    def main(args, ctx):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        hang_in_python()

    cluster = TFCluster.run(sc, main, None, 2)
    strike(folder)
    with expect(folder, FeedTimeoutError, "shutdown", "in hang_in_python"):
        cluster.shutdown(timeout=1)


def read_for_ever(folder, ctx):
    for step, _ in enumerate(ctx.get_data_feed().batches(8)):
        if step == 30:
            Path(folder, "training").touch()
        time.sleep(0.001)


def while_training(folder, action):
    def wait_and_act():
        leaks.wait_until(Path(folder, "training").exists, 120, "training to start")
        strike(folder)
        action()

    threading.Thread(target=wait_and_act, daemon=True).start()


@row("the user cancels the Spark job")
def _(sc, folder):
    while_training(folder, sc.interruptAll if over_connect() else sc.cancelAllJobs)
    with expect(folder, Exception, "OPERATION_CANCELED" if over_connect() else "cancelled"):
        TFCluster.run(sc, read_for_ever, folder, 2).train(endless(sc))


@row("the user's input raises")
def _(sc, folder):
    def parse(number):
        if number == 500:
            strike(folder)
            raise ValueError("my own parser")
        return number

    with expect(folder, Exception, "my own parser") as caught:
        TFCluster.run(sc, read_for_ever, folder, 2, max_restarts=2).train(
            through(ids(sc, 999), lambda rows: map(parse, rows))
        )
    assert not isinstance(caught.value, ClusterError)


@row("map_fun cannot be pickled")
def _(sc, folder):
    strike(folder)
    with expect(folder, TypeError, "-> sc", "SparkContext"):
        TFCluster.run(sc, lambda args, ctx: sc.version, None, 2)
    if not over_connect():
        counter = sc.accumulator(0)
        with expect(folder, TypeError, "-> counter", "accumulator"):
            TFCluster.run(sc, lambda args, ctx: counter.add(1), None, 2)


@row("map_fun cannot be imported")
def _(sc, folder):
    programs.script("def main(args, ctx): pass", folder, "only_on_the_driver.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        import only_on_the_driver
    strike(folder)
    with expect(folder, StartupError, "only_on_the_driver", "--py-files"):
        TFCluster.run(sc, only_on_the_driver.main, None, 2)


@row("a node's port is taken")
def _(sc, folder):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    strike(folder)
    with expect(folder, StartupError, "1 of 2 nodes started", port, "TENSORFLOW_PORT"):
        TFCluster.run(sc, read_ids, None, 2, env={"TENSORFLOW_PORT": port})


@row("no task slot is free (limit 2 s)")
def _(sc, folder):
    def hold(numbers):
        Path(folder, f"holding {min(numbers)}").touch()
        leaks.wait_until(Path(folder, "enough").exists, 60)
        return []

    with ThreadPoolExecutor(1) as thread:
        thread.submit(through(ids(sc, 2), hold).collect)
        leaks.wait_until(lambda: len(list(Path(folder).glob("holding *"))) == 2, 60)
        strike(folder)
        with expect(folder, StartupError, "0 of 2 nodes started", "free task slots"):
            TFCluster.run(sc, read_ids, None, 2, reservation_timeout=2)
        Path(folder, "enough").touch()


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (self.file, "w")


@row("strangers connect to our ports")
def _(sc, folder):
    from tfos_feed import TFManager
    from tfos_feed._wire import frames

    before = leaks.ports()
    cluster = TFCluster.run(sc, read_ids, {"batch_size": 8}, 2)
    coordinator, nodes = (
        cluster._attempts.coordinator.address,
        [node["addr"] for node in cluster.cluster_info],
    )
    addresses = {*(leaks.ports() - before), coordinator, *nodes}
    assert len(addresses) == (4 if over_connect() else 3) and {address[0] for address in addresses} == {
        "127.0.0.1"
    }
    trap = bytearray()
    frames.write(trap.extend, Trap(f"{folder}/unpickled"))
    with contextlib.ExitStack() as stack:
        for address in addresses:
            with pytest.raises(ConnectionError):
                TFManager.connect(tuple(address), b"a wrong key")
            for opening in (b"", os.urandom(500), trap, bytes(64) + trap):
                stack.enter_context(socket.create_connection(tuple(address))).sendall(opening)
        assert_exact(cluster.train(ids(sc, 99), 1), 99, 8, 1)
    assert not Path(folder, "unpickled").exists()


@row("a row is past the maximum")
def _(sc, folder):
    with expect(folder, DataError, "256 MiB"):
        if over_connect():
            huge = ids(sc, 1, 1).selectExpr(f"binary(repeat(string(id), {257 << 20})) AS content")
        else:
            huge = sc.parallelize([257 << 20], 1).map(lambda size: (bytes(size), strike(folder))[0])
        TFCluster.run(sc, read_for_ever, folder, 1).train(huge)


# Rows that need a driver of their own: it runs one of the functions below.


def new_spark(master, conf):
    if over_connect():
        from pyspark.sql import SparkSession

        return SparkSession.builder.remote(os.environ[programs.CONNECT_URL]).getOrCreate()
    from pyspark import SparkConf, SparkContext

    settings = {"spark.ui.enabled": "false", **pyspark_daemon.SETTINGS, **conf}
    return SparkContext(master, conf=SparkConf().setAll(settings.items()))


@contextlib.contextmanager
def own_driver(folder, function, master="local[2]", **conf):
    source = f"""
        import {function.__module__} as module
        import faults
        import programs

        programs.run_defaults().update({programs.run_defaults()!r})
        module.{function.__name__}(faults.new_spark({master!r}, {conf!r}), {str(folder)!r})
    """
    with open(Path(folder, "log"), "w") as log:
        driver = subprocess.Popen(
            [sys.executable, programs.script(source, folder)],
            cwd=folder,
            env=programs.child_environment(),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield driver
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGKILL)
        driver.wait()


def driver_row(name, master="local[2]", **conf):
    def add(function):
        @row(name)
        def _(sc, folder):
            with own_driver(folder, function, master, **conf) as driver:
                assert driver.wait(200) == 0, Path(folder, "log").read_text()[-6000:]

        return function

    return add


@driver_row("Ctrl-C on the driver")
def interrupted(sc, folder):
    while_training(folder, lambda: os.killpg(0, signal.SIGINT))
    with expect(folder, KeyboardInterrupt):
        TFCluster.run(sc, read_for_ever, folder, 2).train(endless(sc))
    assert not leaks.processes()
    programs.assert_healthy(sc)


@driver_row("sc.stop() without shutdown()")
def stopped(sc, folder):
    TFCluster.run(sc, read_for_ever, folder, 2)
    strike(folder)
    sc.stop()
    leaks.wait_until(lambda: not leaks.processes(), 30, "the nodes to end")
    Path(folder, "seconds").write_text(str(since_strike(folder)))


def pause(pid, seconds):
    """Stops a process, as Ctrl-Z or a debugger does."""
    subprocess.run(["sh", "-c", f"kill -STOP {pid}; sleep {seconds}; kill -CONT {pid}"], check=True)


def read_with_a_break(folder, ctx):
    """Every row; in their midst it prints, and goes on when the driver has made a file."""
    batches = []
    for step, batch in enumerate(ctx.get_data_feed().batches(8)):
        batches.append(ids_in(batch).tolist())
        if step == 30:
            print("a line for the driver")
            Path(folder, "training").touch()
        while step == 30 and not Path(folder, "go on").exists():
            ctx._link.tick()  # As slow steps would.
            time.sleep(0.05)
    return [batches]


@driver_row("the driver pauses for longer than feed_timeout, and then for too long (limit 6 s)")
def paused(sc, folder):
    os.environ["TFOS_HEARTBEAT_TIMEOUT"] = "6"
    while_training(folder, lambda: (pause(os.getpid(), 3), Path(folder, "go on").touch()))
    report = TFCluster.run(sc, read_with_a_break, folder, 2).train(ids(sc, 999), 1, feed_timeout=2)
    assert_exact(report, 999, 8, 1)
    Path(folder, "training").unlink()
    while_training(folder, lambda: (pause(os.getpid(), 8), strike(folder)))
    with expect(folder, ClusterError, "The driver was paused", "TFOS_HEARTBEAT_TIMEOUT") as caught:
        TFCluster.run(sc, read_for_ever, folder, 2).train(endless(sc))
    assert "worker:" not in str(caught.value) and caught.value.retryable


class BlockedConsole(io.StringIO):
    """As a pipe that nobody reads for a while."""

    def __init__(self, seconds, then):
        super().__init__()
        self._seconds, self._then = seconds, then

    def write(self, text):
        time.sleep(self._seconds)
        self._seconds = 0
        self._then()
        return super().write(text)


@row("the driver's output is blocked for longer than a heartbeat may take")
def _(sc, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFOS_HEARTBEAT_TIMEOUT", "3")
        patch.setattr(sys, "stdout", console := BlockedConsole(5, Path(folder, "go on").touch))
        report = TFCluster.run(sc, read_with_a_break, folder, 1).train(ids(sc, 999), 1)
    assert_exact(report, 999, 8, 1)
    assert "a line for the driver" in console.getvalue()


def train_for_ever(sc, folder):
    TFCluster.run(sc, read_for_ever, folder, 2).train(endless(sc))


@row("kill -9 of the driver")
def _(sc, folder):
    with own_driver(folder, train_for_ever) as driver:
        leaks.wait_until(Path(folder, "training").exists, 120, "training to start")
        strike(folder)
        driver.kill()
        leaks.wait_until(lambda: not leaks.processes(), 30, "the nodes to end")
        Path(folder, "seconds").write_text(str(since_strike(folder)))


def own_executor():
    return next(parent for parent in psutil.Process().parents() if parent.name() == "java")


def two_executors(sc):
    """Their pids by their ids, once both take tasks."""

    def both():
        rows = through(ids(sc, 8, 8), lambda _: [own_executor().pid]).collect()
        pids = {int(np.ravel(row)[0]) for row in rows}
        return pids if len(pids) == 2 else None

    commands = {pid: psutil.Process(pid).cmdline() for pid in leaks.wait_until(both, 60, "two executors")}
    return {command[command.index("--executor-id") + 1]: pid for pid, command in commands.items()}


TWO_EXECUTORS = "local-cluster[2,1,1024]"


@driver_row("an executor that hosts a node is killed", TWO_EXECUTORS)
def executor_killed(sc, folder):
    executors = two_executors(sc)
    cluster = TFCluster.run(sc, read_for_ever, folder, 2)
    assert len({node["spark_executor"] for node in cluster.cluster_info}) == 2
    victim = executors[cluster.cluster_info[1]["spark_executor"]]
    while_training(folder, lambda: os.kill(victim, signal.SIGKILL))
    with expect(folder, WorkerDiedError, "worker:1", "executor"):
        cluster.train(endless(sc))
    assert not leaks.processes()
    programs.assert_healthy(sc)


@driver_row("an executor without a node is lost", TWO_EXECUTORS)
def still_exact(sc, folder):
    executors = two_executors(sc)
    cluster = TFCluster.run(sc, read_ids, {"batch_size": 500}, 1, queue_bytes=4096)
    [spare] = (pid for name, pid in executors.items() if name != cluster.cluster_info[0]["spark_executor"])

    def lose_executor(rows):
        for number, each in enumerate(rows):
            if number == 4000 and own_executor().pid == spare and first_time(f"{folder}/lost"):
                own_executor().kill()
            time.sleep(0.0002)
            yield each

    report = cluster.train(through(ids(sc, 40_000, 8), lose_executor), 1)
    assert_exact(report, 40_000, 500, 1)
    assert Path(folder, "lost").exists()
