"""Programs in the shapes that TensorFlowOnSpark's users have, with only the import changed."""

import argparse
import json
import os
import queue
import re
import socket
import sys
import time
import urllib.error
import urllib.request
from types import SimpleNamespace

import leaks
import psutil
import pytest
from programs import linear_model, regression_rows
from standalone import free_port

from tfos_feed import (
    DataError,
    StartupError,
    TFCluster,
    TFManager,
    TFNode,
    TFParallel,
    WorkerError,
    compat,
    pipeline,
    util,
)


@pytest.mark.slow
def test_a_keras_2_program_with_a_generator_and_the_stock_strategy(sc, tmp_path, monkeypatch):
    pytest.importorskip("tf_keras")

    def main_fun(args, ctx):
        import tensorflow as tf

        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        tf_feed = TFNode.DataFeed(ctx.mgr, False)

        def rows():
            while not tf_feed.should_stop():
                yield from tf_feed.next_batch(1)

        options = tf.data.Options()
        compat.disable_auto_shard(options)
        shapes = tf.TensorSpec([3]), tf.TensorSpec([1])
        dataset = (
            tf.data.Dataset.from_generator(rows, output_signature=shapes).batch(16).with_options(options)
        )
        with strategy.scope():
            model = tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=(3,))])
            model.compile(tf.keras.optimizers.SGD(0.1), "mse")
        history = model.fit(dataset, epochs=args.epochs, steps_per_epoch=10, verbose=0)
        compat.export_saved_model(model, args.export_dir, ctx.job_name == "chief")
        tf_feed.terminate()
        return ctx.job_name, history.history["loss"][-1]

    import tensorflow.keras  # noqa: F401  This process stays with Keras 3.

    monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
    args = argparse.Namespace(epochs=3, export_dir=str(tmp_path))
    cluster = TFCluster.run(
        sc, main_fun, args, 2, num_ps=0, input_mode=TFCluster.InputMode.SPARK, master_node="chief"
    )
    cluster.train(sc.parallelize(regression_rows(400), 4), args.epochs)
    jobs, losses = zip(*cluster.shutdown(), strict=True)
    assert jobs == ("chief", "worker") and max(losses) < 0.1
    assert (tmp_path / "saved_model.pb").exists()


def stock_strategy(args, ctx):
    import tensorflow as tf

    with tf.distribute.MultiWorkerMirroredStrategy().scope():
        model = linear_model()
    model.fit(tf.zeros((8, 3)), tf.zeros(8))


def estimator(args, ctx):
    import tensorflow as tf

    return tf.estimator


@pytest.mark.slow
@pytest.mark.parametrize(
    ("main", "nodes"),
    [(stock_strategy, 2), (estimator, 1)],
)
def test_what_tensorflow_has_removed_names_its_replacement(sc, main, nodes):
    with pytest.raises(WorkerError, match=r"ctx\.strategy\(\)"):
        TFCluster.run(sc, main, None, nodes, input_mode=TFCluster.InputMode.TENSORFLOW).shutdown()


def test_input_mapping_custom_queues_and_a_list_as_argv(spark):
    def main_fun(argv, ctx):
        feed = ctx.get_data_feed(qname_in="mine", input_mapping={"b": "second", "a": "first"})
        fed = feed.next_batch(2)
        for item in [(5, 6), None]:
            ctx.mgr.get_queue("mine").put(item)
        return sys.argv, fed, feed.next_batch(9), feed.done_feeding

    cluster = TFCluster.run(spark, main_fun, ["program", "--flag"], 1, queues=["input", "mine", "output"])
    cluster.train(spark.createDataFrame([(1, 2), (3, 4)], "a int, b int").coalesce(1), 1, qname="mine")
    own = {"first": [5], "second": [6]}
    assert cluster.shutdown() == [(["program", "--flag"], {"first": [1, 3], "second": [2, 4]}, own, True)]


def test_a_list_of_other_things_than_strings_is_no_argv(sc):
    cluster = TFCluster.run(
        sc, lambda args, ctx: (args, sys.argv), [0.1, "adam"], 1, input_mode=TFCluster.InputMode.TENSORFLOW
    )
    assert cluster.shutdown() == [([0.1, "adam"], ["-c"])]


def test_feeding_a_queue_that_nobody_reads_is_an_error(sc):
    cluster = TFCluster.run(
        sc, lambda args, ctx: ctx.get_data_feed().next_batch(1), None, 1, queues=["input", "other"]
    )
    with pytest.raises(DataError, match="reads the queue 'input', and the driver is feeding 'other'"):
        cluster.train(sc.parallelize([1]), qname="other")


