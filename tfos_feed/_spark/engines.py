"""Chooses the engine for what the user has given."""

from typing import TYPE_CHECKING

from tfos_feed._spark.classic.engine import ClassicEngine
from tfos_feed._spark.engine import Engine
from tfos_feed._spark.files import Storage

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def engine_for(sc: object) -> Engine:
    """`sc` is a SparkContext or a SparkSession."""
    if type(sc).__module__.startswith("pyspark.sql.connect"):
        raise TypeError(
            "A Spark Connect session is not supported: the nodes have to reach the driver's own process, and "
            "Connect has no SparkContext. Set spark.api.mode to classic, and build the session without .remote(), "
            "--remote or SPARK_REMOTE."
        )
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
    from pyspark import SparkContext

    return ClassicEngine(SparkContext._active_spark_context) if SparkContext._active_spark_context else None


def active_storage() -> Storage:
    """Spark's file systems if a context is running, and otherwise the local disk."""
    engine = active_engine()
    return engine.storage if engine else Storage()
