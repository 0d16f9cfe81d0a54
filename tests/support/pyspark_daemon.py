"""Spark's daemon, from which it forks its Python workers, with their imports done once and for all.

Spark runs pyspark from a zip without bytecode, and replaces a worker whenever a task fails or is cancelled. For jobs
as small as ours, those imports would be half the time. The examples and the cluster tests have Spark's own daemon.
"""

import gc
import importlib
import os
import sys

SETTINGS = {"spark.python.daemon.module": "pyspark_daemon"}
WITH_KERAS = "TFOS_FEED_TEST_DAEMON_WITH_KERAS"


def main():
    # Each task reads the index of every archive on the path anew.
    archives = [
        entry for entry in sys.path if os.path.basename(entry).startswith(("pyspark.zip", "spark-core"))
    ]
    for entry in archives:
        sys.path.remove(entry)
        sys.path_importer_cache.pop(entry, None)
    names = ["pandas", "pyarrow", "pyspark.worker", "pyspark.ml.linalg", "tfos_feed._feeder.training"]
    gc.disable()
    for name in [*names, "tensorflow.keras"] if os.environ.get(WITH_KERAS) else names:
        importlib.import_module(name)
    gc.freeze()  # A worker collects garbage after each task.
    gc.enable()
    importlib.import_module("pyspark.daemon").manager()


if __name__ == "__main__":
    main()