@pytest.mark.parametrize("on_driver", [False, True])
def test_roles_each_have_a_valid_tf_config_and_only_workers_are_fed(sc, tmp_path, on_driver):
    def main_fun(args, ctx):
        from leaks import wait_until

        config = json.loads(os.environ["TF_CONFIG"])
        (tmp_path / f"{ctx.executor_id} {ctx.job_name}").write_text(
            json.dumps([config, ctx.rank, ctx.num_workers])
        )
        wait_until(lambda: len(os.listdir(tmp_path)) == 4 and ctx.rank is not None, 600)
        return len(list(ctx.get_data_feed().batches(1)))

    cluster = TFCluster.run(
        sc, main_fun, None, 4, 1, master_node="master", eval_node=True, driver_ps_nodes=on_driver
    )
    assert cluster.train(sc.parallelize(range(6))).results == [3, 3]
    assert psutil.pid_exists(cluster.cluster_info[2]["pid"])  # The evaluator runs until shutdown.
    cluster.shutdown()
    assert sorted(os.listdir(tmp_path)) == ["0 ps", "1 master", "2 evaluator", "3 worker"]
    configs, ranks, workers = zip(
        *(json.loads(file.read_text()) for file in sorted(tmp_path.iterdir())), strict=True
    )
    assert (
        [config["task"]["type"] for config in configs]
        == ["ps", "chief", "evaluator", "worker"]
        == list(configs[0]["cluster"])
    )
    assert ranks == (None, 0, None, 1) and set(workers) == {2}


def test_the_error_of_a_node_that_does_not_train_surfaces(sc):
    cluster = TFCluster.run(
        sc, lambda args, ctx: 1 / 0 if ctx.job_name == "ps" else ctx.get_data_feed().num_epochs, None, 2, 1
    )
    with pytest.raises(WorkerError, match="ps:0 raised ZeroDivisionError"):
        cluster._wait(lambda now: False)


@pytest.mark.slow
def test_parameter_server_training(sc):
    def main_fun(args, ctx):
        import tensorflow as tf

        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if not ctx.is_chief:
            tf.distribute.Server(
                resolver.cluster_spec(), ctx.job_name, ctx.task_index, protocol="grpc"
            ).join()
        strategy = tf.distribute.ParameterServerStrategy(resolver)
        with strategy.scope():
            weight = tf.Variable(0.0)

        def step():
            weight.assign_sub(0.1 * 2 * (weight - 3))

        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        train = tf.function(lambda: strategy.run(step), autograph=False)
        for _ in range(50):
            coordinator.schedule(train)
        coordinator.join()
        return float(weight.numpy()), weight.device

    cluster = TFCluster.run(
        sc, main_fun, None, 3, 1, input_mode=TFCluster.InputMode.TENSORFLOW, master_node="chief"
    )
    with pytest.raises(ValueError, match="read their own data"):
        cluster.train(sc.parallelize([1]))
    (weight, device), served = cluster.shutdown()
    assert weight == pytest.approx(3, abs=1e-3) and "/job:ps" in device and served is None


