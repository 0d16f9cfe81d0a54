"""How values and functions get to tasks, and results come back."""

from __future__ import annotations

import functools
import hashlib
import pickle
import secrets
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pyspark import cloudpickle

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame, SparkSession

T = TypeVar("T")

_secrets: weakref.WeakKeyDictionary[SparkSession, tuple[str, bytes]] = weakref.WeakKeyDictionary()
_secrets_lock = threading.Lock()


def _add_file(session: SparkSession, content: bytes) -> str:
    """Its name. Each executor fetches it once, and it goes with the session."""
    with tempfile.TemporaryDirectory(prefix="tfos_feed-") as folder:
        file = Path(folder, f"tfos_feed.{secrets.token_hex(16)}")
        file.write_bytes(content)
        session.addArtifact(str(file), file=True)
    return file.name


class Artifact:
    """What stands for a broadcast variable."""

    def __init__(self, session: SparkSession, value: object) -> None:
        self._name = _add_file(session, pickle.dumps(value))

    @functools.cached_property
    def value(self) -> Any:
        from pyspark import SparkFiles

        return pickle.loads(Path(SparkFiles.get(self._name)).read_bytes())


def sealed(session: SparkSession, function: Callable[[Any], Iterable[T]]) -> Callable[[Any], Iterator[T]]:
    """The same function, for a plan. A server may log a plan whole, and our functions hold keys.

    So the plan has it encrypted, with SHAKE-256 of a nonce and of a secret that only the session's tasks get.
    """
    with _secrets_lock:
        if session not in _secrets:
            secret = secrets.token_bytes(32)
            _secrets[session] = _add_file(session, secret), secret
        file, secret = _secrets[session]
    nonce = secrets.token_bytes(32)

    # These are nested, so that they travel by value, also to an executor that lacks our package.
    def turned(secret: bytes, data: bytes) -> bytes:
        pad = hashlib.shake_256(secret + nonce).digest(len(data))
        return (int.from_bytes(data, "big") ^ int.from_bytes(pad, "big")).to_bytes(len(data), "big")

    hidden = turned(secret, cloudpickle.dumps(function))

    def opened(argument: Any) -> Iterator[T]:
        from pyspark import SparkFiles

        yield from pickle.loads(turned(Path(SparkFiles.get(file)).read_bytes(), hidden))(argument)

    return opened


def with_values(frame: DataFrame, function: Callable[[Iterable[pa.RecordBatch]], Iterable[Any]]) -> DataFrame:
    """A row for each value that the function yields, given a partition. `values_of` runs it."""

    def pickled(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        import pyarrow as pa

        for value in function(batches):
            yield pa.record_batch([pa.array([cloudpickle.dumps(value)], pa.binary())], ["value"])

    return frame.mapInArrow(sealed(frame.sparkSession, pickled), "value binary")


def values_of(frame: DataFrame) -> list[Any]:
    return [pickle.loads(row.value) for row in frame.collect()]


def collect(frame: DataFrame, function: Callable[[Iterable[pa.RecordBatch]], Iterable[T]]) -> list[T]:
    return values_of(with_values(frame, function))
