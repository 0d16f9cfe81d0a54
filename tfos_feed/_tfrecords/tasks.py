"""TFRecord files, in Spark tasks."""

import contextlib
import io
import os
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from tfos_feed._core.messages import Address
from tfos_feed._tfrecords import examples
from tfos_feed._tfrecords.examples import Feature
from tfos_feed._wire import calls, file_client, tfrecord
from tfos_feed._wire.rpc import Manager
from tfos_feed.errors import DataError

_FILE_BYTES = 128 << 20  # Spark reads a file whole, so none should be large.


def _records(content: bytes) -> Iterator[bytes]:
    file: Any = io.BytesIO(content)
    is_zlib = content[:1] == b"\x78" and int.from_bytes(content[:2], "big") % 31 == 0
    if (is_zlib or content[:2] == b"\x1f\x8b") and not tfrecord.starts_with_record(content[:12]):
        import pyarrow as pa

        file = io.BufferedReader(pa.input_stream(pa.py_buffer(content), "gzip"))  # That codec reads both.
    try:
        yield from tfrecord.records(file)
    except (ValueError, OSError) as error:
        raise DataError(str(error)) from None


@contextlib.contextmanager
def _in_file(path: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"Cannot load {path}: {error}.") from None


def survey(binary: Collection[str], file: tuple[str, bytes]) -> dict[str, Feature] | DataError:
    """The features in a file. An error is returned, so that the driver can raise it as it is."""
    seen: dict[str, Feature] = {}
    try:
        with _in_file(file[0]):
            for record in _records(file[1]):
                examples.merge(seen, examples.features_of(examples.parse(record), binary))
    except DataError as error:
        return error
    return seen


def rows(decode: Callable[[Any], list[Any]], file: tuple[str, bytes]) -> Iterator[list[Any]]:
    with _in_file(file[0]):
        yield from (decode(examples.parse(record)) for record in _records(file[1]))


@dataclass(frozen=True)
class Destination:
    folder: str
    driver: Address
    key: bytes = field(repr=False)
    zipped: bool


class _OwnDisk:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def add(self, relative: str, is_folder: bool) -> None:
        self._path = os.path.join(self._folder, relative)

    def write(self, data: bytes) -> None:
        with open(self._path, "ab") as file:
            file.write(data)


@contextlib.contextmanager
def _opened(place: Destination) -> Iterator[file_client.Target]:
    # The folder's name is random, so a task that sees it is on the driver's own file system.
    if place.folder.startswith("file:") and os.access(local := place.folder.removeprefix("file:"), os.W_OK):
        yield _OwnDisk(local)
        return
    with (
        Manager(place.driver, place.key) as manager,
        file_client.upload(manager.proxy(calls.Files), place.folder) as upload,
    ):
        yield upload


def write(
    place: Destination, encode: Callable[[Any], bytes], partition: int, source: Iterable[Any]
) -> Iterator[tuple[str, str]]:
    """Writes a partition under names of this attempt's own. Yields each file's final name, and its path."""
    from pyspark import TaskContext

    task = TaskContext.get()
    assert task is not None
    records = (tfrecord.frame(encode(row)) for row in source)
    paths: dict[str, str] = {}
    with _opened(place) as target:
        for first in records:
            further = f"-{len(paths):04d}" if paths else ""
            name = f"part-r-{partition:05d}{further}{'.gz' if place.zipped else ''}"
            paths[name] = f"{place.folder}/{(own := f'{task.taskAttemptId()}-{name}')}"
            target.add(own, is_folder=False)
            for piece in _pieces(chain([first], records), place.zipped):
                target.write(piece)
    yield from paths.items()


def _pieces(records: Iterator[bytes], zipped: bool) -> Iterator[bytes]:
    """One file's worth of the records."""
    compressor = zlib.compressobj(wbits=31) if zipped else None
    piece, total = bytearray(), 0
    for record in records:
        piece += compressor.compress(record) if compressor else record
        total += len(record)
        if total >= _FILE_BYTES:
            break
        if len(piece) >= file_client.PIECE:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece) + (compressor.flush() if compressor else b"")