@pytest.mark.slow
def test_tensorboard_answers_and_has_the_feeds_scalars(sc, tmp_path):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    port = free_port()
    options = {"tensorboard": True, "log_dir": tmp_path, "env": {"TENSORBOARD_PORT": str(port)}}
    cluster = TFCluster.run(
        sc, lambda args, ctx: len(list(ctx.get_data_feed().batches(2))), None, 1, **options
    )
    url, opener = cluster.tensorboard_url(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert (secret := re.fullmatch(rf"http://127\.0\.0\.1:{port}/([0-9a-f]{{32}})/", url))
    with opener.open(url) as page:
        assert b"TensorBoard" in page.read()
    for path in "", "data/runs":
        with pytest.raises(urllib.error.HTTPError, match="404"):
            opener.open(f"http://127.0.0.1:{port}/{path}")
    assert not [command for *_, command in leaks.marked() if secret[1] in command]
    slow = sc.parallelize(range(10)).map(lambda number: time.sleep(0.2) or number)
    assert "The bottleneck was Spark" in str(cluster.train(slow))
    scalars = accumulator.EventAccumulator(str(tmp_path / "tfos_feed")).Reload()
    assert set(scalars.Tags()["scalars"]) == {
        "feed/rows_per_second",
        "feed/queue_depth_rows",
        "feed/time_waited_for_data",
    }
    assert scalars.Scalars("feed/rows_per_second")[-1].value > 0


@pytest.mark.slow
def test_an_evaluator_gets_its_grace(sc, tmp_path):
    def main_fun(args, ctx):
        if ctx.job_name == "evaluator":
            leaks.wait_until((tmp_path / "shutting down").exists, 60)
            time.sleep(2)  # A last evaluation.
            (tmp_path / "evaluated").touch()

    cluster = TFCluster.run(sc, main_fun, None, 2, eval_node=True)
    (tmp_path / "shutting down").touch()
    cluster.shutdown(grace_secs=60)
    assert (tmp_path / "evaluated").exists()


def test_the_coordinator_listens_where_it_is_told_to(sc, monkeypatch):
    def main_fun(args, ctx):
        ctx.get_data_feed().next_round()
        return ctx.absolute_path("a")

    port = free_port()
    monkeypatch.setenv("TFOS_SERVER_HOST", "127.0.0.2")
    monkeypatch.setenv("TFOS_SERVER_PORT", str(port))
    cluster = TFCluster.run(sc, main_fun, None, 1)
    assert ("127.0.0.2", port) in leaks.ports()
    assert cluster.shutdown() == [f"file://{os.getcwd()}/a"]


def test_results_for_items_of_ones_own_go_to_the_named_queue(no_leaks):
    manager = TFManager.start(b"key", ["in", "out"])
    manager.get_queue("in").put(1)
    feed = TFNode.DataFeed(manager, False, qname_in="in", qname_out="out")
    feed.batch_results([2 * row for row in feed.next_batch(1)])
    assert manager.get_queue("out").get() == 2
    manager.shutdown()


def test_an_export_fn_is_refused_with_what_to_use_instead():
    with pytest.raises(ValueError, match=r"export_fn.*compat\.export_saved_model"):
        pipeline.TFEstimator(print, {}, export_fn=print)


def test_the_port_is_kept_until_it_is_released(sc):
    def main_fun(args, ctx):
        address = ctx.tmp_socket.getsockname()
        with pytest.raises(OSError):
            socket.create_server(address)
        TFNode.release_port(ctx)
        socket.create_server(address).close()
        return ctx.cluster_spec == {"worker": [f"{address[0]}:{address[1]}"]}

    assert TFCluster.run(sc, main_fun, None, 1, release_port=False).shutdown() == [True]


@pytest.mark.slow
def test_independent_workers(sc):
    def main_fun(args, ctx):
        util.single_node_env(0)
        return (
            args["n"] * ctx.worker_num,
            ctx.num_workers,
            os.environ.get("TF_CONFIG"),
            os.environ["CUDA_VISIBLE_DEVICES"],
        )

    assert TFParallel.run(sc, main_fun, {"n": 2}, 2) == [(0, 2, None, ""), (2, 2, None, "")]
    assert [result[:2] for result in TFParallel.run(sc, main_fun, {"n": 1}, 3, use_barrier=False)] == [
        (0, 3),
        (1, 3),
        (2, 3),
    ]
    with pytest.raises(WorkerError, match="worker:2 raised"):
        TFParallel.run(sc, lambda args, ctx: 1 / (2 - ctx.task_index), {}, 3, use_barrier=False)
    with pytest.raises(StartupError, match="Spark has 2"):
        TFParallel.run(sc, main_fun, {}, 3)


def test_a_manager_of_ones_own(no_leaks):
    manager = TFManager.start(b"key", ["input", "output"])
    other = TFManager.connect(manager.address, b"key")
    for item in [1, 2, 3, None]:
        other.get_queue("input").put(item)
    feed = TFNode.DataFeed(manager)
    assert (feed.next_batch(2), feed.done_feeding, feed.next_batch(2), feed.should_stop()) == (
        [1, 2],
        False,
        [3],
        True,
    )
    other.get_queue("input").join()
    feed.batch_results(["a"])
    other.set("state", 7)
    assert (other.get_queue("output").get(), manager.get("state"), manager.get_queue("absent")) == (
        "a",
        7,
        None,
    )
    with pytest.raises(queue.Empty):
        other.get_queue("output").get(timeout=0.01)
    other.shutdown()
    manager.shutdown()


def test_hdfs_path(monkeypatch):
    monkeypatch.setenv("LOGNAME", "me")
    local, remote = (
        SimpleNamespace(defaultFS=fs, working_dir="/home/me") for fs in ("file://", "hdfs://nn:8020")
    )
    paths = ["a", "/a", "gs://b/a"]
    assert [TFNode.hdfs_path(local, path) for path in paths] == ["file:///home/me/a", "file:///a", "gs://b/a"]
    assert [TFNode.hdfs_path(remote, path) for path in paths] == [
        "hdfs://nn:8020/user/me/a",
        "hdfs://nn:8020/a",
        "gs://b/a",
    ]


def test_importing_the_package_is_light(tmp_path):
    from programs import python

    source = "import sys; from tfos_feed import TFCluster, TFNode, compat\n"
    source += "print({'tensorflow', 'pandas'} & set(sys.modules))"
    assert python("-c", source, cwd=tmp_path).stdout.strip() == "set()"
