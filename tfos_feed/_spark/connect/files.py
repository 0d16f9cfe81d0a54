"""The server's file systems: through the agent, and for tasks through Spark's reader of whole files."""

from __future__ import annotations

import contextlib
import functools
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote

from tfos_feed._spark.connect import agents, shipping
from tfos_feed._spark.engine import File, WholeFiles
from tfos_feed._spark.files import Entry, LocalFiles, Storage
from tfos_feed._spark.hadoop import literal
from tfos_feed._spark.settings import Settings
from tfos_feed._wire.file_client import PIECE

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.types import DataType, StructType

T = TypeVar("T")

_BATCH_ROWS = 256


class AgentFiles(LocalFiles):
    def __init__(self, session: SparkSession, settings: dict[str, str]) -> None:
        self._session, self._settings = session, settings

    def stat(self, path: str) -> Entry | None:
        return self._call("stat", path)

    def list(self, path: str) -> list[Entry]:
        return self._call("list", path)

    def make_folder(self, path: str) -> None:
        self._call("make_folder", path)

    def delete(self, path: str) -> None:
        self._call("delete", path)

    def rename(self, source: str, target: str) -> None:
        self._call("rename", source, target)

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[Callable[[Any], object]]:
        def write(data: Any) -> None:
            view = memoryview(data).cast("B")
            for start in range(0, len(view), PIECE):  # Spark limits the size of a request.
                link.agent.write(handle, bytes(view[start : start + PIECE]))

        with agents.using(self._session) as link:
            handle = link.agent.open_file(self._settings, path, True)
            try:
                yield write
            finally:
                link.agent.close_file(handle)

    def read(self, path: str) -> Iterator[bytes]:
        with agents.using(self._session) as link:
            handle = link.agent.open_file(self._settings, path, False)
            try:
                yield from iter(lambda: link.agent.read(handle), b"")
            finally:
                link.agent.close_file(handle)

    def _call(self, method: str, *paths: str) -> Any:
        with agents.using(self._session) as link:
            return link.agent.files(self._settings, method, *paths)


class AgentStorage(Storage):
    def __init__(self, session: SparkSession, settings: dict[str, str]) -> None:
        super().__init__(Settings(settings.get).driver_is_in_a_container)
        self._session, self._settings = session, settings

    @property
    def default_fs(self) -> str:
        return str(self._call("default_fs"))

    @property
    def working_dir(self) -> str:
        return str(self._call("working_dir"))

    def resolve(self, uri: str) -> tuple[LocalFiles, str]:
        return AgentFiles(self._session, self._settings), self._call("resolve", uri)

    def glob(self, patterns: str) -> list[str]:
        return list(self._call("glob", patterns))

    def _call(self, name: str, *arguments: str) -> Any:
        with agents.using(self._session) as link:
            return link.agent.storage(self._settings, name, *arguments)


class BinaryFiles(WholeFiles):
    def __init__(self, session: SparkSession, paths: list[str]) -> None:
        reader = session.read.format("binaryFile").option("recursiveFileLookup", True)
        # Spark would give a plan that is like a cached one those rows, whatever the files hold now.
        reader = reader.option("tfos_feed.load", secrets.token_hex(8))
        self._files = reader.load(list(map(literal, paths))).select("path", "content")

    def collect(self, function: Callable[[File], T]) -> list[T]:
        return shipping.collect(self._files, functools.partial(_for_each, function))

    def frame(self, rows: Callable[[File], Iterable[list[Any]]], schema: StructType) -> DataFrame:
        return self._files.mapInArrow(functools.partial(_as_arrow, rows, schema), schema)


def _for_each(function: Callable[[File], T], batches: Iterable[pa.RecordBatch]) -> Iterator[T]:
    for batch in batches:
        for path, content in zip(*batch.columns, strict=True):
            yield function((unquote(path.as_py()), content.as_py()))


def _as_arrow(
    rows_in: Callable[[File], Iterable[list[Any]]], schema: StructType, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    import pyarrow as pa

    wanted = pa.schema([(field.name, _arrow_type(field.dataType), field.nullable) for field in schema])
    rows = itertools.chain.from_iterable(_for_each(rows_in, batches))
    while some := list(itertools.islice(rows, _BATCH_ROWS)):
        columns = []
        for field, kind, values in zip(schema, wanted.types, zip(*some, strict=True), strict=True):
            has_vectors = "vector" in field.dataType.simpleString()
            columns.append(pa.array(map(field.dataType.toInternal, values) if has_vectors else values, kind))
        yield pa.record_batch(columns, schema=wanted)


def _arrow_type(kind: DataType) -> pa.DataType:
    import pyarrow as pa
    from pyspark.sql import types
    from pyspark.sql.pandas.types import to_arrow_type

    if isinstance(kind, types.ArrayType):
        return pa.list_(pa.field("element", _arrow_type(kind.elementType), kind.containsNull))
    # Spark's own function takes the time zone in another way from version to version.
    return pa.timestamp("us", "UTC") if isinstance(kind, types.TimestampType) else to_arrow_type(kind)
