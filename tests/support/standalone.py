"""A real standalone Spark from the installed pyspark: on this host, or on hosts that are network namespaces."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import leaks
import programs
import psutil
import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def stop(daemon):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(daemon.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        os.killpg(daemon.pid, signal.SIGKILL)
    daemon.wait()


class Standalone:
    """`hosts` has an address and a command prefix for the master's host, and then for each worker's."""

    def __init__(self, stack, folder, hosts, cores):
        self.folder, self.hosts, self._stack = Path(folder), hosts, stack
        port = free_port()
        self.url = f"spark://{hosts[0][0]}:{port}"
        self._start(0, "master.Master", "--port", port)
        self._wait_for_log(0, "ALIVE")
        for number in range(1, len(hosts)):
            work = self.folder / f"work-{number}"
            self._start(
                number, "worker.Worker", "--cores", cores, "--memory", "2g", "--work-dir", work, self.url
            )
        for number in range(1, len(hosts)):
            self._wait_for_log(number, "Successfully registered")

    def _start(self, number, name, *arguments):
        address, prefix = self.hosts[number]
        command = [
            *prefix,
            programs.full_python().with_name("spark-class"),
            f"org.apache.spark.deploy.{name}",
            "--host",
            address,
            "--webui-port",
            0,
            *arguments,
        ]
        with open(self.folder / f"daemon-{number}.log", "w") as log:
            environment = programs.full_environment(SPARK_LOCAL_IP=address, SPARK_DAEMON_MEMORY="512m")
            daemon = subprocess.Popen(
                list(map(str, command)), env=environment, stdout=log, stderr=log, start_new_session=True
            )
        self._stack.callback(stop, daemon)

    def _wait_for_log(self, number, text):
        leaks.wait_until(lambda: text in (self.folder / f"daemon-{number}.log").read_text(), 90, text)

    def submit(self, *arguments, conf=None, **options):
        address, prefix = self.hosts[0]
        settings = {
            "spark.ui.enabled": "false",
            "spark.executor.memory": "512m",
            "spark.driver.host": address,
            **(conf or {}),
        }
        flags = [part for name, value in settings.items() for part in ("--conf", f"{name}={value}")]
        command = [*prefix, "spark-submit", "--master", self.url, *flags, *arguments]
        return programs.run(command, self.folder, SPARK_LOCAL_IP=address, **options)

    def call(self, function, *arguments, **options):
        """Runs `function(sc, *arguments)` under spark-submit."""
        source = f"""
            from pyspark import SparkContext
            from {function.__module__} import {function.__name__}

            with SparkContext() as sc:
                sc.setLogLevel("WARN")
                {function.__name__}(sc, *{arguments!r})
        """
        return self.submit(programs.script(source, self.folder), **options)

    def executor_logs(self):
        return "".join(path.read_text(errors="replace") for path in self.folder.glob("work-*/*/*/stderr"))


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True)


def namespaces(stack, count, private):
    """Hosts on two networks, 10.77.1.0 for Spark and 10.77.0.0 beside it, with no way out.

    Each has a name that resolves to loopback, and its own /dev/shm and `private` folder.
    """
    names = [f"tfos-{secrets.token_hex(3)}-{number}" for number in range(count)]
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("network namespaces need the ip and unshare commands")
    for name in names:
        try:
            ip("netns", "add", name)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a network namespace: {error.stderr.decode().strip()}")
        stack.callback(ip, "netns", "delete", name)
        ip("-n", name, "link", "set", "lo", "up")
    for net in (0, 1):
        ip("-n", names[0], "link", "add", f"eth{net}", "type", "bridge")
        for number, name in enumerate(names):
            if number:
                port = f"port{net}{number}"
                ip(
                    "-n",
                    names[0],
                    "link",
                    "add",
                    port,
                    "type",
                    "veth",
                    "peer",
                    "name",
                    f"eth{net}",
                    "netns",
                    name,
                )
                ip("-n", names[0], "link", "set", port, "master", f"eth{net}", "up")
            ip("-n", name, "address", "add", f"10.77.{net}.{number + 1}/24", "dev", f"eth{net}")
            ip("-n", name, "link", "set", f"eth{net}", "up")
    own = f'hostname localhost && mount -t tmpfs none /dev/shm && mount -t tmpfs none {private} && exec "$@"'
    enter = [
        "unshare",
        "--uts",
        "env",
        f"TMPDIR={private}",
        f"SPARK_LOCAL_DIRS={private}",
        "sh",
        "-c",
        own,
        "sh",
    ]
    return names, [
        (f"10.77.1.{n + 1}", ["ip", "netns", "exec", name, *enter]) for n, name in enumerate(names)
    ]
