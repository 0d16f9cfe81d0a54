"""A DataFrame and its feeder, planned as an RDD of the JVM that can be run again and again."""

import contextlib
from collections.abc import Callable
from typing import Any

_SETTING = "spark.sql.execution.arrow.maxBytesPerBatch"  # From Spark 4 on.
# Spark doubles its buffers, and a batch runs over by a row, so this is a little less than a power of two.
_BATCH_BYTES = 1950 << 10
_COLUMNS = 8  # Each column of a batch has a fixed cost, so for every so many a batch gets those bytes again.


def planned(frame: Any, feeder: Callable[..., Any], columns: int) -> Any:
    from py4j.protocol import Py4JError

    rdd = frame.mapInArrow(feeder, "none int")._jdf.rdd()
    session, nbytes = frame.sparkSession, _BATCH_BYTES * -(-columns // _COLUMNS)
    if session.conf.isModifiable(_SETTING) and session.conf.get(_SETTING, None) is None:
        with contextlib.suppress(Py4JError):  # Spark's insides have changed, and its own batches will do.
            return rdd if _has_python(frame) else _in_batches_of(nbytes, rdd, session)
    return rdd


def _has_python(frame: Any) -> bool:
    """The user's own functions would get the smaller batches too."""
    udf = _class(frame.sparkSession, "catalyst.trees.TreePattern").PYTHON_UDF()
    return bool(frame._jdf.queryExecution().analyzed().containsPattern(udf))


def _in_batches_of(nbytes: int, rdd: Any, session: Any) -> Any:
    """Small batches stay in the processor's cache. Only this RDD gets the setting, and no other query."""
    settings = session._jsparkSession.sessionState().conf().clone()
    settings.setConfString(_SETTING, str(min(nbytes, settings.arrowMaxBytesPerBatch())))
    rows = rdd.dependencies().head().rdd().sqlRDD()
    return _class(session, "execution.SQLExecutionRDD")(rows, settings)


def _class(session: Any, name: str) -> Any:
    """In one call to the JVM, and not one for each dot."""
    return getattr(session._jvm, f"org.apache.spark.sql.{name}")
