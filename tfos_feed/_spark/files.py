"""Files, wherever they are. An engine extends these two classes to Spark's file systems."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tfos_feed._core.log import log
from tfos_feed._wire.file_client import pieces_of

LOCAL_FS = "file://"


@dataclass(frozen=True)
class Entry:
    name: str
    is_folder: bool
    size: int
    modified: int


class ChecksumError(OSError):
    """The file system says that a file's bytes are not those that were written."""


class LocalFiles:
    """The driver's own disk, without Hadoop's checksum files. Paths are "file:" and an absolute path."""

    def stat(self, path: str) -> Entry | None:
        try:
            found = os.stat(local := _local(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        return Entry(os.path.basename(local), os.path.isdir(local), found.st_size, found.st_mtime_ns)

    def list(self, path: str) -> list[Entry]:
        names = [
            n for n in sorted(os.listdir(_local(path))) if not (n.startswith(".") and n.endswith(".crc"))
        ]
        return [entry for name in names if (entry := self.stat(f"{path}/{name}"))]

    def make_folder(self, path: str) -> None:
        os.makedirs(_local(path), exist_ok=True)

    def delete(self, path: str) -> None:
        local = _local(path)
        if os.path.isdir(local) and not os.path.islink(local):
            shutil.rmtree(local)
        elif os.path.lexists(local):
            os.remove(local)

    def rename(self, source: str, target: str) -> None:
        os.rename(_local(source), _local(target))
        folder, name = os.path.split(target)
        self.delete(f"{folder}/.{name}.crc")  # Hadoop's checksum of what was there before.

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[Callable[[Any], object]]:
        with open(_local(path), "wb") as file:
            yield file.write

    def read(self, path: str) -> Iterator[bytes]:
        return pieces_of(_local(path))


def _local(path: str) -> str:
    return path.removeprefix("file:")


class Storage:
    """Without an engine, there is only the driver's own disk."""

    def __init__(self, is_in_a_container: bool = False) -> None:
        """The argument is about Spark's driver."""
        self._is_in_a_container = is_in_a_container
        self._warned: set[str] = set()

    @property
    def default_fs(self) -> str:
        return LOCAL_FS

    @property
    def working_dir(self) -> str:
        """Where a relative path on the driver's own disk starts."""
        return os.getcwd()

    @property
    def application_attempt(self) -> tuple[str, str] | None:
        """The application's id and its attempt's, where the cluster manager starts a failed driver again."""
        return None

    def resolve(self, uri: str) -> tuple[LocalFiles, str]:
        """The file system and the full path, as Spark would resolve it."""
        if "://" in uri and not uri.startswith("file:"):
            raise OSError(f"{uri}: without a Spark context, only local paths work")
        return LocalFiles(), "file:" + os.path.abspath(uri.removeprefix("file:").removeprefix("//"))

    def glob(self, patterns: str) -> list[str]:
        """The full paths that globs stand for, with commas between them, as Hadoop's input formats read them."""
        raise OSError(f"{patterns}: without a Spark context, no glob works")

    def matches(self, patterns: str) -> list[str]:
        """As `glob`, but a path that exists stands for itself, whatever its characters."""
        with contextlib.suppress(OSError):  # A list of paths may be no valid path.
            files, path = self.resolve(patterns)
            if files.stat(path):
                return [path]
        return self.glob(patterns)

    def walk(self, uri: str) -> list[tuple[str, Entry]]:
        """The file or folder itself, under the name "", and all that is in it, parents first."""
        files, root = self.resolve(uri)
        top = files.stat(root)
        if top is None:
            raise FileNotFoundError(f"There is no file or folder {root}.")
        found = [("", top)]
        for relative, entry in found:
            if entry.is_folder:
                found += [(f"{relative}/{inner.name}", inner) for inner in files.list(root + relative)]
        return found

    def warn_if_lost_with_driver(self, path: str) -> None:
        """Of a full path that is about to be written to."""
        if self._is_in_a_container and path.startswith("file:") and path not in self._warned:
            self._warned.add(path)
            log.warning(
                "%s is on the driver's own disk, which in cluster deploy mode is lost with the driver's "
                "container. Give a path on a shared file system.",
                path,
            )
