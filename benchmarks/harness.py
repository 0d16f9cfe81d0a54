"""Gives the fault benchmarks the tests' own fault table and leak check."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Ahead of this folder, which has a faults.py too.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/support"))

import faults
import leaks
import programs
import resuming

__all__ = ["faults", "leaks", "programs", "resuming", "spark_and_leak_check"]


@contextlib.contextmanager
def spark_and_leak_check() -> Iterator[tuple[Any, Any]]:
    from pyspark import SparkConf, SparkContext

    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(SPARK_LOCAL_DIRS=scratch, PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
        conf = SparkConf().set("spark.ui.enabled", "false").set("spark.ui.showConsoleProgress", "false")
        with SparkContext("local[2,2]", conf=conf.setExecutorEnv("PYTHONPATH", sys.path[0])) as sc:
            sc.setLogLevel("OFF")
            programs.assert_healthy(sc)
            yield sc, leaks.Check(scratch)
