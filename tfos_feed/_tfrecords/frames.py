"""Saving and loading, on the driver."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Collection
from functools import partial
from urllib.parse import urlsplit

from pyspark.sql import DataFrame, types

from tfos_feed._core import listing
from tfos_feed._core.log import log
from tfos_feed._driver.listening import Listening
from tfos_feed._driver.storage.file_server import FileServer
from tfos_feed._driver.storage.publication import SUCCESS, Publication, Upload
from tfos_feed._spark.engine import Engine, WholeFiles
from tfos_feed._spark.engines import engine_for
from tfos_feed._spark.task_errors import data_errors_of_tasks
from tfos_feed._tfrecords import examples, tasks
from tfos_feed.errors import DataError


def save(df: DataFrame, output_dir: str, compression: str | None) -> None:
    if compression not in (None, "gzip"):
        raise ValueError(f"compression must be None or 'gzip', not {compression!r}.")
    engine, encode = engine_for(df.sparkSession), examples.encoder(df.dtypes)
    storage, key = engine.storage, secrets.token_bytes(32)
    fs, target = storage.resolve(output_dir)
    if ":" in urlsplit(target).path:
        raise ValueError(
            f"Hadoop could not read {target} back, as it has a colon. Choose a path without one."
        )
    if (found := fs.stat(target)) and (not found.is_folder or fs.list(target)):
        raise FileExistsError(f"{target} exists already. Delete it, or choose another place.")
    if doubles := [name for name, dtype in df.dtypes if examples.is_rounded(dtype)]:
        log.warning(
            "A tf.train.Example has only 32-bit floats, so the columns %s are rounded to those.", doubles
        )
    with contextlib.closing(Publication(storage, target)) as publication:
        port = engine.open_port()
        place = tasks.Destination(publication.scratch, port.address, key, bool(compression))
        with data_errors_of_tasks(), Listening(port, key, FileServer(storage, Upload)):
            # Only the attempts that Spark counts as the successful ones are taken.
            written = dict(engine.collect_partitions(df, partial(tasks.write, place, encode)))
        publication.add(SUCCESS, is_folder=False)
        publication.commit(written)


def load(
    engine: Engine,
    input_dir: str,
    binary_features: Collection[str],
    schema: types.StructType | str | None,
    recursive: bool,
) -> DataFrame:
    session = engine.session()
    files = _files(engine, input_dir, recursive)
    if schema is None:
        schema = _surveyed(files, binary_features, input_dir)
    elif not isinstance(schema, types.StructType):
        schema = session.createDataFrame([], schema).schema
    kinds = {field.name: field.dataType.simpleString() for field in schema.fields}
    if wrong := [name for name in binary_features if name not in kinds or "string" in kinds[name]]:
        raise DataError(f"binary_features names {wrong}, and the features are {kinds}.")
    return files.frame(partial(tasks.rows, examples.decoder(schema)), schema)


def _files(engine: Engine, patterns: str, recursive: bool) -> WholeFiles:
    storage = engine.storage
    roots = [root for root in storage.matches(patterns) if not listing.is_hidden(root.rpartition("/")[2])]
    total = sum(
        listing.input_bytes(root, ((path, e.is_folder, e.size) for path, e in storage.walk(root)), recursive)
        for root in roots
    )
    if not roots:
        raise DataError(f"There are no records in {patterns}: names that start with _ or . are left out.")
    return engine.whole_files(roots, total)


def _surveyed(files: WholeFiles, binary_features: Collection[str], place: object) -> types.StructType:
    features: dict[str, examples.Feature] = {}
    for seen in files.collect(partial(tasks.survey, list(binary_features))):
        if isinstance(seen, DataError):
            raise seen
        try:
            examples.merge(features, seen)
        except DataError as error:
            raise DataError(f"In {place}, {error}.") from None
    if not features:
        raise DataError(f"There are no records in {place}.")
    return examples.schema_of(features)
