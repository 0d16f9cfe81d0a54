"""What is particular to Spark Connect. The fault table and the exactness tests have the same mark, where they are."""

import base64
import contextlib
import os
import pickle
import shutil
import threading
import time
from datetime import date, datetime
from pathlib import Path

import connect_server
import faults
import leaks
import numpy as np
import psutil
import pytest
from programs import CONNECT_URL, assert_exact, first_time, ids, read_ids
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row, SparkSession

from tfos_feed import ClusterError, DataError, StartupError, TFCluster, TFParallel, dfutil
from tfos_feed._spark.connect import link
from tfos_feed._spark.connect.results import plain

pytestmark = pytest.mark.connect


def agents():
    return [process for process, _, command in leaks.marked() if "connect.agent.main" in command]


def test_rows_for_next_batch_are_sparks_own(spark):
    def main(args, ctx):
        return ctx.get_data_feed().next_batch(9)

    frame = spark.sql(
        "SELECT 1 AS `a.b`, array('x') AS c, map(2, 'y') AS m, date'2020-01-02' AS d, NULL AS n"
    )
    with TFCluster.run(spark, main, None, 1) as cluster:
        cluster.train(frame, 1)
        assert cluster.shutdown() == [frame.collect()]


def test_inference_gives_a_dataframe_in_order_that_outlasts_the_cluster(spark):
    def main(args, ctx):
        feed, rows = ctx.get_data_feed(train_mode=False), 0
        for batch in feed.batches(50, columns="id"):
            feed.batch_results([(n, np.float32([n, 0.5]), {"odd": "yes" if n % 2 else None}) for n in batch])
            rows += len(batch)
        return rows

    with TFCluster.run(spark, main, None, 2) as cluster:
        scored, nothing = (cluster.inference(ids(spark, rows, 3)) for rows in (1000, 0))
        assert sum(cluster.shutdown()) == 1000
    assert scored.dtypes == [("result", "struct<_1:bigint,_2:array<double>,_3:struct<odd:string>>")]
    assert [row.result for row in scored.collect()] == [
        (n, [n, 0.5], Row(odd="yes" if n % 2 else None)) for n in range(1000)
    ]
    assert nothing.count() == 0


def test_results_of_no_one_type_are_a_data_error(spark):
    def main(args, ctx):
        feed = ctx.get_data_feed(train_mode=False)
        for batch in feed.batches(50, columns="id"):
            feed.batch_results([n if n < 2 else "text" for n in batch])

    with TFCluster.run(spark, main, None, 1) as cluster:
        for partitions in 1, 2:
            with pytest.raises(DataError, match="no one type"):
                cluster.inference(ids(spark, 4, partitions))


@pytest.mark.parametrize(
    "results",
    [
        [Row("id", "id")(1, 2)],
        [date(2020, 1, 1), datetime(2020, 1, 1, 5)],
        [("a",), (b"b",)],
        [1.5, True],
        [np.float32([1.5]), np.array([True])],
    ],
)
def test_results_that_a_column_would_change_are_a_data_error(results):
    with pytest.raises(DataError, match="no one type"):
        plain(results, {})


def test_numpys_times_and_numbers_of_two_kinds_keep_their_values():
    results = [(np.datetime64("2020-01-01T05", "ns"), 1), (None, np.float32(0.5))]
    assert plain(results, {}) == [{"_1": datetime(2020, 1, 1, 5), "_2": 1}, {"_1": None, "_2": 0.5}]


def test_any_session_can_have_a_cluster_which_takes_no_other_ones_rows(spark):
    other = SparkSession.builder.remote(os.environ[CONNECT_URL]).create()
    with contextlib.closing(other.client):
        cluster = TFCluster.run(other, read_ids, {"batch_size": 4}, 1)
        with pytest.raises(ValueError, match="belongs to another session"):
            cluster.train(ids(spark, 9))
        assert_exact(cluster.train(ids(other, 9).repartition(2), 1), 9, 4, 1)
    assert SparkSession.active() is spark


def test_columns_go_by_name_when_a_view_has_been_replaced(spark):
    def main(args, ctx):
        return {name: values.tolist() for name, values in next(ctx.get_data_feed().batches(9)).items()}

    spark.sql("SELECT 1 AS x, 2 AS y").createTempView("replaced")
    frame = spark.table("replaced")
    assert frame.columns == ["x", "y"]
    spark.sql("SELECT 2 AS y, 1 AS x").createOrReplaceTempView("replaced")
    assert TFCluster.run(spark, main, None, 1).train(frame, 1).results == [{"x": [1], "y": [2]}]
    spark.catalog.dropTempView("replaced")


