"""Puts files in their place all at once, so that what is published is whole."""

import contextlib
import posixpath
import re
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfos_feed._core.log import log
from tfos_feed._spark.files import LocalFiles, Storage
from tfos_feed._wire import file_client

SUCCESS = "_SUCCESS"

_swapping = threading.Lock()


class Upload:
    """Writes files straight into a folder."""

    def __init__(self, storage: Storage, uri: str) -> None:
        self.files, self.staged = storage.resolve(uri)
        self._file = contextlib.ExitStack()
        self._write: Callable[[Any], object] | None = None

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

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


class Publication(Upload):
    """Gathers files in a hidden folder inside the target, and moves them into place when all are there.

    Each top-level file or folder replaces the one of its name. Whatever else the target holds stays.

    All that is replaced moves out before anything moves in, and an undo goes the same way back. So wherever a
    commit stops, the old content or the new lies whole in one folder, even where a rename is a copy.
    """

    def __init__(self, storage: Storage, uri: str) -> None:
        self._made: list[str] = []
        self._committed = self._is_needed = False
        try:
            super().__init__(storage, uri)
            self.target = self.staged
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

    def commit(self, written: Mapping[str, str] | None = None) -> None:
        """`written` has further files that lie in `scratch`, by the names that they get."""
        super().commit()
        fs, old = self.files, f"{self.scratch}/old"
        new = {entry.name: f"{self.staged}/{entry.name}" for entry in fs.list(self.staged)} | {
            **(written or {})
        }
        names = sorted(new, key=lambda name: name == SUCCESS)
        fs.make_folder(old)
        with _swapping:
            there = {entry.name for entry in fs.list(self.target)}
            out = [(f"{self.target}/{name}", f"{old}/{name}") for name in reversed(names) if name in there]
            moves, begun = [*out, *((new[name], f"{self.target}/{name}") for name in names)], 0
            try:
                for begun, move in enumerate(moves, 1):  # noqa: B007
                    fs.rename(*move)
            except BaseException as error:
                outcome = self._undo(moves[:begun], len(out))
                if not isinstance(error, OSError):
                    log.warning("Publishing to %s was interrupted. %s", self.target, outcome)
                    raise
                raise OSError(f"Cannot publish to {self.target}: {error} {outcome}") from None
        self._committed = True

    def _undo(self, moves: list[tuple[str, str]], outward: int) -> str:
        """Says where the content is now."""
        self._is_needed = bool(outward)
        for number, (source, target) in reversed(list(enumerate(moves))):
            try:
                _move_back(self.files, target, source)
            except OSError as error:
                failed = f"That could not be undone ({error}), so the target is incomplete."
                if not outward:
                    return f"{failed} Nothing of its earlier content was touched."
                if number >= outward:
                    return f"{failed} The earlier content is whole in {self.scratch}/old."
                return (
                    f"{failed} The new content is whole in {self.staged}, and what the target lacks of the "
                    f"earlier content is in {self.scratch}/old."
                )
        self._is_needed = False
        return f"The earlier content is whole in {self.target}."

    def close(self) -> None:
        super().close()
        if self._is_needed:
            return
        try:
            self.files.delete(self.scratch)
            with _swapping, contextlib.suppress(FileNotFoundError):
                for folder in [] if self._committed else self._made:
                    if not self.files.list(folder):
                        self.files.delete(folder)
        except OSError as error:
            log.warning("%s is left over, and can be deleted: %s", self.scratch, error)


def _move_back(fs: LocalFiles, moved: str, home: str) -> None:
    """Undoes a rename that may have got any part of the way. An object store copies each file, then deletes it."""
    if (found := fs.stat(moved)) is None:
        return
    if fs.stat(home) is None:
        return fs.rename(moved, home)
    for entry in fs.list(moved) if found.is_folder else ():
        _move_back(fs, f"{moved}/{entry.name}", f"{home}/{entry.name}")
    fs.delete(moved)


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
def output_dir(storage: Storage, uri: str, publishes: bool) -> Iterator[str]:
    """`ctx.output_dir` for a process that is no worker."""
    with tempfile.TemporaryDirectory(prefix="tfos_feed-") as folder:
        if not publishes:
            yield folder
            return
        with contextlib.closing(Publication(storage, uri)) as publication:
            yield folder
            file_client.copy_folder(folder, publication)
            publication.commit()
