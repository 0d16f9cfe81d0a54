import contextlib
import itertools
import json
import os

import faults
import numpy as np
import psutil
import pytest
import resuming
from leaks import wait_until
from programs import first_time, linear_model, read_ids, regression_rows

from tfos_feed import TFCluster, WorkerDiedError, WorkerError
from tfos_feed._driver import attempts


def train(args, ctx):
    """On the first attempt, worker 1 calls `args["fault"]` in epoch 3."""
    import keras

    feed = ctx.get_data_feed()
    with ctx.strategy().scope():
        model = linear_model(optimizer="adam")

    steps = itertools.count(1)

    def step(batch, logs):
        if ctx.attempt == 0 and ctx.rank == 1 and next(steps) == 2 * 4 + 2:
            args.get("fault", int)()

    callbacks = [ctx.checkpoint_callback(), keras.callbacks.LambdaCallback(on_train_batch_end=step)]
    model.fit(feed.dataset(8, shuffle=16, seed=1), epochs=feed.num_epochs, callbacks=callbacks, verbose=0)
    return model.get_weights()


def five_epochs(sc, folder, fault=int, **options):
    # An odd number of rows, so that the dealing differs from epoch to epoch.
    cluster = TFCluster.run(sc, train, {"fault": fault}, 2, checkpoint_dir=folder, **options)
    return cluster.train(sc.parallelize(regression_rows(61), 1), 5)


def assert_recovered(report, undisturbed):
    assert [(e.rows, e.complete) for e in report.epochs] == [(61, True)] * 5
    assert (report.restarts, report.resumed_from) == (1, 2)
    for weights in report.results:
        for a, b in zip(weights, undisturbed, strict=True):
            np.testing.assert_allclose(a, b, atol=1e-5, rtol=0)


def lose_an_executor(sc, folder):
    def kill_own_executor():
        for process in psutil.Process(driver).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):  # Spark's Python workers come and go.
                if "--executor-id" in process.cmdline() and process.cwd() == os.getcwd():
                    process.kill()
        faults.hang_in_python()  # TensorFlow catches the supervisor's SIGTERM, which would end a `pause`.

    driver = os.getpid()
    report = five_epochs(sc, f"{folder}/lost", kill_own_executor, max_restarts=1)
    assert_recovered(report, np.load(f"{folder}/undisturbed.npz").values())


@pytest.mark.slow
def test_a_killed_worker_and_a_lost_executor_end_with_the_weights_of_an_undisturbed_run(
    sc, viewfs, tmp_path, caplog
):
    uri, local = viewfs
    undisturbed = five_epochs(sc, f"{uri}/calm").results[0]
    errors = []
    report = five_epochs(sc, f"{uri}/killed", faults.kill_self, max_restarts=1, before_restart=errors.append)
    assert_recovered(report, undisturbed)
    assert [type(error) for error in errors] == [WorkerDiedError]
    assert (
        "Restart 1 of 1 in 1 s, from the checkpoint of epoch 2, after WorkerDiedError: worker:1"
        in caplog.text
    )
    kept = [name for name in sorted(os.listdir(local / "killed")) if not name.startswith(".")]
    assert kept == ["epoch-000003", "epoch-000004", "epoch-000005", "finished.json"]
    np.savez(tmp_path / "undisturbed.npz", *undisturbed)
    with faults.own_driver(tmp_path, lose_an_executor, faults.TWO_EXECUTORS) as driver:
        assert driver.wait(180) == 0, (tmp_path / "log").read_text()[-6000:]


def go_on_without_an_executor(sc, folder):
    def give_one_up(error):
        executor = min(sc._jsc.sc().getExecutorIds().mkString(",").split(","))
        assert sc._jsc.sc().killExecutor(executor)  # Spark asks for none in its place.
        wait_until(lambda: len(sc._jsc.sc().statusTracker().getExecutorInfos()) == 2, 60)

    attempts.EXECUTOR_SECONDS = 2  # This driver is the test's own.
    options = {"max_restarts": 1, "min_workers": 1, "before_restart": give_one_up}
    args = {
        "rows": 600,
        "kills": [300],
        "folder": folder,
        "options": {"shuffle": True},
        "every": {"every_steps": 3},
    }
    cluster = TFCluster.run(
        sc, resuming.count_rows, args, 2, checkpoint_dir=f"{folder}/checkpoints", **options
    )
    report = cluster.train(sc.range(600), 1)
    assert (
        [counts for counts, _ in report.results] == [[1] * 600]
        and report.restarts == 1
        and report.resumed_step
    )


@pytest.mark.slow
@pytest.mark.cold
def test_a_restart_goes_on_with_fewer_workers_when_an_executor_does_not_come_back(no_leaks, tmp_path):
    with faults.own_driver(tmp_path, go_on_without_an_executor, faults.TWO_EXECUTORS) as driver:
        assert driver.wait(180) == 0, (tmp_path / "log").read_text()[-6000:]
    assert "going on with 1 of 2 workers" in (tmp_path / "log").read_text()


