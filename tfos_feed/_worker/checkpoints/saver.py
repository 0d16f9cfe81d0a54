"""Writes checkpoints. One in mid-epoch is written behind the training, and needs every worker's place."""

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from tfos_feed._core import checkpoint, order, row_sets
from tfos_feed._core.checkpoint import Manifest, Rest, StorageError
from tfos_feed._core.row_sets import RowSet
from tfos_feed._worker.passes.position import Position
from tfos_feed._worker.passes.trail import Place

Values = Callable[[], dict[str, np.ndarray]]


@contextlib.contextmanager
def storage_errors(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not checkpoint.may_pass(error):
            raise
        raise StorageError(f"Cannot {what}: {error}") from error


class Saver:
    def __init__(
        self, position: Position, root: str, arguments: str, saving_to: Callable[[str, bool], Any]
    ) -> None:
        self._position, self._link = position, position.link
        self._root, self._arguments, self._saving_to = root, arguments, saving_to
        self._behind: threading.Thread | None = None
        self._done: RowSet = {}  # Of all workers, in the pass of the last checkpoint.
        self._link.before_return.append(self.wait)

    def after_epoch(self, epoch: int, values: Values) -> None:
        self.wait()
        position = self._position
        if self._writes():
            with self._link.saving():
                self._write(values(), Manifest(epoch, "", "", position.cursor, max(epoch, position.epoch)))

    def in_epoch(self, epoch: int, step: int, values: Values) -> None:
        """Every worker calls it after the same step. It returns when the chief has a copy of the values."""
        place, position = self._position.trail.tell(), self._position
        if place and place.finished:
            return  # The epoch's own checkpoint is next.
        self.wait()
        with self._link.saving():
            copied = values() if self._writes() else None
        manifest = Manifest(epoch, "", "", position.cursor, place.number if place else position.epoch, step)
        self._behind = threading.Thread(
            target=self._complete, args=(manifest, place, copied), name="tfos_feed checkpoint", daemon=True
        )
        self._behind.start()

    def wait(self) -> None:
        """For the checkpoint before, so that at most one copy of the values is held."""
        if self._behind:
            with self._link.saving():
                self._behind.join()
            self._behind = None
            if self._link.reported:
                raise self._link.reported

    def _writes(self) -> bool:
        return self._link.rank == 0 and not self._link.terminated

    def _complete(
        self, manifest: Manifest, place: Place | None, values: dict[str, np.ndarray] | None
    ) -> None:
        try:
            places = self._link.gather("place", place)
            if values is not None and len(places) == self._link.briefing.workers:
                self._write(values, replace(manifest, rest=self._rest(places)))
        except Exception as error:
            with contextlib.suppress(OSError):  # The cluster may be ending.
                self._link.fail(error)

    def _rest(self, places: list[Any]) -> Rest | None:
        first, position = places[0], self._position
        if not all(place and place.pass_id == first.pass_id for place in places):
            return None
        if not first.told_before:
            self._done = position.rest.done if first.resumes and position.rest else {}
        self._done = reduce(row_sets.union, (place.done for place in places), self._done)
        partitions, marks, exact = self._link.passes.seen_of(first.pass_id)
        rows = [place.rows for place in places]
        exact &= not self._link.regroups and (not first.shuffle or order.is_a_prefix(rows))
        batch = sum(place.batch_size for place in places)
        return Rest(first.shuffle, first.skip + sum(rows), self._done, partitions, marks, exact, batch)

    def _write(self, values: dict[str, np.ndarray], manifest: Manifest) -> None:
        name = checkpoint.folder_name(*manifest.moment)
        with storage_errors(f"save the checkpoint {self._root}/{name}"):
            with self._saving_to(self._root, True) as published:
                (folder := Path(published, name)).mkdir()
                np.savez(folder / checkpoint.STATE, **values)  # type: ignore[arg-type]
                values.clear()
                whole = replace(
                    manifest, arguments=self._arguments, sha256=_sha256(folder / checkpoint.STATE)
                )
                (folder / checkpoint.MANIFEST).write_text(whole.to_json())
                self._link.recovery.may_save()
            self._link.recovery.checkpoint_saved(manifest.moment)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
