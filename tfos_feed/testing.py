"""For your own tests: a local Spark, and `map_fun` in the test's own process."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from tfos_feed._core import options as _options

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from tfos_feed._worker.context import Context

__all__ = ["local_spark", "run_in_process"]


@contextlib.contextmanager
def local_spark(cores: int = 2) -> Iterator[SparkSession]:
    """A local SparkSession whose workers use this Python, and can import what this process can.

    If a session is running already, that one is given, and is left running.
    """
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    _options.whole("cores", cores, 1)
    if SparkContext._active_spark_context is not None:
        yield SparkSession.builder.getOrCreate()
        return
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with tempfile.TemporaryDirectory(prefix="spark-warehouse-") as warehouse:
        builder = (
            SparkSession.builder.master(f"local[{cores}]")
            .appName("tfos_feed tests")
            .config("spark.ui.enabled", "false")
            .config("spark.ui.showConsoleProgress", "false")
            .config("spark.driver.host", "127.0.0.1")
            .config("spark.driver.bindAddress", "127.0.0.1")
            .config("spark.sql.shuffle.partitions", str(cores))
            .config("spark.sql.warehouse.dir", warehouse)
            .config("spark.executorEnv.PYTHONPATH", path)
        )
        with _environment({"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}):
            session = builder.getOrCreate()
        try:
            yield session
        finally:
            session.stop()


def run_in_process(
    map_fun: Callable[[Any, Context], Any], tf_args: Any, rows: Iterable[Any], num_epochs: int = 1
) -> Any:
    """Runs one worker in this thread, with no Spark and no subprocess, and returns what `map_fun` does.

    Its exceptions come up as they are, so `pytest --pdb` and `breakpoint()` work.
    """
    from tfos_feed._in_process import run

    return run(map_fun, tf_args, list(rows), _options.whole("num_epochs", num_epochs, 0))


@contextlib.contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
