"""The far end of the driver's file transfers."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Protocol

from tfos_feed._wire.calls import Files

PIECE = 8 << 20


class Target(Protocol):
    def add(self, relative: str, is_folder: bool) -> None:
        """Starts a file or makes a folder. Parents come first."""

    def write(self, data: bytes) -> None:
        """To the file that was added last."""


class Upload:
    def __init__(self, files: Files, on_progress: Callable[[], object]) -> None:
        self._files, self._on_progress = files, on_progress

    def add(self, relative: str, is_folder: bool) -> None:
        self._files.upload_add(relative, is_folder)

    def write(self, data: bytes) -> None:
        self._files.upload_write(pickle.PickleBuffer(data))
        self._on_progress()


def copy_folder(local: str, target: Target) -> None:
    for parent, folders, names in os.walk(local, followlinks=True):
        for name in [*folders, *names]:
            path = os.path.join(parent, name)
            target.add(os.path.relpath(path, local), is_folder := os.path.isdir(path))
            for piece in () if is_folder else pieces_of(path):
                target.write(piece)


def pieces_of(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(PIECE), b"")


@contextlib.contextmanager
def upload(files: Files, uri: str, on_progress: Callable[[], object] = lambda: None) -> Iterator[Upload]:
    """Checks the place on entry, and publishes if the block succeeds."""
    files.upload(uri)
    try:
        yield Upload(files, on_progress)
    except Exception:
        with contextlib.suppress(OSError):
            files.upload_end(False)
        raise
    files.upload_end(True)


def download(files: Files, uri: str, into: str, on_progress: Callable[[], object]) -> str:
    """Copies a file or folder into a local folder, and returns the copy's path."""
    listing = files.listing(uri)
    root = os.path.join(into, listing[0][1] or "root")
    for relative, _, is_folder in listing:
        if is_folder:
            os.mkdir(root + relative)
            continue
        files.download(uri, relative)
        with open(root + relative, "wb") as file:
            while piece := memoryview(files.download_piece()):
                file.write(piece)
                on_progress()
    return root
