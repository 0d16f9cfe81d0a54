"""Reads MNIST digits into an RDD of (784 pixels, digit), from CSV files or TFRecords."""

import codecs
import csv
import gzip
import re
import sys
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from pyspark import cloudpickle

from tfos_feed import DataError, dfutil

PIXELS = 784

# So that the executors need no copy of this file.
cloudpickle.register_pickle_by_value(sys.modules[__name__])


def image(values: Any) -> np.ndarray:
    if len(values) != PIXELS:
        raise ValueError(f"an image has {PIXELS} pixels, and this has {len(values)} values")
    pixels = np.asarray(values, np.float64)
    wrong = ~((pixels >= 0) & (pixels <= 255) & (pixels == np.round(pixels)))
    if wrong.any():
        raise ValueError(
            f"value {wrong.argmax() + 1} is {pixels[wrong][0]:g}, not a whole number from 0 to 255"
        )
    return pixels.astype(np.uint8)


def label(values: Any) -> int:
    if len(values) == 1 and values[0] in range(10):
        return int(values[0])
    if sorted(values) == [0] * 9 + [1]:
        return list(values).index(1)
    raise ValueError(
        f"a label is a digit or ten one-hot values, not {', '.join(f'{v:g}' for v in values[:12])}"
    )


def _text(content: bytes) -> str:
    content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace").rstrip("\x1a")


def _fields(line: str) -> list[str]:
    delimiter = next((each for each in ";\t|," if each in line), " ")
    fields = [
        field.strip()
        for field in next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
    ]
    while fields and not fields[-1]:
        fields.pop()
    return [field.replace(",", ".") for field in fields]  # Any comma that is left is a decimal one.


def _is_number(field: str) -> bool:
    return re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", field) is not None


def _is_heading(fields: list[str]) -> bool:
    numbered = len(fields) > 2 and fields == [str(number) for number in range(len(fields))]
    missing = re.fullmatch(r"nan|n/?a|null|none|[+-]?inf(inity)?|#.*[!?]|#n/a", fields[0], re.IGNORECASE)
    return numbered or not (missing or any(map(_is_number, fields)))


def parse(path: str, content: bytes, convert: Callable[[Any], Any]) -> Iterator[Any]:
    """A file's rows. Blank lines, and headings above the first row, are passed over."""
    started = False
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _text(content)), 1):
        fields = _fields(line)
        if not fields or (not started and _is_heading(fields)):
            continue
        started = True
        try:
            try:
                values = list(map(float, fields))
            except ValueError:
                place, field = next((n, f) for n, f in enumerate(fields, 1) if not _is_number(f))
                raise ValueError(f"value {place} is {field!r}, which is not a number") from None
            yield convert(values)
        except ValueError as error:
            raise DataError(f"{path}, line {number}: {error}.") from None


def _numbered(sc: Any, place: str, convert: Callable[[Any], Any]) -> tuple[Any, int]:
    """The rows of a file or folder, keyed by their position among all of them, and their number."""

    def count(file: tuple[str, bytes]) -> tuple[str, int | DataError]:
        try:
            return file[0], sum(1 for _ in parse(*file, convert))
        except DataError as error:
            return file[0], error

    def in_order(pair: tuple[str, Any]) -> list[Any]:
        return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", pair[0])]

    files = sc.binaryFiles(place)
    try:
        counts = dict(sorted(files.map(count).collect(), key=in_order))
    except Exception as error:
        if "Input path does not exist" in str(error):
            raise DataError(f"There is no file or folder {place}.") from None
        raise
    for found in counts.values():
        if isinstance(found, DataError):
            raise found
    starts = dict(zip(counts, accumulate([0, *counts.values()]), strict=False))
    return files.flatMap(lambda file: enumerate(parse(*file, convert), starts[file[0]])), sum(counts.values())


def load(sc: Any, images: str, labels: str | None, file_format: str) -> Any:
    """In the order of the files, however images and labels are split among them."""
    if file_format == "tfr":
        records = dfutil.loadTFRecords(sc, images).rdd
        return records.map(lambda row: (image(row.image), label(np.ravel(row.label).tolist()))).cache()
    if labels is None:
        raise DataError("CSV images need their labels: give --labels.")
    (pixels, image_count), (digits, label_count) = _numbered(sc, images, image), _numbered(sc, labels, label)
    if image_count != label_count or not image_count:
        raise DataError(f"{images} has {image_count:,} images, and {labels} has {label_count:,} labels.")
    return pixels.join(digits).sortByKey(numPartitions=sc.defaultParallelism).values().cache()
