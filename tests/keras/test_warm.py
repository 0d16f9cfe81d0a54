"""`keep_warm`: a worker that is forked from a warm interpreter is as good as a fresh one, and leaves as little."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import faults
import leaks
import psutil
import pytest
from programs import linear_model

from tfos_feed import TFCluster, WorkerDiedError
from tfos_feed._wire.transport import Channel, LinkError
from tfos_feed.ml import KerasRegressor
from tfos_feed.pipeline import TFModel

pytestmark = pytest.mark.slow


def interpreter():
    """In a worker: the pid of the warm interpreter that it comes from, or None."""
    grandparent = psutil.Process().parent().parent()
    return grandparent.pid if grandparent.name() == "tfos_feed-warm" else None


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_each_warm_worker_is_a_fresh_process_with_random_numbers_of_its_own(sc):
    def main(args, ctx):
        import random

        sys.stdout.reconfigure(encoding="utf-8")
        was_imported = "keras" in sys.modules
        import keras
        import numpy as np
        import tensorflow as tf

        numbers = [
            random.random(),
            np.random.rand(),
            float(tf.random.uniform([])),
            float(keras.random.uniform([])),
        ]
        seen = (
            was_imported,
            keras.config.floatx(),
            os.environ.get("LEFT"),
            json.loads(os.environ["TF_CONFIG"])["task"],
        )
        keras.utils.set_random_seed(0)
        keras.config.set_floatx("float64")
        os.environ["LEFT"] = "behind"
        return interpreter(), seen, numbers

    results = [each for _ in range(2) for each in TFCluster.run(sc, main, None, 2, keep_warm=60).shutdown()]
    sources, seen, numbers = zip(*results, strict=True)
    assert len(set(sources)) == 1 and None not in sources
    assert list(seen) == [(True, "float32", None, {"type": "worker", "index": rank}) for rank in (0, 1, 0, 1)]
    assert [len(set(drawn)) for drawn in zip(*numbers, strict=True)] == [4] * 4


def test_a_warm_fit_gives_the_cold_ones_result_to_the_last_digit(spark):
    def build():
        import keras

        layers = [
            keras.Input((1,)),
            keras.layers.Dense(8, "relu"),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential(layers)
        model.compile("adam", "mse")
        return model

    frame = spark.range(100).selectExpr("array(id / 100) AS features", "sin(id) AS label")
    estimator = KerasRegressor(build, numWorkers=2, epochs=2, batchSize=8, seed=1)
    warm = estimator.fit(frame)
    assert estimator.setClusterOptions({"keep_warm": 0}).fit(frame).history == warm.history


def test_no_worker_gets_a_stale_interpreter_and_an_idle_one_ends(sc, tmp_path):
    def main(args, ctx):
        return interpreter(), sys.modules["sitecustomize"].VERSION, os.environ["MINE"]

    def run(mine="a", seconds=60):
        env = {"PYTHONPATH": str(tmp_path), "MINE": mine}
        return TFCluster.run(sc, main, None, 1, env=env, keep_warm=seconds).shutdown()[0]

    (tmp_path / "sitecustomize.py").write_text("VERSION = 1")
    first = run()
    assert run() == first and first[0]
    (tmp_path / "sitecustomize.py").write_text("VERSION = 22")
    second = run(seconds=3)
    assert second[0] and second[1] == 22 and has_ended(first[0])
    assert not has_ended(second[0])
    third = run("b", seconds=0.1)
    assert third[0] not in (None, second[0]) and third[2] == "b"
    leaks.wait_until(lambda: has_ended(second[0]) and has_ended(third[0]), 5, "the idle interpreters to end")


def test_scoring_between_two_fits_costs_the_second_no_new_interpreter(spark, tmp_path):
    def interpreters():
        return TFCluster.run(spark, lambda *_: interpreter(), None, 2, keep_warm=60).shutdown()

    before = interpreters()
    linear_model(1).save(tmp_path / "model.keras")
    stage = TFModel({"export_dir": tmp_path / "model.keras", "input_mapping": {"id": "x"}})
    assert len(stage.transform(spark.range(0, 40, 1, 20)).collect()) == 40
    assert {*before, *interpreters()} == {before[0]}


def test_only_the_cluster_gets_in_at_a_warm_interpreter(sc):
    [pid] = TFCluster.run(sc, lambda *_: interpreter(), None, 1, keep_warm=60).shutdown()
    [address] = [each.laddr for each in psutil.Process(pid).net_connections("all")]
    with pytest.raises(LinkError):
        Channel.connect(address.replace("@", "\0"), b"another application's key", 5)
    assert not psutil.Process(pid).children()
    assert TFCluster.run(sc, lambda *_: interpreter(), None, 1, keep_warm=60).shutdown() == [pid]


def test_a_restart_is_warm_and_a_killed_warden_takes_its_worker_along(sc):
    def main(args, ctx):
        if ctx.attempt == 0:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(600)
        return interpreter()

    errors = []
    cluster = TFCluster.run(sc, main, None, 1, keep_warm=60, max_restarts=1, before_restart=errors.append)
    assert cluster.shutdown()[0]
    assert [type(error) for error in errors] == [WorkerDiedError] and "SIGKILL" in str(errors[0])


def test_a_warm_worker_holds_and_releases_tensorflows_port(sc):
    def main(args, ctx):
        address = ctx.tmp_socket.getsockname()
        ctx.release_port()

        def is_free():
            with socket.socket() as probe:
                return probe.connect_ex(address) != 0

        leaks.wait_until(is_free, 1, "the port")
        with ctx.strategy().scope():
            linear_model()
        return bool(interpreter())

    assert TFCluster.run(sc, main, None, 2, keep_warm=60, release_port=False).shutdown() == [True, True]


def stop_the_session(sc, folder):
    TFCluster.run(sc, lambda *_: None, None, 1, keep_warm=300).shutdown()
    assert leaks.warm_interpreters()
    sc.stop()
    leaks.wait_until(lambda: not leaks.warm_interpreters(), 5, "the interpreter to end")
    Path(folder, "ended").touch()


def test_nothing_is_left_behind_once_the_session_has_stopped(no_leaks, tmp_path):
    with faults.own_driver(tmp_path, stop_the_session) as driver:
        assert driver.wait(120) == 0, (tmp_path / "log").read_text()
    assert (tmp_path / "ended").exists()