def test_a_second_job_on_a_folder_is_refused_until_the_first_has_ended(sc, viewfs):
    def start():
        return TFCluster.run(sc, read_ids, {"batch_size": 4}, 1, checkpoint_dir=viewfs[0])

    with start() as first:
        with pytest.raises(ValueError, match="is in use by another job"):
            start()
        first.train(sc.range(9))
    assert start().train(sc.range(9)).finished and not os.listdir(viewfs[1])


def count_up(args, ctx):
    """A custom loop whose whole model is one counter of rows."""
    import tensorflow as tf

    feed, model, checkpoints = ctx.get_data_feed(), tf.Module(), ctx.checkpoint_callback()
    model.rows = tf.Variable(tf.zeros(args["size"]))
    for epoch in range(checkpoints.restore(model), feed.num_epochs):
        if epoch == 3 and first_time(args["crashed"]):
            raise RuntimeError("not a passing fault")
        for batch in feed.batches(4):
            model.rows.assign_add([len(batch)] * args["size"])
        checkpoints.save(epoch + 1)
    return model.rows.numpy().tolist()


@pytest.mark.slow
def test_submitting_again_resumes_but_never_silently_from_another_run(sc, tmp_path, caplog):
    folder = tmp_path / "checkpoints"

    def submit(size=1, **options):
        args = {"size": size, "crashed": str(tmp_path / "crashed")}
        return TFCluster.run(sc, count_up, args, 1, checkpoint_dir=folder, **options).train(
            sc.parallelize(range(10)), 5
        )

    with pytest.raises(WorkerError):
        submit()
    with pytest.raises(ValueError, match=r"other tf_args.*resume=True.*resume=False"):
        submit(size=2)
    with pytest.raises(WorkerError, match="from a different model"):
        submit(size=2, resume=True)
    assert json.loads((folder / "epoch-000003/manifest.json").read_text())["format"] == 3
    (folder / "epoch-000003/state.npz").write_bytes(b"damaged")
    report = submit()
    assert (report.results, report.resumed_from, len(report.epochs)) == ([[50]], 2, 3)
    assert "epoch-000003 is damaged" in caplog.text
    with pytest.raises(ValueError, match=r"has finished.*resume=True.*resume=False"):
        submit()
    fresh = submit(resume=False)
    assert (fresh.results, fresh.resumed_from, len(fresh.epochs)) == ([[50]], None, 5)


@pytest.mark.slow
def test_a_shape_error_is_tried_once(sc, tmp_path):
    def main(args, ctx):
        import tensorflow as tf

        (tmp_path / str(ctx.attempt)).touch()
        tf.zeros(2) + tf.zeros(3)

    with pytest.raises(WorkerError, match="Incompatible shapes") as caught:
        TFCluster.run(sc, main, None, 1, max_restarts=3).train(sc.parallelize([1]))
    assert os.listdir(tmp_path) == ["0"] and not caught.value.retryable


@pytest.mark.slow
def test_a_fault_that_never_passes_stops_at_max_restarts(sc, caplog):
    def main(args, ctx):
        raise ConnectionResetError(f"attempt {ctx.attempt}")

    with pytest.raises(WorkerError, match=r"(?s)attempt 2.*Earlier attempts.*attempt 0.*attempt 1") as caught:
        TFCluster.run(sc, main, None, 2, input_mode=TFCluster.InputMode.TENSORFLOW, max_restarts=2).shutdown()
    assert caught.value.retryable and caplog.text.count("at epoch 1, with no checkpoint") == 2
    assert all("\n" not in record.getMessage() for record in caplog.records) and "in main" in caplog.text


def test_a_cluster_that_has_scored_is_not_restarted_whatever_retry_on_says(sc):
    restarts = []
    policy = {"max_restarts": 1, "retry_on": lambda error: True, "before_restart": restarts.append}

    def main(args, ctx):
        feed = ctx.get_data_feed(train_mode=False)
        while rows := feed.next_batch(4):
            feed.batch_results([1 / row for row in rows])

    cluster = TFCluster.run(sc, main, None, 1, **policy)
    assert cluster.inference(sc.parallelize([2], 1)).collect() == [0.5]
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        cluster.train(sc.parallelize([0], 1))
    assert restarts == []


def test_retry_on_replaces_the_policy_and_the_report_counts_each_epoch_once(sc):
    def main(args, ctx):
        epochs = read_ids({"batch_size": 4}, ctx)
        assert ctx.attempt == 1
        return epochs

    cluster = TFCluster.run(
        sc, main, None, 2, max_restarts=1, retry_on=lambda e: isinstance(e.__cause__, AssertionError)
    )
    report = cluster.train(sc.parallelize(range(20)), 2)
    assert (report.restarts, [epoch.rows for epoch in report.epochs]) == (1, [20, 20])
