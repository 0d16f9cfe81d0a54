"""The checkpoint folder, as a worker reads it.

A *phase* is one `fit`, or one loop from its `restore` on. A program may have several, such as one for a model's head
and then one for all of it. A resumed program runs through them all again, and each finds the state that it had come to.
"""

import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tfos_feed._core import checkpoint
from tfos_feed._core.checkpoint import Found, Manifest, Moment, StorageError
from tfos_feed._worker import files
from tfos_feed._worker.checkpoints import items
from tfos_feed._worker.checkpoints.holdings import Holdings
from tfos_feed._worker.checkpoints.items import Items
from tfos_feed._worker.link import Link

# A program may call `fit` for each epoch. Past so many, a phase keeps a checkpoint only if no later one has its model.
_PHASES_KEPT = 8


@contextlib.contextmanager
def storage_errors(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not checkpoint.may_pass(error):
            raise
        raise StorageError(f"Cannot {what}: {error}") from error


@dataclass(frozen=True)
class Start:
    """Where a phase goes on."""

    moment: Moment
    manifest: Manifest | None  # None if the phase is over, since a later one has a checkpoint.
    is_own: bool  # False where only the weights are for this phase, and not the state of its callbacks.


class Folder:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.earlier: list[int | None] = []  # As in `Manifest`.
        self.first_epoch = 0
        self.has_saved = False
        self.adapted: list[Any] = []  # What `feed.adapt` has learnt, for each layer in turn.
        self.histories: list[list[Any]] = []  # For each phase, its epochs and their logs.
        self._last_epoch: int | None = 0  # The current phase's entry for `earlier`.
        self._holdings: Holdings | None = None  # What that checkpoint is of.
        self._read: tuple[Moment, Items] | None = None

    @functools.cached_property
    def found(self) -> Found | None:
        """None without a `checkpoint_dir`."""
        return self._link.recovery.checkpoints()

    @functools.cached_property
    def carried_over(self) -> Items:
        """The newest checkpoint's items that concern all phases."""
        manifest = self.found and self.found.newest
        stored = self.read(manifest.moment) if manifest else {}
        return {name: stored.get(name, []) for name in ("adapted", "histories")}

    def path(self, moment: Moment) -> str:
        assert self.found
        return f"{self.found.root}/{checkpoint.folder_name(*moment)}"

    def read(self, moment: Moment) -> Items:
        if self._read is None or self._read[0] != moment:
            self._read = None
            with storage_errors(f"read the checkpoint {self.path(moment)}"):
                local = files.download(self._link, f"{self.path(moment)}/{checkpoint.STATE}")
            self._read = moment, items.read(local)
            shutil.rmtree(os.path.dirname(local))
        return self._read[1]

    def forget(self) -> None:
        """Frees what was read."""
        self._read = None

    def begin_phase(self, holdings: Holdings) -> Start | None:
        assert self.found
        manifest, phase = self.found.newest, len(self.histories)
        if phase:
            is_superseded = phase > _PHASES_KEPT and self._holdings and self._holdings.are_same_as(holdings)
            self.earlier.append(None if is_superseded else self._last_epoch)
        self._last_epoch, self._holdings = 0, None
        self.histories.append([])
        if manifest is None or self.has_saved:
            return None
        # What resumes a finished run may be another program, whose phases are not that run's.
        earlier = None if self.found.has_finished and manifest.earlier else manifest.earlier
        if earlier is not None and phase > len(earlier):
            return None
        self.first_epoch = manifest.first_epoch
        if self.found.has_finished and manifest.micro_batch is not None:
            # A stream has no last epoch. Its next run counts from 0 again, and goes on with the weights.
            self.first_epoch = manifest.epoch + bool(manifest.step)
            self.note(None if manifest.step else manifest.epoch, holdings)
            return Start(manifest.moment, manifest, is_own=False)
        if earlier is not None:
            self.earlier = list(earlier[:phase])
            self.histories[phase] = self.carried_over["histories"][phase]
        if earlier is None or phase == len(earlier):
            self.note(None if manifest.step else manifest.epoch, holdings)
            return Start(manifest.moment, manifest, is_own=True)
        if earlier[phase] == 0:
            return None
        standing_in = next(((epoch, 0) for epoch in earlier[phase:] if epoch), manifest.moment)
        return Start(standing_in, None, is_own=earlier[phase] is not None)

    def check_all_phases_came(self) -> None:
        """When `map_fun` has returned."""
        found = self.found if self.histories and not self._link.terminated else None
        if (
            found
            and found.newest
            and not found.has_finished
            and len(self.histories) <= len(found.newest.earlier or ())
        ):
            raise ValueError(
                f"The checkpoint {self.path(found.newest.moment)} is from a later fit or loop than this program has "
                "come to, so the model is that of an earlier one. Run the program that made it, or use resume=False."
            )

    def note(self, epoch: int | None, holdings: Holdings) -> None:
        """The current phase has a checkpoint after so many epochs."""
        self._last_epoch, self._holdings = epoch, holdings
