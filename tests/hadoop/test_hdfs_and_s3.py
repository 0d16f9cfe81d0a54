"""Storage that fails. The functions that take `spark` run in a driver of their own."""

import os
import threading
from pathlib import Path

import leaks
import pytest
from servers import BUCKET, S3

from tfos_feed import TFCluster, WorkerError, dfutil
from tfos_feed._spark.engines import engine_for

pytestmark = [pytest.mark.hadoop, pytest.mark.timeout(400)]


def publish(spark, uri, text, folder=None, fault=None):
    """`fault` runs on the driver, when the first piece of the upload has arrived."""

    def main(args, ctx):
        def tick():
            Path(folder, "uploading").touch()
            leaks.wait_until(Path(folder, "go on").exists, 60)

        if folder:
            ctx._link.tick = tick
        with ctx.output_dir(uri) as local:
            os.mkdir(f"{local}/export")
            for name in ("export/a", "export/b", "weights"):
                Path(local, name).write_text(text * (9 << 20 if folder else 1))

    def disturb():
        leaks.wait_until(Path(folder, "uploading").exists, 60)
        fault()
        Path(folder, "go on").touch()

    if fault:
        threading.Thread(target=disturb).start()
    TFCluster.run(spark, main, None, 1).shutdown()


def read_back(spark, uri):
    def main(args, ctx):
        return "".join(
            Path(ctx.input_path(f"{uri}/{name}")).read_text() for name in ("export/a", "export/b", "weights")
        )

    return TFCluster.run(spark, main, None, 1).shutdown()[0]


def round_trip(spark, uri):
    dfutil.saveAsTFRecords(spark.range(99, numPartitions=3), uri)
    assert sorted(row.id for row in dfutil.loadTFRecords(spark, uri).collect()) == list(range(99))


def meets_safe_mode(spark, folder):
    hadoop, uri = spark._jvm.org.apache.hadoop, "hdfs:///safe/model"
    files, action = hadoop.fs.FileSystem.get(spark._jsc.hadoopConfiguration()), hadoop.fs.SafeModeAction
    round_trip(spark, "hdfs:///safe/records")
    publish(spark, uri, "0")
    publish(spark, uri, "1")
    try:
        with pytest.raises(WorkerError, match=r"safe/model.*Name node is in safe mode"):
            publish(spark, uri, "2", folder, lambda: files.setSafeMode(action.ENTER))
        with pytest.raises(
            WorkerError, match=r"Cannot write to hdfs:///safe/model.*Name node is in safe mode"
        ):
            publish(spark, uri, "3")
        assert read_back(spark, uri) == "111"
    finally:
        files.setSafeMode(action.LEAVE)


def test_hdfs_in_safe_mode_is_named_and_the_old_model_is_whole(hadoop, tmp_path):
    hadoop.call(tmp_path, meets_safe_mode, "local")


def meets_a_stopped_server(spark, folder):
    server, uri = S3(), f"s3a://{BUCKET}/model"
    # Only the session knows this server, so settings that ignored it would reach the other one.
    spark.conf.set("fs.s3a.endpoint", server.url)
    try:
        round_trip(spark, f"s3a://{BUCKET}/records")
        publish(spark, uri, "0")
        publish(spark, uri, "1")
        whole = dict.fromkeys(["export/a", "export/b", "weights"], b"1")
        assert server.content("model") == whole
        files, root = engine_for(spark).storage.resolve(f"s3a://{BUCKET}/")
        with pytest.raises(OSError, match="cannot delete"):  # S3A only returns false.
            files.delete(root)
        with pytest.raises(WorkerError, match=rf"{uri}.*Connection refused"):
            publish(spark, uri, "2", folder, server.stop)
        server.start()
        assert server.content("model") == whole and read_back(spark, uri) == "111"
    finally:
        server.stop()


def test_an_s3_server_that_stops_in_mid_upload_is_named_and_the_old_model_is_whole(hadoop, tmp_path):
    hadoop.call(tmp_path, meets_a_stopped_server, "local", {"spark.executor.extraClassPath": hadoop.for_s3})
