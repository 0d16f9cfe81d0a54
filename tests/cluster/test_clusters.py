"""Real clusters. The functions that take `sc` run in a driver of their own."""

import contextlib
import os
import shutil
import socket
import time
from pathlib import Path

import faults
import leaks
import numpy as np
import programs
import psutil
import pytest
from programs import ROOT, assert_exact, first_time, read_ids, run, uneven
from standalone import Standalone, ip, namespaces

from tfos_feed import DataError, StartupError, TFCluster, WorkerDiedError, WorkerError, testing

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("no_leaks"), pytest.mark.timeout(400)]

MNIST = ROOT / "examples/mnist"


@pytest.fixture(scope="module")
def standalone(tmp_path_factory, scratch):
    with contextlib.ExitStack() as stack:
        yield Standalone(stack, tmp_path_factory.mktemp("standalone"), [("127.0.0.1", [])] * 3, cores=2)


def any_number_of_nodes(sc, folder):
    for nodes in (1, 3):
        cluster = TFCluster.run(sc, read_ids, {"batch_size": 16}, nodes, queue_bytes=1)
        assert_exact(cluster.train(uneven(sc, [0, 1, 7, 5000]), 2), 5008, 16, 2)


@pytest.mark.parametrize("master", ["local[1]", faults.TWO_EXECUTORS])
def test_fewer_and_more_nodes_than_executors_twice_on_one_context(tmp_path, master):
    with faults.own_driver(tmp_path, any_number_of_nodes, master) as driver:
        assert driver.wait(200) == 0, (tmp_path / "log").read_text()[-6000:]


def test_standalone_mnist_on_two_executors_of_one_core_with_a_ps(standalone, digits):
    flags = [
        "--py-files",
        MNIST / "mnist_data.py",
        MNIST / "mnist_spark.py",
        *digits,
        "--num_ps",
        1,
        "--model",
        "m",
    ]
    done = standalone.submit(*flags, conf={"spark.cores.max": 2, "spark.executor.cores": 1})
    assert "Accuracy on 100 held-out digits" in done.stdout and (standalone.folder / "m/model.keras").exists()
    assert "[worker:0] 29/29" in standalone.executor_logs()


def surroundings(args, ctx):
    return [os.environ.get(name) for name in ("TF_NUM_INTRAOP_THREADS", "FROM_SPARK", "CUDA_VISIBLE_DEVICES")]


