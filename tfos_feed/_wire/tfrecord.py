"""The TFRecord framing: a length, its checksum, the data, and its checksum."""

import struct
from collections.abc import Iterator
from typing import IO

import google_crc32c


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def starts_with_record(head: bytes) -> bool:
    return _checksum(head[:8]) == head[8:12]


def records(file: IO[bytes]) -> Iterator[bytes]:
    """Raises ValueError at the first record that is damaged or cut off."""
    number = 0
    while header := file.read(12):
        number += 1
        if number == 1 and not starts_with_record(header):
            raise ValueError("it is not a TFRecord file, plain or compressed with GZIP or ZLIB")
        if len(header) == 12 and not starts_with_record(header):
            raise ValueError(f"the length of record {number} is corrupt")
        size = int.from_bytes(header[:8], "little") if len(header) == 12 else 0
        data, checksum = file.read(size), file.read(4)
        if len(checksum) < 4:
            raise ValueError(f"it is cut off in record {number}")
        if checksum != _checksum(data):
            raise ValueError(f"record {number} is corrupt")
        yield data
