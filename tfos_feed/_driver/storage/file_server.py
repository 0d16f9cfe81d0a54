"""Files between other processes and Spark's file systems, through the driver and a piece at a time."""

import pickle
from typing import Any

from tfos_feed._driver.storage.filesystems import Storage
from tfos_feed._driver.storage.publication import Publication
from tfos_feed._wire.rpc import Peer, remote


class Transfers:
    """A transfer is tied to its connection, so that a killed worker's is undone."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage

    @remote
    def upload(self, peer: Peer, uri: str) -> None:
        peer.state = Publication(self._storage, uri)
        peer.on_close.callback(peer.state.close)

    @remote
    def upload_add(self, peer: Peer, relative: str, is_folder: bool) -> None:
        peer.state.add(relative, is_folder)

    @remote
    def upload_write(self, peer: Peer, data: Any) -> None:
        peer.state.write(data)

    @remote
    def upload_end(self, peer: Peer, commit: bool) -> None:
        with peer.on_close.pop_all():
            if commit:
                peer.state.commit()

    @remote
    def listing(self, peer: Peer, uri: str) -> list[tuple[str, str, bool]]:
        return [(relative, entry.name, entry.is_folder) for relative, entry in self._storage.walk(uri)]

    @remote
    def download(self, peer: Peer, uri: str, relative: str) -> None:
        fs, root = self._storage.resolve(uri)
        peer.state = fs.read(root + relative)
        peer.on_close.callback(peer.state.close)

    @remote
    def download_piece(self, peer: Peer) -> pickle.PickleBuffer:
        return pickle.PickleBuffer(next(peer.state, b""))
