"""Runs a function on the host of Spark's driver, with no job and no task slot.

Spark calls the `analyze` method of a table function there, to learn its columns. The request is no query: it is
in no page of Spark's UI and in no log, and it leaves nothing in the session.
"""

from __future__ import annotations

import base64
import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar, cast

from pyspark.sql.connect.dataframe import DataFrame
from pyspark.sql.connect.udtf import UserDefinedTableFunction
from pyspark.sql.types import NullType, StructType
from pyspark.sql.udtf import AnalyzeResult

if TYPE_CHECKING:
    from pyspark.sql import SparkSession
    from pyspark.sql.connect.session import SparkSession as ConnectSession

T = TypeVar("T")


def run(session: SparkSession, function: Callable[[], T]) -> T:
    """Its exception is raised here. Spark may call it more than once."""

    class Call:
        @staticmethod
        def analyze() -> AnalyzeResult:
            try:
                outcome: tuple[object, Exception | None] = function(), None
            except Exception as error:
                outcome = None, error
            text = base64.b64encode(pickle.dumps(outcome)).decode()
            return AnalyzeResult(StructType().add("outcome", NullType(), metadata={"pickle": text}))

        def eval(self) -> Iterator[tuple[()]]:
            yield from ()

    # To call the table function itself would take the thread's active session, which may be another one.
    plan = UserDefinedTableFunction(Call, None)._build_common_inline_user_defined_table_function()
    [column] = DataFrame(plan, cast("ConnectSession", session)).schema
    value, error = pickle.loads(base64.b64decode(column.metadata["pickle"]))
    if error:
        raise error
    return cast(T, value)
