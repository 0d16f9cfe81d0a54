"""DataFrames to and from TFRecord files of `tf.train.Example`, with no extra jar."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from pyspark.sql import Row, types

from tfos_feed._spark import engines as _engines
from tfos_feed._tfrecords import examples as _examples
from tfos_feed._tfrecords import frames as _frames

if TYPE_CHECKING:
    import tensorflow as tf
    from pyspark import SparkContext
    from pyspark.sql import DataFrame, SparkSession

__all__ = ["fromTFExample", "infer_schema", "isLoadedDF", "loadTFRecords", "saveAsTFRecords", "toTFExample"]

_loaded: weakref.WeakSet[DataFrame] = weakref.WeakSet()


def saveAsTFRecords(
    df: DataFrame, output_dir: str | os.PathLike[str], *, compression: str | None = None
) -> None:
    """Writes part files into a folder that is new or empty. `compression` is None or "gzip"."""
    _frames.save(df, os.fspath(output_dir), compression)


def loadTFRecords(
    sc: SparkContext | SparkSession,
    input_dir: str | os.PathLike[str],
    binary_features: Collection[str] = (),
    *,
    schema: types.StructType | str | None = None,
    recursive: bool = False,
) -> DataFrame:
    """Reads files of `tf.train.Example` or `SequenceExample`, compressed or not, as a DataFrame.

    Args:
        sc: A SparkContext or a SparkSession.
        input_dir: A file, a folder or a glob, on any file system of Spark's.
        binary_features: Features to read as binary, even if their bytes are valid text.
        schema: The columns and their types. Without it, a first read of all records finds them.
        recursive: Also reads the folders inside.
    """
    df = _frames.load(_engines.engine_for(sc), os.fspath(input_dir), binary_features, schema, recursive)
    _loaded.add(df)
    return df


def isLoadedDF(df: DataFrame) -> bool:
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


def infer_schema(example: tf.train.Example, binary_features: Collection[str] = ()) -> types.StructType:
    """The schema of one `tf.train.Example`, with its features in sorted order."""
    return _examples.schema_of(
        _examples.features_of(_examples.parse(example.SerializeToString()), binary_features)
    )