def spread_and_sized(sc):
    cpus = len(os.sched_getaffinity(0))
    for nodes, load, threads in [(1, [1], min(cpus, 2)), (2, [1, 1], min(cpus // 2, 2)), (4, [2, 2], 1)]:
        cluster = TFCluster.run(sc, surroundings, None, nodes)
        executors = [node["spark_executor"] for node in cluster.cluster_info]
        assert sorted(map(executors.count, set(executors))) == load
        assert cluster.shutdown() == [[str(max(threads, 1)), "yes", None]] * nodes
    # Standalone Spark cannot run a Python driver in cluster mode, so only the setting is real here.
    sc._jsc.sc().conf().set("spark.submit.deployMode", "cluster")
    TFCluster.run(sc, surroundings, None, 1, checkpoint_dir="checkpoints").shutdown()


def test_standalone_executors_of_several_cores(standalone):
    conf = {"spark.cores.max": 4, "spark.executor.cores": 2, "spark.executorEnv.FROM_SPARK": "yes"}
    done = standalone.call(spread_and_sized, conf=conf)
    assert "on the driver's own disk" in done.stdout + done.stderr


def test_standalone_with_the_commands_of_the_docs(standalone, tmp_path):
    shutil.copytree(ROOT / "tfos_feed", tmp_path / "tfos_feed")
    source = """
        from pyspark import SparkContext
        from programs import assert_healthy

        assert_healthy(SparkContext())
    """
    programs.script(source, tmp_path, "train.py")
    commands = [text for text in programs.blocks("docs/deploying.md", "sh") if " train.py" in text]
    assert len(commands) == 2
    run(["bash", "-eu", "-c", "".join(commands)], tmp_path, MASTER=standalone.url)


def outlasts_the_idle_timeout(sc):
    cluster = TFCluster.run(sc, read_ids, {"batch_size": 8}, 2)
    time.sleep(8)  # Several times the idle timeout, with no task anywhere.
    assert_exact(cluster.train(sc.parallelize(range(99), 2), 1), 99, 8, 1)
    leaks.wait_until(lambda: len(sc._jsc.sc().statusTracker().getExecutorInfos()) == 1, 60, "their release")
    sc._jsc.sc().conf().set("spark.dynamicAllocation.cachedExecutorIdleTimeout", "1h")
    TFCluster.run(sc, surroundings, None, 1).shutdown()


def test_standalone_dynamic_allocation_keeps_an_executor_that_hosts_a_node(standalone):
    conf = {
        "enabled": "true",
        "shuffleTracking.enabled": "true",
        "executorIdleTimeout": "2s",
        "maxExecutors": 2,
    }
    conf = {f"spark.dynamicAllocation.{name}": value for name, value in conf.items()}
    done = standalone.call(outlasts_the_idle_timeout, conf={**conf, "spark.executor.cores": 1})
    assert "Unset spark.dynamicAllocation.cachedExecutorIdleTimeout" in done.stdout + done.stderr


def spreads_from_no_executor(sc):
    cluster = TFCluster.run(sc, surroundings, None, 2)
    assert len({node["spark_executor"] for node in cluster.cluster_info}) == 2
    cluster.shutdown()


def test_standalone_dynamic_allocation_is_asked_for_an_executor_for_each_node(standalone):
    conf = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    }
    standalone.call(spreads_from_no_executor, conf={**conf, "spark.executor.cores": 2})


def test_workers_reach_one_another_past_a_proxy_that_the_user_keeps(sc):
    def main(args, ctx):
        import tensorflow as tf

        strategy = ctx.strategy()
        return float(strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), None)), os.environ[
            "https_proxy"
        ]

    with socket.create_server(("127.0.0.1", 0)) as silent:
        proxy = f"http://127.0.0.1:{silent.getsockname()[1]}"
        cluster = TFCluster.run(sc, main, None, 2, env={"https_proxy": proxy, "no_proxy": "", "NO_PROXY": ""})
        assert cluster.shutdown(timeout=90) == [(2, proxy)] * 2


def test_three_keras_workers_match_one_process(sc):
    def main(batch_size, ctx):
        with ctx.strategy().scope():
            model = programs.linear_model()
        model.fit(ctx.get_data_feed().dataset(batch_size), epochs=2, shuffle=False, verbose=0)
        return np.concatenate([weights.ravel() for weights in model.get_weights()])

    rows = programs.regression_rows(240)
    report = TFCluster.run(sc, main, 4, 3, queue_bytes=1).train(sc.parallelize(rows, 1), 2)
    np.testing.assert_allclose(report.results, [testing.run_in_process(main, 12, rows, 2)] * 3, atol=1e-5)


# The default limits, which take too long for the fault table.


def test_workers_that_wait_for_one_another_do_not_sit_out_the_feed_timeout(sc, tmp_path):
    cluster = TFCluster.run(sc, faults.at_different_rates, str(tmp_path), 2, queue_bytes=1)
    with pytest.raises(DataError, match=r"(?s)waiting for one another.*different rates"):
        cluster.train(faults.endless(sc))


def test_a_worker_that_returns_from_under_a_compiled_step_is_let_go_and_named(sc):
    def main(args, ctx):
        import tensorflow as tf

        strategy = ctx.strategy()
        step = tf.function(
            lambda: strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), None), autograph=False
        )
        for number, _ in enumerate(ctx.get_data_feed().batches(8)):
            if number == 20 and not ctx.is_chief:
                return
            step()

    with pytest.raises(WorkerError, match="worker:1 returned early"):
        TFCluster.run(sc, main, None, 2).train(faults.endless(sc))


# Several hosts.


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, scratch):
    with contextlib.ExitStack() as stack:
        names, made = namespaces(stack, 3, tmp_path_factory.mktemp("private"))
        cluster = Standalone(stack, tmp_path_factory.mktemp("hosts"), made, cores=2)
        cluster.names = names
        yield cluster


ONE_EACH = {"spark.cores.max": 4, "spark.executor.cores": 2}
PORTS = {"TFOS_SERVER_PORT": "7000-7002", "TFOS_NODE_PORT": "7100-7102", "TENSORFLOW_PORT": "7200-7202"}


def gets_in(source, address):
    with socket.socket() as caller:
        caller.settimeout(1)
        caller.bind((source, 0))
        return caller.connect_ex(address) == 0


