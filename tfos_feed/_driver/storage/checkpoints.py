"""The driver's care of `checkpoint_dir`: whether it may be resumed, from where, and what to keep."""

import contextlib
import hashlib
import json
from typing import Any

from tfos_feed._core import checkpoint
from tfos_feed._core.checkpoint import Manifest
from tfos_feed._core.log import log
from tfos_feed._driver.storage.filesystems import Storage
from tfos_feed._driver.storage.publication import Publication, check_writable


class Checkpoints:
    def __init__(
        self, storage: Storage, uri: str | None, tf_args: Any = None, resume: bool | None = None
    ) -> None:
        self._storage, self._uri = storage, uri
        if uri is None:
            return
        check_writable(storage, uri, "checkpoint_dir")
        self._files, self._root = storage.resolve(uri)
        self._arguments = checkpoint.fingerprint(tf_args)
        finished = f"{self._root}/{checkpoint.FINISHED}"
        if resume is None and self._epochs():
            manifests = filter(None, map(self._manifest, self._epochs()))
            if self._files.stat(finished):
                self._refuse("a run that has finished")
            if next((each.arguments for each in manifests), self._arguments) != self._arguments:
                self._refuse("a run with other tf_args")
        for epoch in self._epochs() if resume is False else []:
            self._files.delete(self._folder(epoch))
        self._files.delete(finished)

    def place(self) -> tuple[str, str]:
        if self._uri is None:
            raise ValueError("ctx.checkpoint_callback() needs TFCluster.run(..., checkpoint_dir=...).")
        return self._root, self._arguments

    def newest(self) -> Manifest | None:
        """The last checkpoint that is whole."""
        for epoch in self._epochs():
            manifest, digest = self._manifest(epoch), hashlib.sha256()
            with contextlib.suppress(OSError):
                for piece in self._files.read(f"{self._folder(epoch)}/{checkpoint.STATE}"):
                    digest.update(piece)
            if manifest and (manifest.epoch, manifest.sha256) == (epoch, digest.hexdigest()):
                return manifest
            log.warning(
                "The checkpoint %s is damaged; falling back to the one before, if any.", self._folder(epoch)
            )
        return None

    def prune(self, saved: int) -> None:
        for epoch in [epoch for epoch in self._epochs() if epoch <= saved][checkpoint.KEEP :]:
            self._files.delete(self._folder(epoch))

    def mark_finished(self) -> None:
        if self._uri is not None and self._epochs():
            with contextlib.closing(Publication(self._storage, self._root)) as publication:
                publication.add(checkpoint.FINISHED, is_folder=False)
                publication.write(json.dumps({"format": checkpoint.FORMAT}).encode())
                publication.commit()

    def _refuse(self, whose: str) -> None:
        raise ValueError(
            f"checkpoint_dir {self._root} holds the checkpoints of {whose}. Give resume=True to go on from "
            "them, or resume=False to delete them and start afresh, or choose another folder."
        )

    def _epochs(self) -> list[int]:
        """Newest first."""
        if self._uri is None or not self._files.stat(self._root):
            return []
        epochs = (checkpoint.epoch_of(entry.name) for entry in self._files.list(self._root))
        return sorted((epoch for epoch in epochs if epoch is not None), reverse=True)

    def _folder(self, epoch: int) -> str:
        return f"{self._root}/{checkpoint.folder_name(epoch)}"

    def _manifest(self, epoch: int) -> Manifest | None:
        try:
            return Manifest.from_json(
                b"".join(self._files.read(f"{self._folder(epoch)}/{checkpoint.MANIFEST}"))
            )
        except checkpoint.NewerFormatError as error:
            raise ValueError(f"The checkpoint {self._folder(epoch)} {error}. Upgrade it.") from None
        except (OSError, ValueError, KeyError, TypeError):
            return None
