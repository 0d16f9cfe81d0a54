"""DataFrames to and from TFRecord files of `tf.train.Example`, with no extra jar."""

import contextlib
import os
import secrets
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

from pyspark.sql import Row, SparkSession, types

from tfos_feed._core.log import log as _log
from tfos_feed._driver.coordinator import monitor as _monitor
from tfos_feed._driver.spark import context as _context
from tfos_feed._driver.storage.file_server import FileServer
from tfos_feed._driver.storage.filesystems import Storage
from tfos_feed._driver.storage.publication import Publication
from tfos_feed._tasks import tfrecords as _tfrecords
from tfos_feed.errors import DataError

__all__ = ["fromTFExample", "infer_schema", "isLoadedDF", "loadTFRecords", "saveAsTFRecords", "toTFExample"]

_loaded: "weakref.WeakSet[Any]" = weakref.WeakSet()


def saveAsTFRecords(df: Any, output_dir: str | os.PathLike[str], *, compression: str | None = None) -> None:
    """Writes part files into a folder that is new or empty. `compression` is None or "gzip"."""
    if compression not in (None, "gzip"):
        raise ValueError(f"compression must be None or 'gzip', not {compression!r}.")
    sc, encode = _context.context_of(df.sparkSession), _tfrecords.encoder(df.dtypes)
    storage, key = Storage(sc), secrets.token_bytes(32)
    fs, target = storage.resolve(os.fspath(output_dir))
    if (found := fs.stat(target)) and (not found.is_folder or fs.list(target)):
        raise FileExistsError(f"{target} exists already. Delete it, or choose another place.")
    if doubles := [name for name, dtype in df.dtypes if dtype in ("double", "array<double>", "vector")]:
        _log.warning(
            "A tf.train.Example has only 32-bit floats, so the columns %s are rounded to those.", doubles
        )
    with contextlib.closing(Publication(storage, target)) as publication:
        server, address = _monitor.listen(*_context.driver_hosts(sc), key, FileServer(storage))
        with server:
            write = partial(
                _tfrecords.write, address, key, f"{publication.scratch}/attempts", encode, bool(compression)
            )
            # Only the attempts that Spark counts as the successful ones are taken.
            for path in df.rdd.mapPartitionsWithIndex(write).collect():
                fs.rename(path, f"{publication.staged}/{path.rpartition('/')[2]}")
        publication.add("_SUCCESS", is_folder=False)
        publication.commit()


def loadTFRecords(sc: Any, input_dir: str | os.PathLike[str], binary_features: Collection[str] = ()) -> Any:
    """Reads a file, folder or glob, gzipped or not. Every record is checked, and counts for the schema."""
    sc = _context.context_of(sc)
    files = sc.binaryFiles(os.fspath(input_dir), sc.defaultParallelism)
    features: dict[str, _tfrecords.Feature] = {}
    for seen in files.map(partial(_tfrecords.survey, list(binary_features))).collect():
        if isinstance(seen, DataError):
            raise seen
        try:
            _tfrecords.merge(features, seen)
        except DataError as error:
            raise DataError(f"In {input_dir}, {error}.") from None
    if not features:
        raise DataError(f"There are no records in {input_dir}.")
    features = dict(sorted(features.items()))
    rows = files.flatMap(partial(_tfrecords.rows, features))
    df = SparkSession.builder.getOrCreate().createDataFrame(rows, _schema(features), verifySchema=False)
    _loaded.add(df)
    return df


def isLoadedDF(df: Any) -> bool:
    """Whether this very DataFrame came from `loadTFRecords`."""
    return df in _loaded


def toTFExample(dtypes: Sequence[tuple[str, str]]) -> Callable[[Iterable[Any]], list[tuple[bytearray, None]]]:
    """For `mapPartitions`: rows of these `df.dtypes` to pairs of a serialised Example and None."""
    encode = _tfrecords.encoder(dtypes)
    return lambda rows: [(bytearray(encode(row)), None) for row in rows]


def fromTFExample(iter: Iterable[Any], binary_features: Collection[str] = ()) -> list[Row]:
    """For `mapPartitions`: the reverse of `toTFExample`. A feature with one value gives that value."""
    rows = []
    for record, *_ in iter:
        example = _tfrecords.parse(record)
        features = dict(sorted(_tfrecords.features_of(example, binary_features).items()))
        rows.append(Row(**dict(zip(features, _tfrecords.values_of(example, features), strict=True))))
    return rows


def infer_schema(example: Any, binary_features: Collection[str] = ()) -> types.StructType:
    """The schema of one `tf.train.Example`, with its features in sorted order."""
    return _schema(dict(sorted(_tfrecords.features_of(example, binary_features).items())))


def _schema(features: dict[str, _tfrecords.Feature]) -> types.StructType:
    schema = types.StructType()
    numbers: dict[Any, Any] = {"int64_list": types.LongType(), "float_list": types.DoubleType()}
    for name, feature in features.items():
        kind = numbers.get(feature.kind, types.BinaryType() if feature.is_binary else types.StringType())
        schema.add(name, types.ArrayType(kind) if feature.is_list else kind)
    return schema
