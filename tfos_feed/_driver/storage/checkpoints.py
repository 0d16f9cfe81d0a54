"""The driver's care of `checkpoint_dir`: whether it may be resumed, from where, and what to keep."""

import contextlib
import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from tfos_feed._core import checkpoint
from tfos_feed._core.checkpoint import Found, Manifest, Moment
from tfos_feed._core.log import log
from tfos_feed._driver.storage.claim import Claim
from tfos_feed._driver.storage.publication import Publication, check_writable
from tfos_feed._spark.files import ChecksumError, Storage
from tfos_feed.errors import ClusterError

_PAUSES = 0.5, 1.0, 2.0, 4.0  # Between the tries of a read.
_DAMAGE = FileNotFoundError, IsADirectoryError, NotADirectoryError, ChecksumError

_T = TypeVar("_T")
_calls: Counter[str] = Counter()  # How many clusters this program has started on each folder.


class HoldsCheckpoints(ValueError):
    """Its argument is the problem, without the cure."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} Give resume=True to go on from them, or resume=False to delete them and start afresh, "
            "or choose another folder."
        )


class Checkpoints:
    def __init__(
        self, storage: Storage, uri: str | None, tf_args: Any = None, resume: bool | None = None
    ) -> None:
        self._storage, self._uri = storage, uri
        self._finished_at: Moment | None = None  # The last checkpoint of an earlier run that ended well.
        if uri is None:
            return
        check_writable(storage, uri, "checkpoint_dir")
        self._files, self._root = storage.resolve(uri)
        self._arguments = checkpoint.fingerprint(tf_args)
        self._claim = self._patiently(lambda: Claim(self._files, self._root))
        _calls[self._root] += 1
        try:
            self._patiently(lambda: self._take_over(resume))
        except BaseException:
            self.release()
            raise

    def found(self, newest: Manifest | None) -> Found | None:
        has_finished = newest is not None and newest.moment == self._finished_at
        return None if self._uri is None else Found(self._root, self._arguments, newest, has_finished)

    @property
    def stream_folder(self) -> str | None:
        return None if self._uri is None else f"{self._root}/{checkpoint.STREAM}"

    def check_claim(self) -> None:
        self._claim.check()

    def release(self) -> None:
        if self._uri is not None:
            self._claim.release()

    def newest(self) -> Manifest | None:
        """The last checkpoint that is whole. One that cannot be read is an error, as it may well be whole."""
        if self._uri is None:
            return None
        self._patiently(self.check_claim)
        for moment in self._patiently(self._moments):
            if manifest := self._patiently(partial(self._if_whole, moment)):
                return manifest
            log.warning(
                "The checkpoint %s is damaged; falling back to the one before, if any.", self._folder(moment)
            )
        return None

    def prune(self, saved: Manifest) -> None:
        for moment in checkpoint.to_delete(self._moments(), saved):
            self._files.delete(self._folder(moment))

    def mark_finished(self) -> None:
        if self._uri is not None and self._claim.is_held() and self._moments():
            with contextlib.closing(Publication(self._storage, self._root)) as publication:
                publication.add(checkpoint.FINISHED, is_folder=False)
                publication.write(json.dumps({"format": checkpoint.FORMAT}).encode())
                publication.commit()
        self.release()

    def _take_over(self, resume: bool | None) -> None:
        finished, attempt = f"{self._root}/{checkpoint.FINISHED}", f"{self._root}/{checkpoint.ATTEMPT}"
        stream = f"{self._root}/{checkpoint.STREAM}"
        ids = self._storage.application_attempt
        now = ids and {"application": ids[0], "attempt": ids[1], "call": _calls[self._root]}
        with contextlib.suppress(*_DAMAGE, ValueError):
            if now and checkpoint.is_same_run(json.loads(b"".join(self._files.read(attempt))), now):
                log.warning(
                    "An earlier attempt of this application began this run, so it goes on from there."
                )
                self._files.delete(finished)
                return
        if resume is None and self._moments():
            manifests = filter(None, map(self._manifest, self._moments()))
            if self._files.stat(finished) and not self._files.stat(stream):
                self._refuse("a run that has finished")
            if next((each.arguments for each in manifests), self._arguments) != self._arguments:
                self._refuse("a run with other tf_args")
        if resume is False:
            for folder in [stream, *map(self._folder, self._moments())]:
                self._files.delete(folder)
        if self._files.stat(finished):
            self._finished_at = next(iter(self._moments()), None)
        self._files.delete(finished)
        self._files.delete(attempt)
        if now:
            with self._files.writer(attempt) as write:
                write(json.dumps({"format": checkpoint.FORMAT, **now}).encode())

    def _patiently(self, read: Callable[[], _T]) -> _T:
        for pause in _PAUSES:
            try:
                return read()
            except OSError as error:
                log.warning(
                    "Cannot read the checkpoints in %s; trying again in %g s: %s", self._root, pause, error
                )
                time.sleep(pause)
        try:
            return read()
        except OSError as error:
            failure = ClusterError(
                f"Cannot read the checkpoints in {self._root}, which are left as they are: {error}"
            )
            failure.retryable = checkpoint.may_pass(error)
            raise failure from error

    def _refuse(self, whose: str) -> None:
        raise HoldsCheckpoints(f"checkpoint_dir {self._root} holds the checkpoints of {whose}.")

    def _moments(self) -> list[Moment]:
        """Newest first."""
        moments = (checkpoint.moment_of(entry.name) for entry in self._files.list(self._root))
        return sorted(filter(None, moments), reverse=True)

    def _folder(self, moment: Moment) -> str:
        return f"{self._root}/{checkpoint.folder_name(*moment)}"

    def _if_whole(self, moment: Moment) -> Manifest | None:
        manifest, digest = self._manifest(moment), hashlib.sha256()
        with contextlib.suppress(*_DAMAGE):
            for piece in self._files.read(f"{self._folder(moment)}/{checkpoint.STATE}"):
                digest.update(piece)
        return (
            manifest
            if manifest and (manifest.moment, manifest.sha256) == (moment, digest.hexdigest())
            else None
        )

    def _manifest(self, moment: Moment) -> Manifest | None:
        try:
            return Manifest.from_json(
                b"".join(self._files.read(f"{self._folder(moment)}/{checkpoint.MANIFEST}"))
            )
        except checkpoint.NewerFormatError as error:
            raise ValueError(f"The checkpoint {self._folder(moment)} {error}. Upgrade it.") from None
        except _DAMAGE:
            return None
