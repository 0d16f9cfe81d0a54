"""Files between other processes and Spark's file systems, through the driver and a piece at a time."""

import contextlib
import pickle
from collections.abc import Iterator

from tfos_feed._driver.storage.publication import Publication, Upload
from tfos_feed._spark.files import Storage
from tfos_feed._wire import calls
from tfos_feed._wire.rpc import Caller, caller


class FileServer(calls.Files):
    def __init__(self, storage: Storage, kind: type[Upload] = Publication) -> None:
        self._storage, self._kind = storage, kind
        self._uploads: dict[Caller, Upload] = {}
        self._downloads: dict[Caller, Iterator[bytes]] = {}

    def upload(self, uri: str) -> None:
        self._uploads[caller()] = self._kind(self._storage, uri)
        caller().on_close.callback(self.upload_end, commit=False)

    def upload_add(self, relative: str, is_folder: bool) -> None:
        self._uploads[caller()].add(relative, is_folder)

    def upload_write(self, data: pickle.PickleBuffer) -> None:
        self._uploads[caller()].write(data)

    def upload_end(self, commit: bool) -> None:
        if commit or caller() in self._uploads:
            with contextlib.closing(self._uploads.pop(caller())) as publication:
                if commit:
                    publication.commit()

    def listing(self, uri: str) -> list[tuple[str, str, bool]]:
        return [(relative, entry.name, entry.is_folder) for relative, entry in self._storage.walk(uri)]

    def download(self, uri: str, relative: str) -> None:
        fs, root = self._storage.resolve(uri)
        self._downloads[caller()] = fs.read(root + relative)
        caller().on_close.callback(self._downloads.pop, caller(), None)

    def download_piece(self) -> pickle.PickleBuffer:
        return pickle.PickleBuffer(next(self._downloads[caller()], b""))
