"""Writes checkpoints. All workers take part: each tells its place in the rows, and what state is its own."""

import contextlib
import hashlib
import pickle
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np

from tfos_feed._core import checkpoint, permutation, row_sets
from tfos_feed._core.checkpoint import Manifest, Moment, Rest
from tfos_feed._core.row_sets import RowSet
from tfos_feed._worker import files
from tfos_feed._worker.checkpoints import items
from tfos_feed._worker.checkpoints.folder import Folder, storage_errors
from tfos_feed._worker.checkpoints.items import Items
from tfos_feed._worker.passes.position import Position
from tfos_feed._worker.passes.trail import Trained


@dataclass(frozen=True)
class Snapshot:
    """How to copy the state of a training."""

    shared: Callable[[], Items]  # The same on all workers, so only the chief is asked.
    own: Callable[[], Items]


def own_items(stored: Items, rank: int) -> Items:
    """What `Snapshot.own` gave on that rank. A worker that has joined since gets the chief's."""
    everyones = stored.get("workers") or [{}]
    return everyones[0] | (everyones[rank] if rank < len(everyones) else {})


def put_back_random_state(stored: Items, rank: int) -> None:
    if rank < len(states := stored.get("random", [])):
        random.setstate(states[rank]["python"])
        np.random.set_state(states[rank]["numpy"])


class Saver:
    def __init__(self, position: Position) -> None:
        self.position, self.folder, self._link = position, Folder(position.link), position.link
        self._behind: threading.Thread | None = None
        self._done: RowSet = {}  # Of all workers, in the pass of the last checkpoint.
        self._link.before_return += [self.wait, self.folder.check_all_phases_came]

    def save(self, moment: Moment, snapshot: Snapshot, in_a_pass: bool, knows_rows: bool = True) -> None:
        """Every worker calls it after the same step. It returns when the chief has a copy of the state."""
        link, folder = self._link, self.folder
        if link.rank is None:
            return
        self.wait()
        place = self.position.trail.tell() if knows_rows else None
        manifest = self._manifest(moment, place, in_a_pass)
        with link.saving():
            own, shared = snapshot.own(), None
            if link.rank == 0 and not link.terminated:
                histories = [list(each) for each in folder.histories]
                shared = snapshot.shared() | {"adapted": list(folder.adapted), "histories": histories}
        state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        folder.has_saved = True
        self._behind = threading.Thread(
            target=self._complete,
            args=(manifest, shared, own, (place, state)),
            name="tfos_feed checkpoint",
            daemon=True,
        )
        self._behind.start()

    def wait(self) -> None:
        """Until the last checkpoint is stored. So at most one copy of the state is held."""
        if self._behind:
            with self._link.saving():
                self._behind.join()
            self._behind = None
            if self._link.reported:
                raise self._link.reported

    def _manifest(self, moment: Moment, place: Trained | None, in_a_pass: bool) -> Manifest:
        """An open pass starts over, unless `_rest` finds what is left of it."""
        position, folder = self.position, self.folder
        assert folder.found
        cursor, micro_batch = position.cursor, None
        if position.keeps_offsets:
            passes, in_a_pass, micro_batch = 0, not position.stream.is_between, position.stream.last_whole
        elif place and place.finished:
            passes, in_a_pass = place.number + 1, False
        elif place and in_a_pass:
            passes, cursor = place.number, place.cursor
        else:
            passes = position.epoch if in_a_pass else position.next_number()
        return Manifest(
            epoch=moment[0],
            arguments=folder.found.arguments,
            sha256="",
            cursor=cursor,
            passes=passes,
            step=moment[1],
            starts_over=in_a_pass,
            entropy=self._link.briefing.entropy,
            earlier=tuple(folder.earlier),
            first_epoch=folder.first_epoch,
            micro_batch=micro_batch,
        )

    def _complete(
        self, manifest: Manifest, shared: Items | None, own: Items, told: tuple[Trained | None, Items]
    ) -> None:
        link = self._link
        try:
            places, states = zip(*link.gather("place", told), strict=True)
            workers = self._everyones(own)
            is_whole = len(places) == link.briefing.workers
            if shared is not None and (is_whole or not manifest.step):
                rest = self._rest(places) if manifest.starts_over and is_whole else None
                shared |= {"workers": workers, "random": list(states)}
                self._write(
                    shared, replace(manifest, rest=rest, starts_over=manifest.starts_over and not rest)
                )
        except Exception as error:
            with contextlib.suppress(OSError):  # The cluster may be ending.
                link.fail(error)

    def _everyones(self, own: Items) -> list[Items]:
        """The chief's, and of each other worker's what differs from that."""
        digests = {name: hashlib.sha256(pickle.dumps(item)).digest() for name, item in own.items()}
        chiefs = self._link.gather("digests", digests)[0]
        differing = {name: item for name, item in own.items() if digests[name] != chiefs.get(name)}
        return [own, *self._link.gather("own", differing)[1:]]

    def _rest(self, places: tuple[Trained, ...]) -> Rest | None:
        first, position = places[0], self.position
        if not all(place and place.pass_id == first.pass_id for place in places):
            return None
        if not first.told_before:
            self._done = position.rest.done if first.resumes and position.rest else {}
        self._done = reduce(row_sets.union, (place.done for place in places), self._done)
        partitions, marks, exact = self._link.passes.seen_of(first.pass_id)
        rows = [place.rows for place in places]
        exact &= not self._link.pipelines.regroup and (not first.shuffle or permutation.is_a_prefix(rows))
        batch = sum(place.batch_size for place in places)
        return Rest(first.shuffle, first.skip + sum(rows), self._done, partitions, marks, exact, batch)

    def _write(self, state: Items, manifest: Manifest) -> None:
        link, found = self._link, self.folder.found
        assert found
        with storage_errors(f"save the checkpoint {self.folder.path(manifest.moment)}"):
            with files.output_dir(link, found.root, publishes=True) as published:
                (folder := Path(published, checkpoint.folder_name(*manifest.moment))).mkdir()
                items.write(folder / checkpoint.STATE, state)
                state.clear()
                manifest = replace(manifest, sha256=_sha256(folder / checkpoint.STATE))
                (folder / checkpoint.MANIFEST).write_text(manifest.to_json())
                link.recovery.may_save()
            link.recovery.checkpoint_saved(replace(manifest, rest=None))


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()
