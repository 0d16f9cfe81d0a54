"""Chooses the engine for what the user has given."""

import contextlib
from typing import TYPE_CHECKING, cast

from tfos_feed._spark.classic.engine import ClassicEngine
from tfos_feed._spark.engine import Engine
from tfos_feed._spark.files import Storage

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


def engine_for(sc: object) -> Engine:
    """`sc` is a SparkContext or a SparkSession."""
    if type(sc).__module__.startswith("pyspark.sql.connect"):
        from tfos_feed._spark.connect.engine import ConnectEngine

        return ConnectEngine(cast("SparkSession", sc))
    return ClassicEngine(sc)


def engine_of(dataset: "DataFrame") -> Engine:
    """For what a pipeline stage has been given."""
    kind = type(dataset)
    if hasattr(kind, "sparkSession"):
        return engine_for(dataset.sparkSession)
    if kind.__module__.startswith("pandas"):
        what = "a pandas DataFrame. Convert it with spark.createDataFrame(frame)."
    elif hasattr(kind, "to_spark"):
        what = f"a {kind.__name__}. Convert it with frame.to_spark()."
    else:
        what = f"a {kind.__name__}."
    raise TypeError(f"A stage takes a Spark DataFrame, and this is {what}")


def active_engine() -> Engine | None:
    from pyspark.errors import PySparkRuntimeError
    from pyspark.sql import SparkSession
    from pyspark.sql.utils import is_remote

    if is_remote():
        with contextlib.suppress(PySparkRuntimeError):
            return engine_for(SparkSession.active())
        return None
    from pyspark import SparkContext

    return ClassicEngine(SparkContext._active_spark_context) if SparkContext._active_spark_context else None


def active_storage() -> Storage:
    """Spark's file systems if a session or a context is running, and otherwise the local disk."""
    engine = active_engine()
    return engine.storage if engine else Storage()
