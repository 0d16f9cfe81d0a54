"""Files, through the driver's own JVM and its credentials."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from tfos_feed._spark.classic import context
from tfos_feed._spark.engine import File, WholeFiles
from tfos_feed._spark.hadoop import HadoopStorage, literal

if TYPE_CHECKING:
    from pyspark import SparkContext
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import StructType

T = TypeVar("T")

_SPLIT_BYTES = 128 << 20


class ClassicStorage(HadoopStorage):
    def __init__(self, sc: SparkContext, session: SparkSession | None) -> None:
        settings, in_a_container = (
            partial(context.hadoop_settings, sc, session),
            context.settings_of(sc).driver_is_in_a_container,
        )
        super().__init__(context.jvm_of(sc), settings, sc._temp_dir, in_a_container)
        self._sc = sc

    @property
    def application_attempt(self) -> tuple[str, str] | None:
        attempt = self._sc._jsc.sc().applicationAttemptId()
        return (str(self._sc.applicationId), str(attempt.get())) if attempt.isDefined() else None


class BinaryFiles(WholeFiles):
    """`sc.binaryFiles` at any depth, under the session's settings."""

    def __init__(self, session: SparkSession, paths: list[str], total_bytes: int) -> None:
        from pyspark import RDD
        from pyspark.serializers import NoOpSerializer, PairDeserializer, UTF8Deserializer

        self._session, sc = session, session.sparkContext
        jvm, settings = context.jvm_of(sc), context.hadoop_settings(sc, session)
        escaped = map(jvm.org.apache.hadoop.util.StringUtils.escapeString, map(literal, paths))
        split_bytes = min(total_bytes // sc.defaultParallelism + 1, _SPLIT_BYTES)
        settings.set("mapreduce.input.fileinputformat.inputdir", ",".join(escaped))
        settings.set("mapreduce.input.fileinputformat.input.dir.recursive", "true")
        settings.set("mapreduce.input.fileinputformat.split.maxsize", str(split_bytes))
        names = (
            "org.apache.spark.input.StreamInputFormat",
            "java.lang.String",
            "org.apache.spark.input.PortableDataStream",
        )
        files = sc._jsc.newAPIHadoopRDD(settings, *map(jvm.java.lang.Class.forName, names))
        self._files: RDD[File] = RDD(files, sc, PairDeserializer(UTF8Deserializer(), NoOpSerializer()))

    def collect(self, function: Callable[[File], T]) -> list[T]:
        return self._files.map(function).collect()

    def frame(self, rows: Callable[[File], Iterable[list[Any]]], schema: StructType) -> DataFrame:
        return self._session.createDataFrame(self._files.flatMap(rows), schema, verifySchema=False)