def keras_across_hosts(sc, folder):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        with ctx.strategy().scope():
            model = programs.linear_model()
        model.fit(feed.dataset(8), epochs=2, verbose=0)
        with ctx.output_dir(f"{folder}/model") as local:
            model.save(f"{local}/model.keras")
        ctx.report({})
        # The other worker's port, from this host's address in the cluster and from its other one.
        own = ctx.cluster_spec["worker"][ctx.rank].split(":")[0]
        other = ctx.cluster_spec["worker"][1 - ctx.rank].split(":")[0]
        assert gets_in(own, (other, 7200))
        assert not gets_in(own.replace(".1.", ".0."), (other.replace(".1.", ".0."), 7200))
        return model.get_weights()[0].tolist()

    cluster = TFCluster.run(sc, main, None, 2)
    assert sorted((node["addr"], node["port"]) for node in cluster.cluster_info) == [
        (("10.77.1.2", 7100), 7200),
        (("10.77.1.3", 7100), 7200),
    ]
    assert ("10.77.1.1", 7000) in leaks.ports()
    from_the_driver = []

    def on_report(node, values):
        """The driver's host has no node. It reaches a node's own port, and not TensorFlow's."""
        from_the_driver.append([gets_in("10.77.1.1", ("10.77.1.2", port)) for port in (7100, 7200)])

    rows = sc.parallelize(programs.regression_rows(99), 3)
    first, second = cluster.train(rows, 2, on_report=on_report).results
    assert from_the_driver == [[True, False]] * 2
    assert first == second and Path(folder, "model/model.keras").exists()


def speculation_is_exact(sc, folder):
    def straggle(index, rows):
        slow = index == 0 and first_time(f"{folder}/straggler")
        if index == 0 and not slow:
            Path(folder, "twin").touch()
        for number, row in enumerate(rows):
            if slow and number == 4000:
                leaks.wait_until(Path(folder, "twin").exists, 60)
            yield row

    rdd = sc.parallelize(range(40_000), 8).mapPartitionsWithIndex(straggle)
    assert_exact(
        TFCluster.run(sc, read_ids, {"batch_size": 500}, 2, queue_bytes=4096).train(rdd, 1), 40_000, 500, 1
    )
    assert Path(folder, "twin").exists()


def test_hosts_train_together_on_the_ports_that_were_chosen(hosts, tmp_path):
    hosts.call(keras_across_hosts, str(tmp_path), conf=ONE_EACH, **PORTS)


def test_hosts_keep_an_epoch_exact_under_speculation(hosts, tmp_path):
    speculation = {
        "spark.speculation": "true",
        "spark.speculation.quantile": 0.5,
        "spark.speculation.efficiency.enabled": "false",
    }
    hosts.call(speculation_is_exact, str(tmp_path), conf={**ONE_EACH, **speculation})


def blocked_ports_and_a_cut_link(sc, folder, names):
    for port, address in [(7000, "10.77.1.1"), (7100, "10.77.1.3"), (7200, "10.77.1.3")]:
        rule = ["to", address, "ipproto", "tcp", "dport", port, "prohibit"]
        ip("-n", names[1], "rule", "add", *rule)
        try:
            with pytest.raises(StartupError, match=f"{address}:{port}"):
                TFCluster.run(sc, read_ids, None, 2)
        finally:
            ip("-n", names[1], "rule", "delete", *rule)
    cluster = TFCluster.run(sc, faults.read_for_ever, folder, 2)
    [cut_off] = [node for node in cluster.cluster_info if node["host"] == "10.77.1.3"]
    faults.while_training(folder, lambda: ip("-n", names[0], "link", "set", "port12", "down"))
    try:
        with pytest.raises(WorkerDiedError, match=r"10\.77\.1\.3.*heartbeats"):
            cluster.train(faults.endless(sc))
        leaks.wait_until(lambda: not psutil.pid_exists(cut_off["pid"]), 30, "the cut-off node to end itself")
    finally:
        ip("-n", names[0], "link", "set", "port12", "up")


def test_hosts_with_a_blocked_port_or_a_cut_link_give_a_named_error(hosts, tmp_path):
    hosts.call(
        blocked_ports_and_a_cut_link,
        str(tmp_path),
        hosts.names,
        conf=ONE_EACH,
        TFOS_HEARTBEAT_TIMEOUT="8",
        **PORTS,
    )
