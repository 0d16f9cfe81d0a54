"""A real Spark Connect server in another process. It runs from the full environment, as the client's is thin."""

import os
import subprocess
from pathlib import Path

import leaks
import programs
import pyspark_daemon
from standalone import free_port, stop

FOLDER = "TFOS_FEED_TEST_SERVER_FOLDER"  # Its working directory, with its "log" and "events".


def start(stack, folder, master="local-cluster[2,1,2048]", host="127.0.0.1", prefix=(), conf=None, **env):
    """Its URL."""
    port, file = free_port(), Path(folder, "log")
    Path(folder, "events").mkdir()
    settings = {
        "spark.connect.grpc.binding.address": host,
        "spark.connect.grpc.binding.port": port,
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.executor.memory": "2g",
        "spark.sql.shuffle.partitions": 2,
        "spark.sql.session.timeZone": "UTC",
        "spark.eventLog.enabled": "true",
        "spark.eventLog.compress": "false",
        "spark.eventLog.dir": f"file://{folder}/events",
        "spark.deploy.maxExecutorRetries": -1,
        **pyspark_daemon.SETTINGS,
        **(conf or {}),
    }
    flags = [part for name, value in settings.items() for part in ("--conf", f"{name}={value}")]
    main = ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    with open(file, "w") as output:
        server = subprocess.Popen(
            [*prefix, "spark-submit", "--master", master, *flags, *main],
            cwd=folder,
            env=programs.full_environment(**env),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    stack.callback(stop, server)
    leaks.wait_until(lambda: "server started" in file.read_text() or server.poll(), 90, "the server")
    assert server.poll() is None, file.read_text()[-4000:]
    return f"sc://{host}:{port}"


def events():
    """Spark's UI is made from these."""
    return b"".join(file.read_bytes() for file in Path(os.environ[FOLDER]).glob("events/**/events*"))


def log():
    return Path(os.environ[FOLDER], "log").read_bytes()
