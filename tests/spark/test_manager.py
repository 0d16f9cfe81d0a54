"""`ctx.mgr` and `TFManager`: `multiprocessing` Managers, whose queues a program may use itself."""

import multiprocessing
import pickle
import queue
import signal
import time
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.managers import BaseManager, BaseProxy

import pytest
from leaks import wait_until

from tfos_feed import ClusterError, DataError, TFCluster, TFManager, testing
from tfos_feed._wire import rpc


def read_queue(name, ctx):
    rows, source = [], ctx.mgr.get_queue(name)
    while (row := source.get()) is not None:
        rows.append(row)
        source.task_done()
    source.task_done()
    with pytest.raises(ValueError, match="too many times"):
        source.task_done()
    with pytest.raises(queue.Empty):
        source.get(timeout=0.01)
    assert source.empty() and isinstance(ctx.mgr, BaseManager) and isinstance(source, BaseProxy)
    return rows


@pytest.mark.parametrize("name", ["input", "mine"])
def test_every_row_once_from_the_queue_itself_and_then_none(sc, name):
    with TFCluster.run(sc, read_queue, name, 2, queues=["input", "mine"]) as cluster:
        report = cluster.train(sc.range(1001, numSlices=3), 2, qname=name)
    assert sorted(row for rows in cluster.shutdown() for row in rows) == sorted([*range(1001)] * 2)
    assert [(epoch.rows, epoch.complete) for epoch in report.epochs] == [(1001, True)] * 2


def test_the_queue_makes_no_call_for_each_row(no_leaks, monkeypatch):
    calls, call = [], rpc.Manager._call
    monkeypatch.setattr(
        rpc.Manager, "_call", lambda self, request: (calls.append(request[1]), call(self, request))[1]
    )
    assert testing.run_in_process(read_queue, "input", range(50_000)) == list(range(50_000))
    assert 0 < len([name for name in calls if name not in ("beat", "status")]) < 100


def test_a_get_that_times_out_loses_no_row(sc):
    def main(args, ctx):
        source, rows, empty = ctx.mgr.get_queue("input"), [], 0
        while not rows or rows[-1] is not None:
            try:
                rows.append(source.get(timeout=0.05))
            except queue.Empty:
                empty += 1
        return rows, empty

    with TFCluster.run(sc, main, None, 1) as cluster:
        cluster.train(sc.range(5, numSlices=1).map(lambda n: (time.sleep(0.2), n)[1]), 1)
    [(rows, empty)] = cluster.shutdown()
    assert rows == [0, 1, 2, 3, 4, None] and empty


def test_a_row_that_is_none_is_not_taken_for_the_end(no_leaks):
    with pytest.raises(DataError, match="A row is None"):
        testing.run_in_process(read_queue, "input", [1, None, 2])


def test_results_may_be_put_on_the_output_queue(sc):
    def main(args, ctx):
        reused = [0]
        for row in iter(ctx.mgr.get_queue("input").get, None):
            reused[0] = row * 2
            ctx.mgr.get_queue("output").put(reused)

    with TFCluster.run(sc, main, None, 2) as cluster:
        assert cluster.inference(sc.range(500, numSlices=2)).collect() == [[2 * n] for n in range(500)]


def test_a_queue_that_is_not_fed_is_the_programs_own(no_leaks):
    def main(args, ctx):
        own = ctx.mgr.get_queue("output")
        with pytest.raises(queue.Empty):
            own.get(timeout=0.01)
        pickle.loads(pickle.dumps(own)).put("from a copy")
        return own.get(), [batch.tolist() for batch in ctx.get_data_feed().batches(4)]

    assert testing.run_in_process(main, None, range(3)) == ("from a copy", [[0, 1, 2]])


def test_a_poll_takes_no_rows_from_batches_and_the_start_method_is_the_programs(sc, tmp_path):
    def main(args, ctx):
        multiprocessing.set_start_method("spawn")
        own, rows = ctx.mgr.get_queue("input"), []
        with pytest.raises(queue.Empty):
            own.get(timeout=0.01)
        (tmp_path / "polled").touch()
        for batch in ctx.get_data_feed().batches(4):
            rows += batch.tolist()
            with pytest.raises(queue.Empty):
                own.get_nowait()
        return rows

    cluster = TFCluster.run(sc, main, None, 1)
    wait_until((tmp_path / "polled").exists, 60)
    assert cluster.train(sc.range(99, numSlices=1)).results == [list(range(99))]


def test_a_queue_that_was_never_fed_ends_at_shutdown(sc):
    assert TFCluster.run(sc, read_queue, "input", 1).shutdown() == [[]]


def test_a_get_that_was_abandoned_swallows_no_item(no_leaks):
    with TFManager.start(b"key", ["q"]) as manager:
        items = manager.get_queue("q")
        child = multiprocessing.get_context("spawn").Process(target=items.get)
        served = manager._server.id_to_obj["NamedQueueq"][0]
        child.start()
        wait_until(lambda: served.not_empty._waiters, 60)
        child.kill()
        assert child.join() is None and child.exitcode == -signal.SIGKILL
        items.put(7)
        assert items.get(timeout=10) == 7


@pytest.mark.parametrize("asks_for_the_end", [True, False])
def test_join_waits_for_the_task_done_of_every_row(no_leaks, asks_for_the_end):
    def main(args, ctx):
        source = ctx.mgr.get_queue("input")
        with ThreadPoolExecutor(1) as thread:
            joined = thread.submit(source.join)
            for _ in range(2 * 99):
                source.get()
                assert not (futures.wait([joined], 0.001).done or source.full())
                source.task_done()
            if asks_for_the_end:
                assert source.get() is None
                source.task_done()
            joined.result(10)
        return [name for name in vars(queue.Queue) if name[0] != "_" and not hasattr(source, name)]

    assert testing.run_in_process(main, None, range(99), 2) in ([], ["shutdown"])


def read_in_a_child(read, told):
    try:
        told.put(read())
    except ClusterError as error:
        told.put(str(error))


def test_a_child_process_is_told_that_it_cannot_read_sparks_rows(sc):
    def main(args, ctx):
        feed, source, told = ctx.get_data_feed(), ctx.mgr.get_queue("input"), ctx.mgr.get_queue("output")
        rows = feed.next_batch(2)
        copy = pickle.loads(pickle.dumps(source))
        for read in (
            source.get,
            copy.get,
            source.join,
            lambda: feed.next_batch(1),
            lambda: next(feed.batches(1)),
        ):
            multiprocessing.get_context("fork").Process(target=read_in_a_child, args=(read, told)).start()
            assert "only in the process that runs map_fun" in told.get(timeout=20)
        return rows + feed.next_batch(7)

    assert TFCluster.run(sc, main, None, 1).train(sc.range(9, numSlices=1), 1).results == [list(range(9))]


def test_join_returns_when_next_batch_has_had_exactly_all_rows(no_leaks):
    def main(args, ctx):
        rows = ctx.get_data_feed().next_batch(32)
        ctx.mgr.get_queue("input").join()
        return rows

    assert testing.run_in_process(main, None, range(32)) == list(range(32))