def test_tfrecords_that_were_written_anew_do_not_come_from_an_earlier_loads_cache(spark, tmp_path):
    dfutil.saveAsTFRecords(ids(spark, 10), place := tmp_path / "records")
    cached = dfutil.loadTFRecords(spark, place).cache()
    assert cached.count() == 10
    shutil.rmtree(place)
    dfutil.saveAsTFRecords(ids(spark, 20), place)
    assert dfutil.loadTFRecords(spark, place).count() == 20
    cached.unpersist()


def test_a_session_does_not_expire_while_workers_need_no_job(no_leaks, tmp_path, monkeypatch):
    monkeypatch.setenv("TFOS_HEARTBEAT_TIMEOUT", "4")
    manager = "spark.connect.session.manager"
    conf = {f"{manager}.defaultSessionTimeout": "4s", f"{manager}.maintenanceInterval": "1s"}
    with contextlib.ExitStack() as stack:
        session = SparkSession.builder.remote(
            connect_server.start(stack, tmp_path, "local[1]", conf=conf)
        ).create()
        stack.callback(session.stop)
        TFCluster.run(session, lambda *_: time.sleep(8), None, 1).shutdown()
        assert session.range(3).count() == 3


def test_what_needs_an_rdd_or_a_jvm_names_the_way_without(spark):
    with pytest.raises(ValueError, match="Leave driver_ps_nodes out"):
        TFCluster.run(spark, read_ids, None, 2, num_ps=1, driver_ps_nodes=True)
    cluster = TFCluster.run(spark, read_ids, {"batch_size": 4}, 1)
    with pytest.raises(TypeError, match=r"no RDDs.*createDataFrame"):
        cluster.train([1, 2])
    with pytest.raises(TypeError, match="A stream cannot be fed over Spark Connect"):
        cluster.train(spark.readStream.format("rate").load())
    assert_exact(cluster.train(ids(spark, 9), 1), 9, 4, 1)


def test_a_version_that_differs_is_a_startup_error(spark, monkeypatch):
    monkeypatch.setattr(link, "VERSION", "0.0.1")
    with pytest.raises(StartupError, match=r"server on .* has tfos_feed version .* the client has 0\.0\.1"):
        TFCluster.run(spark, read_ids, None, 1)


def test_parallel_workers_run(spark):
    assert TFParallel.run(spark, lambda args, ctx: ctx.worker_num, None, 2) == [0, 1]


@pytest.mark.parametrize("place", ["local", "viewfs"])
def test_files_and_restarts_are_on_the_servers_file_systems(spark, viewfs, tmp_path, place):
    uri, local = (
        viewfs
        if place == "viewfs"
        else ("relative/place", Path(os.environ[connect_server.FOLDER], "relative/place"))
    )
    content = os.urandom(20 << 20)

    def main(args, ctx):
        with ctx.output_dir(uri) as folder:
            Path(folder, "weights").write_bytes(content)
        if first_time(tmp_path / "killed"):
            faults.kill_self()
        return Path(ctx.input_path(f"{uri}/weights")).read_bytes() == content, ctx.attempt, ctx.working_dir

    results = TFCluster.run(spark, main, None, 1, max_restarts=1).shutdown()
    assert results == [(True, 1, os.environ[connect_server.FOLDER])]
    assert (local / "weights").read_bytes() == content
    assert [name for name in os.listdir(local) if not name.endswith(".crc")] == ["weights"]


def test_tfrecords_come_back_from_any_path_and_through_a_glob(spark, viewfs, tmp_path):
    rows = [(1, [0.5], "ü", b"\xff\0", Vectors.dense(1, 2)), (None, [], None, b"", None)]
    frame = spark.createDataFrame(rows, ["a", "b", "c", "d", "v"])
    for place in viewfs[0], f"{tmp_path}/r[1], {{x}} %20":
        dfutil.saveAsTFRecords(frame, place, compression="gzip")
        loaded = dfutil.loadTFRecords(spark, place, schema=frame.schema)
        assert sorted(map(tuple, loaded.collect()), key=lambda row: row[0] or 2) == rows
    assert dfutil.loadTFRecords(spark, f"{tmp_path}/r*/part-*").dtypes[2:4] == [
        ("c", "string"),
        ("d", "binary"),
    ]
    (tmp_path / "table.csv").write_text("first,second\n1,2\n")
    with pytest.raises(DataError, match=r"table\.csv.*not a TFRecord file"):
        dfutil.loadTFRecords(spark, tmp_path / "table.csv")


