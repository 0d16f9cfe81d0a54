"""A client that no executor can reach, and that can reach only the server's own port.

laptop --10.77.0.0-- server --10.77.1.0-- two hosts with an executor each
"""

import contextlib
import os
import sys
from pathlib import Path

import connect_server
import programs
import pytest
from standalone import Standalone, ip, namespaces

pytestmark = [pytest.mark.connect, pytest.mark.timeout(900)]

FAR_TESTS = [
    "test_every_row_once_and_equal_steps and two",
    "test_validation_is_fed_once",
    "test_the_rest_of_an_epoch and shuffled and not cached",
    "test_the_cause_comes_first and (mid-epoch or segfaults or Ctrl-C or without and shutdown or kill and driver)",
    "test_files_and_restarts and local",
    "test_no_key_is_in_a_plan",
    "test_a_lost_agent",
    "test_a_warm_interpreter",
    "test_the_tutorial",
]


def test_a_client_that_executors_cannot_reach(tmp_path_factory, no_leaks):
    folder = tmp_path_factory.mktemp("far")
    with contextlib.ExitStack() as stack:
        names, ((_, laptop), *cluster) = namespaces(stack, 4, tmp_path_factory.mktemp("private"))
        ip("-n", names[0], "address", "flush", "dev", "eth1")
        for name in names[2:]:
            ip("-n", name, "address", "flush", "dev", "eth0")
        master, (address, prefix) = Standalone(stack, folder, cluster, cores=1).url, cluster[0]
        settings = {"spark.driver.host": address, "spark.executor.cores": 1, "spark.cores.max": 2}
        url = connect_server.start(
            stack, folder, master, "10.77.0.2", prefix, settings, SPARK_LOCAL_IP=address
        )
        # Nothing tells the cluster of this client's death but its silence.
        environment = {connect_server.FOLDER: str(folder), "TFOS_HEARTBEAT_TIMEOUT": "10"}
        chosen = os.environ.get("FAR_TESTS") or " or ".join(f"({each})" for each in FAR_TESTS)
        options = [
            "--connect",
            url,
            "-m",
            "connect",
            "-k",
            chosen,
            "--basetemp",
            folder / "tests",
            "--log-level=DEBUG",
            "-rfEP",
            "--tb=short",
            "--timeout=150",
            "-x",
        ]
        done = programs.run(
            [*laptop, sys.executable, "-m", "pytest", *options], programs.ROOT, timeout=800, **environment
        )
    print(done.stdout[-200:])
    assert "reached through Spark" in done.stdout and "reached directly" not in done.stdout
    assert "10.77.1.3" in Path(folder, "log").read_text() and "10.77.1.4" in Path(folder, "log").read_text()
