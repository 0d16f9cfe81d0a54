"""DataFrames to and from TFRecord files of `tf.train.Example`, with no extra jar."""

import contextlib
import os
import secrets
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from pyspark.sql import Row, SparkSession, types

from tfos_feed._core import listing as _listing
from tfos_feed._core.log import log as _log
from tfos_feed._driver import exceptions as _exceptions
from tfos_feed._driver.coordinator import monitor as _monitor
from tfos_feed._driver.spark import context as _context
from tfos_feed._driver.storage.file_server import FileServer
from tfos_feed._driver.storage.filesystems import Storage
from tfos_feed._driver.storage.publication import SUCCESS, Publication, Upload
from tfos_feed._tasks import examples as _examples
from tfos_feed._tasks import tfrecords as _tfrecords
from tfos_feed.errors import DataError

__all__ = ["fromTFExample", "infer_schema", "isLoadedDF", "loadTFRecords", "saveAsTFRecords", "toTFExample"]

_SPLIT_BYTES = 128 << 20
_loaded: "weakref.WeakSet[Any]" = weakref.WeakSet()


def saveAsTFRecords(df: Any, output_dir: str | os.PathLike[str], *, compression: str | None = None) -> None:
    """Writes part files into a folder that is new or empty. `compression` is None or "gzip"."""
    if compression not in (None, "gzip"):
        raise ValueError(f"compression must be None or 'gzip', not {compression!r}.")
    sc, encode = _context.context_of(df.sparkSession), _examples.encoder(df.dtypes)
    storage, key = Storage(df.sparkSession), secrets.token_bytes(32)
    fs, target = storage.resolve(os.fspath(output_dir))
    if ":" in urlsplit(target).path:
        raise ValueError(
            f"Hadoop could not read {target} back, as it has a colon. Choose a path without one."
        )
    if (found := fs.stat(target)) and (not found.is_folder or fs.list(target)):
        raise FileExistsError(f"{target} exists already. Delete it, or choose another place.")
    if doubles := [name for name, dtype in df.dtypes if _examples.is_rounded(dtype)]:
        _log.warning(
            "A tf.train.Example has only 32-bit floats, so the columns %s are rounded to those.", doubles
        )
    with contextlib.closing(Publication(storage, target)) as publication:
        server, address = _monitor.listen(*_context.driver_hosts(sc), key, FileServer(storage, Upload))
        place = _tfrecords.Destination(publication.scratch, address, key, bool(compression))
        with server, _exceptions.data_error_of_a_task():
            # Only the attempts that Spark counts as the successful ones are taken.
            written = dict(df.rdd.mapPartitionsWithIndex(partial(_tfrecords.write, place, encode)).collect())
        publication.add(SUCCESS, is_folder=False)
        publication.commit(written)


def loadTFRecords(
    sc: Any,
    input_dir: str | os.PathLike[str],
    binary_features: Collection[str] = (),
    *,
    schema: types.StructType | str | None = None,
    recursive: bool = False,
) -> Any:
    """Reads a file, folder or glob, compressed or not. Without a `schema`, a first read of all records finds it."""
    _context.context_of(sc)
    session = _context.session_of(sc) or SparkSession.builder.getOrCreate()
    files = _files(session, os.fspath(input_dir), recursive)
    if schema is None:
        schema = _surveyed(files, binary_features, input_dir)
    elif not isinstance(schema, types.StructType):
        schema = session.createDataFrame([], schema).schema
    kinds = {field.name: field.dataType.simpleString() for field in schema.fields}
    if wrong := [name for name in binary_features if name not in kinds or "string" in kinds[name]]:
        raise DataError(f"binary_features names {wrong}, and the features are {kinds}.")
    rows = files.flatMap(partial(_tfrecords.rows, _examples.decoder(schema)))
    df = session.createDataFrame(rows, schema, verifySchema=False)
    _loaded.add(df)
    return df


def _files(session: Any, patterns: str, recursive: bool) -> Any:
    storage = Storage(session)
    roots = [root for root in storage.matches(patterns) if not _listing.is_hidden(root.rpartition("/")[2])]
    total = sum(
        _listing.input_bytes(root, ((path, e.is_folder, e.size) for path, e in storage.walk(root)), recursive)
        for root in roots
    )
    if not roots:
        raise DataError(f"There are no records in {patterns}: names that start with _ or . are left out.")
    return storage.whole_files(roots, min(total // session.sparkContext.defaultParallelism + 1, _SPLIT_BYTES))


def _surveyed(files: Any, binary_features: Collection[str], place: object) -> types.StructType:
    features: dict[str, _examples.Feature] = {}
    for seen in files.map(partial(_tfrecords.survey, list(binary_features))).collect():
        if isinstance(seen, DataError):
            raise seen
        try:
            _examples.merge(features, seen)
        except DataError as error:
            raise DataError(f"In {place}, {error}.") from None
    if not features:
        raise DataError(f"There are no records in {place}.")
    return _examples.schema_of(features)


def isLoadedDF(df: Any) -> bool:
    """Whether this very DataFrame came from `loadTFRecords`."""
    return df in _loaded


def toTFExample(dtypes: Sequence[tuple[str, str]]) -> Callable[[Iterable[Any]], list[tuple[bytearray, None]]]:
    """For `mapPartitions`: rows of these `df.dtypes` to pairs of a serialised Example and None."""
    encode = _examples.encoder(dtypes)
    return lambda rows: [(bytearray(encode(row)), None) for row in rows]


def fromTFExample(iter: Iterable[Any], binary_features: Collection[str] = ()) -> list[Row]:
    """For `mapPartitions`: the reverse of `toTFExample`. A feature with one value gives that value."""
    rows = []
    for record, *_ in iter:
        example = _examples.parse(record)
        schema = _examples.schema_of(_examples.features_of(example, binary_features))
        rows.append(Row(**dict(zip(schema.names, _examples.decoder(schema)(example), strict=True))))
    return rows


def infer_schema(example: Any, binary_features: Collection[str] = ()) -> types.StructType:
    """The schema of one `tf.train.Example`, with its features in sorted order."""
    return _examples.schema_of(
        _examples.features_of(_examples.parse(example.SerializeToString()), binary_features)
    )
