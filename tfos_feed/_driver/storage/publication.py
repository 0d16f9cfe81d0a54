"""Puts files in their place all at once, so that what is published is whole."""

import contextlib
import posixpath
import re
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tfos_feed._driver.storage.filesystems import Storage
from tfos_feed._wire import file_client

_swapping = threading.Lock()


class Publication:
    """Gathers files in a hidden folder inside the target, and moves them into place when all are there.

    Each top-level file or folder replaces the one of its name. Whatever else the target holds stays.
    """

    def __init__(self, storage: Storage, uri: str) -> None:
        self._made: list[str] = []
        self._file = contextlib.ExitStack()
        self._write: Callable[[Any], object] | None = None
        self._committed = False
        try:
            self.files, self.target = storage.resolve(uri)
            self.scratch = f"{self.target}/_tfos_feed-{secrets.token_hex(6)}"
            self.staged = f"{self.scratch}/new"
            folder = self.target
            while (found := self.files.stat(folder)) is None and (parent := _parent(folder)) != folder:
                self._made.append(folder)
                folder = parent
            if found and not found.is_folder:
                raise NotADirectoryError(f"{folder} is a file")
            self.files.make_folder(self.staged)
        except OSError as error:
            raise OSError(f"Cannot write to {uri}: {error}") from None
        storage.warn_if_lost_with_driver(self.target)

    def add(self, relative: str, is_folder: bool) -> None:
        self._file.close()
        if is_folder:
            self.files.make_folder(f"{self.staged}/{relative}")
        else:
            self._write = self._file.enter_context(self.files.writer(f"{self.staged}/{relative}"))

    def write(self, data: Any) -> None:
        assert self._write
        self._write(data)

    def commit(self) -> None:
        self._file.close()
        fs, old = self.files, f"{self.scratch}/old"
        fs.make_folder(old)
        with _swapping, contextlib.ExitStack() as undo:
            for entry in fs.list(self.staged):
                place = f"{self.target}/{entry.name}"
                moves = [(place, f"{old}/{entry.name}")] if fs.stat(place) else []
                for source, target in [*moves, (f"{self.staged}/{entry.name}", place)]:
                    fs.rename(source, target)
                    undo.callback(fs.rename, target, source)
            undo.pop_all()
        self._committed = True

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            self.files.delete(self.scratch)
            with _swapping:
                for folder in [] if self._committed else self._made:
                    if not self.files.list(folder):
                        self.files.delete(folder)


def _parent(uri: str) -> str:
    """The root is its own parent."""
    place = re.match(r"[^:/]+:(//[^/]*)?", uri)
    start = place.end() if place else 0
    return uri[:start] + posixpath.dirname(uri[start:])


def check_writable(storage: Storage, uri: str, argument: str) -> None:
    try:
        Publication(storage, uri).close()
    except OSError as error:
        raise ValueError(f"{argument}: {error}") from None


@contextlib.contextmanager
def output_dir(uri: str, publishes: bool) -> Iterator[str]:
    """`ctx.output_dir` for a process that is no worker. It uses the Spark context, if there is one."""
    from pyspark import SparkContext

    with tempfile.TemporaryDirectory(prefix="tfos_feed-") as folder:
        if not publishes:
            yield folder
            return
        with contextlib.closing(Publication(Storage(SparkContext._active_spark_context), uri)) as publication:
            yield folder
            file_client.copy_folder(folder, publication)
            publication.commit()