def test_the_session_is_the_users_and_another_ones_query_is_not_starved(spark, tmp_path):
    def main(args, ctx):
        for step, batch in enumerate(ctx.get_data_feed().batches(100, columns="id")):
            if step == 20:
                (tmp_path / "training").touch()
                leaks.wait_until((tmp_path / "counted").exists, 60)
            yield batch.tolist()

    def count_in_another_session():
        leaks.wait_until((tmp_path / "training").exists, 60)
        other = SparkSession.builder.remote(os.environ[CONNECT_URL]).create()
        if len(other.range(5).collect()) == 5:
            (tmp_path / "counted").touch()
        other.client.close()

    def state():
        return spark.conf.getAll, spark.catalog.listTables(), spark.getTags()

    before, frame = state(), ids(spark, 80_000, 4).repartition(5)
    threading.Thread(target=count_in_another_session).start()
    cluster = TFCluster.run(spark, lambda args, ctx: [list(main(args, ctx))], None, 1, queue_bytes=4096)
    assert_exact(cluster.train(frame, 1), 80_000, 100, 1)
    assert state() == before and not frame.is_cached and not frame.storageLevel.useDisk


def stop_in_mid_epoch(spark, folder):
    cluster = TFCluster.run(spark, faults.read_for_ever, folder, 2)
    coordinator = cluster._attempts.coordinator
    Path(folder, "keys").write_bytes(pickle.dumps([coordinator.key, coordinator.port.lifeline.key]))
    faults.while_training(folder, spark.stop)
    with pytest.raises(Exception, match=r"(?i)stopped|closed|cancel"):
        cluster.train(faults.endless(spark))


def test_no_key_is_in_a_plan_or_a_log_and_nothing_outlasts_spark_stop(spark, tmp_path):
    """The server logs the whole plan of a query whose session ends."""
    from google.protobuf.text_encoding import CEscape

    before = len(connect_server.log())
    with faults.own_driver(tmp_path, stop_in_mid_epoch) as driver:
        assert driver.wait(100) == 0, (tmp_path / "log").read_text()[-6000:]
    written = connect_server.log()[before:] + connect_server.events()
    for key in pickle.loads((tmp_path / "keys").read_bytes()):
        as_java = CEscape(key, False)
        for octal, letter in zip(["007", "010", "013", "014"], "abvf", strict=True):
            as_java = as_java.replace(f"\\{octal}", f"\\{letter}")
        forms = key, key.hex().encode(), base64.b64encode(key), as_java.encode()
        assert not any(form in written for form in forms)


def test_a_lost_agent_is_named_at_once(spark, tmp_path):
    faults.while_training(str(tmp_path), lambda: [agent.kill() for agent in agents()])
    with pytest.raises(ClusterError, match="connection to the Spark Connect server") as caught:
        TFCluster.run(spark, faults.read_for_ever, str(tmp_path), 2).train(faults.endless(spark))
    assert caught.value.retryable and faults.since_strike(tmp_path) < 15


def stay_warm(spark, folder):
    def interpreter(args, ctx):
        return psutil.Process().parent().ppid()

    first, second = (
        set(TFCluster.run(spark, interpreter, None, 2, keep_warm=300).shutdown()) for _ in range(2)
    )
    assert first == second
    Path(folder, "warm").touch()
    leaks.wait_until(Path(folder, "stop").exists, 60)
    spark.stop()
    time.sleep(60)


@pytest.mark.parametrize("ending", ["spark.stop()", "kill -9"])
def test_a_warm_interpreter_serves_again_and_ends_with_its_client(spark, tmp_path, no_leaks, ending):
    with faults.own_driver(tmp_path, stay_warm) as driver:
        leaks.wait_until(lambda: (tmp_path / "warm").exists() or driver.poll(), 100)
        assert any("warm" in each for each in leaks.processes()), (tmp_path / "log").read_text()[-6000:]
        driver.kill() if ending == "kill -9" else (tmp_path / "stop").touch()
        no_leaks.assert_nothing_left(15)
