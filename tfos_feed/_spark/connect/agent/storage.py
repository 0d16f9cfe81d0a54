"""Spark's file systems, for the agent.

Spark Connect has no calls for files, and the server's JVM takes none from Python. So for anything but the local
disk, the agent starts a small JVM with the server's own class path, and so with its connectors and Hadoop's files.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import subprocess
import tempfile
import threading
from itertools import pairwise
from typing import TYPE_CHECKING

import psutil

from tfos_feed._spark.files import LOCAL_FS, LocalFiles, Storage
from tfos_feed._spark.hadoop import HadoopStorage
from tfos_feed._spark.settings import under

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject, JVMView

_JAR_SETTINGS = "spark.jars", "spark.repl.local.jars"


class ServerStorage:
    def __init__(self, server: psutil.Process) -> None:
        self._java, self._command = server.exe(), server.cmdline()
        flags = dict(pairwise(self._command))
        path = flags.get("-cp") or flags.get("-classpath") or os.environ.get("CLASSPATH", "")
        self._class_path = [entry for entry in path.split(os.pathsep) if entry]
        self._starting = threading.Lock()
        self._side_jvm: JVMView | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._scratch = ""
        self._defaults: dict[str, str] = {}
        self._latest: tuple[dict[str, str], JavaObject] | None = None  # A session's settings, and Hadoop's.

    def under(self, settings: dict[str, str]) -> Storage:
        """As a session with these settings sees it."""
        return _SessionStorage(self, settings)

    def found_on_the_class_path(self, name: str) -> str | None:
        return next(filter(os.path.isfile, (os.path.join(each, name) for each in self._class_path)), None)

    def hadoop(self, settings: dict[str, str]) -> Storage:
        with self._starting:
            self._side_jvm = self._side_jvm or self._start(settings)
            if self._latest is None or self._latest[0] != settings:
                self._latest = settings, self._hadoop_settings(self._side_jvm, settings)
            _, hadoop = self._latest
        return HadoopStorage(self._side_jvm, lambda: hadoop, self._scratch)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _start(self, settings: dict[str, str]) -> JVMView:
        from py4j.java_gateway import GatewayParameters, JavaGateway, launch_gateway

        added = [jar for name in _JAR_SETTINGS for jar in settings.get(name, "").split(",")]
        jars = [local for jar in added if os.path.isfile(local := re.sub("^(file|local):(//)?", "", jar))]
        py4j = (
            jar
            for entry in self._class_path
            for jar in glob.glob(f"{glob.escape(os.path.dirname(entry))}/py4j*.jar")
        )
        port, token, self._process = launch_gateway(
            jarpath=next(py4j, ""),
            classpath=os.pathsep.join([*self._class_path, *jars]),
            javaopts=[
                "-XX:TieredStopAtLevel=1",
                *(each for each in self._command if each.startswith(("-D", "--add-opens"))),
            ],
            java_path=self._java,
            die_on_exit=True,
            enable_auth=True,
            return_proc=True,
        )
        jvm = JavaGateway(gateway_parameters=GatewayParameters(port=port, auth_token=token)).jvm
        self._scratch = tempfile.mkdtemp(prefix="tfos_feed-")
        # Spark shows no client a setting with a secret, so those come from its file, as for any program on this host.
        if file := self.found_on_the_class_path("spark-defaults.conf"):
            properties = jvm.java.util.Properties()
            with contextlib.closing(jvm.java.io.FileReader(file)) as reader:
                properties.load(reader)
            self._defaults = {name: value.strip() for name, value in properties.items()}
        return jvm

    def _hadoop_settings(self, jvm: JVMView, settings: dict[str, str]) -> JavaObject:
        hadoop = jvm.org.apache.hadoop.conf.Configuration()
        for name, value in _for_hadoop({**self._defaults, **settings}).items():
            hadoop.set(name, value)
        return hadoop


def _for_hadoop(settings: dict[str, str]) -> dict[str, str]:
    own = {name: value for name, value in settings.items() if not name.startswith("spark.")}
    return under("spark.hadoop.", settings) | own


class _SessionStorage(Storage):
    """It needs the JVM only where Hadoop could have a say."""

    def __init__(self, server: ServerStorage, settings: dict[str, str]) -> None:
        super().__init__()
        self._server, self._settings = server, settings

    @property
    def default_fs(self) -> str:
        is_named = not {"fs.defaultFS", "fs.default.name"}.isdisjoint(_for_hadoop(self._settings))
        if is_named or self._server.found_on_the_class_path("core-site.xml"):
            return self._server.hadoop(self._settings).default_fs
        return LOCAL_FS

    def resolve(self, uri: str) -> tuple[LocalFiles, str]:
        has_a_scheme = re.match("[^/]*:", uri)
        if re.match("file:/(?!/[^/])", uri) or (uri and not has_a_scheme and self.default_fs == LOCAL_FS):
            return super().resolve(uri)
        return self._server.hadoop(self._settings).resolve(uri)

    def glob(self, patterns: str) -> list[str]:
        return self._server.hadoop(self._settings).glob(patterns)
