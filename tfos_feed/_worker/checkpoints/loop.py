"""A training loop's calls: `restore` once, `step` after each step, and `save` after each epoch."""

import itertools
import threading
from typing import Any

from tfos_feed._core.checkpoint import Manifest
from tfos_feed._worker.checkpoints import saver as saving
from tfos_feed._worker.checkpoints.folder import Start
from tfos_feed._worker.checkpoints.holdings import Holdings, Mismatch, Variable
from tfos_feed._worker.checkpoints.items import Items
from tfos_feed._worker.checkpoints.moments import Moments
from tfos_feed._worker.checkpoints.saver import Saver, Snapshot
from tfos_feed.errors import DataError

_NOT_EXACT = (
    "the rest of this epoch may repeat or miss rows. Before the checkpoint, the input changed, the workers took "
    "unequal batches, or the dataset was filtered, shuffled or batched again after the feed."
)
_STARTS_OVER = (
    "the checkpoint was made inside a pass, and does not know which of its rows had been trained on. The weights go "
    "on, and that pass starts over. To resume exactly, read with feed.batches or feed.dataset, and in a loop of your "
    "own call step() after each step."
)
_MICRO_BATCH_STARTS_OVER = (
    "the checkpoint was made inside a micro-batch, so some of its rows are trained on again."
)
ONE_BATCH_A_STEP = (
    "With checkpoints, a stream gives its next micro-batch only when this one has been trained on and saved. So each "
    "step has to take one batch of the feed, and must not wait for the next."
)

_timers = itertools.count()


class Loop:
    def __init__(self, saver: Saver, every_steps: int | None, every_seconds: float | None) -> None:
        super().__init__()
        self._saver, self._folder, self._position = saver, saver.folder, saver.position
        self._link = saver.position.link
        if self._folder.found is None:
            raise ValueError("ctx.checkpoint_callback() needs TFCluster.run(..., checkpoint_dir=...).")
        self._link.recovery.resuming()
        self._owners: tuple[Any, Any] | None = None
        self._start: Start | None = None
        self._epoch = self._step = 0  # The epochs that are done, and the steps of the next.
        self._counts_steps = self._is_due = self._has_checkpoint = False
        self._thread = threading.current_thread()
        self._every_steps, self._moments = every_steps, None
        self._position.wants_ids |= bool(every_steps or every_seconds)
        if every_seconds:
            self._moments = Moments(self._link, f"checkpoint timer {next(_timers)}", every_seconds)

    def restore(self, model: Any, optimizer: Any = None) -> int:
        """Loads the newest checkpoint, if there is one, and returns how many epochs it has done.

        Every worker calls it once before its loop, even on a first run. It also says what `save` and `step` save.

        Args:
            model: A model, layer, `tf.Module` or variable, or a list or dict of those. The optimizers that a model
                holds are saved with it.
            optimizer: An optimizer, or a list or dict of them.

        Raises:
            TypeError: For anything that a checkpoint cannot hold.
        """
        holdings = Holdings(model, optimizer)
        if holdings.is_built and not (holdings.variables or holdings.optimizers):
            raise TypeError(
                "restore was given no variables, so a checkpoint would be empty. Make them first."
            )
        if self._owners and not (self._has_checkpoint or holdings.are_same_as(Holdings(*self._owners))):
            raise TypeError(
                "A second restore would leave what the first was given unsaved. Give all in one call, as in "
                "restore([generator, critic], [its_optimizer, the_other])."
            )
        self._position.wants_ids = True
        self._begin(model, optimizer)
        self._put_back()
        self._folder.forget()
        return self._epoch if self._start else 0

    def save(self, epochs_done: int) -> None:
        """Saves what was given to `restore`. Every worker calls it after each epoch, and the chief writes."""
        position, link = self._position, self._link
        self._check_restored("save")
        if not self._counts_steps:
            position.trail.catch_up()
            position.stream.catch_up()
        # tf.data may have read a pass to its end, some batches ahead of the steps.
        in_a_pass = position.is_in_a_pass() or (
            position.trail.has_untrained_end and not link.pipelines.regroup
        )
        self._end_epoch(
            epochs_done, in_a_pass, knows_rows=self._counts_steps or not link.pipelines.may_read_ahead
        )

    def step(self) -> None:
        """Every worker calls it after each of its steps, that is, once for each batch."""
        self._check_restored("step")
        self._counts_steps = True
        self._count(1)
        self._save_if_due()

    def _begin(self, model: Any, optimizer: Any) -> None:
        position, folder = self._position, self._folder
        self._owners, self._thread = (model, optimizer), threading.current_thread()
        self._start = start = folder.begin_phase(Holdings(model, optimizer))
        self._has_checkpoint, self._is_due = start is not None, False
        position.trail.forget_ended()
        position.on_micro_batch_read = self._micro_batch_read
        self._epoch, self._step = position.saved, 0
        if start and start.moment[0] >= folder.first_epoch:
            self._epoch, self._step = start.moment[0] - folder.first_epoch, start.moment[1]
        if start and start.manifest:
            position.saved = self._epoch
            self._go_on_from(start.manifest)

    def _go_on_from(self, manifest: Manifest) -> None:
        self._position.go_on_from(manifest)
        if self._link.rank == 0 and manifest.starts_over:
            self._link.warn(_STARTS_OVER if manifest.micro_batch is None else _MICRO_BATCH_STARTS_OVER)
        elif self._link.rank == 0 and manifest.rest and not manifest.rest.exact:
            self._link.warn(_NOT_EXACT)

    def _put_back(self) -> None:
        if self._start is None:
            return
        assert self._owners
        holdings, stored = Holdings(*self._owners), self._folder.read(self._start.moment)
        if not holdings.is_built:
            raise ValueError(
                "A checkpoint can only be restored into a model that is built: give it a keras.Input."
            )
        try:
            holdings.put_back(stored, self._build)
            self._put_back_more(holdings, stored)
        except Mismatch as how:
            raise ValueError(
                f"The checkpoint {self._folder.path(self._start.moment)} is from a different model or optimizer: "
                f"{how}. Use another checkpoint_dir, or resume=False."
            ) from None
        if self._start.is_own:
            saving.put_back_random_state(stored, self._link.rank or 0)
        if self._start.manifest:
            self._folder.note(None if self._start.moment[1] else self._start.moment[0], holdings)

    @property
    def _is_over(self) -> bool:
        """A later phase has a checkpoint."""
        return self._start is not None and self._start.manifest is None

    def _end_epoch(self, epochs_done: int, in_a_pass: bool, knows_rows: bool = True) -> None:
        position = self._position
        if epochs_done <= position.saved:
            raise ValueError(
                f"Epoch {position.saved} has been saved, so epoch {epochs_done} cannot follow it. A checkpoint "
                "folder holds one run of epochs: give a second fit its initial_epoch."
            )
        self._epoch, self._step = epochs_done, 0
        if not self._is_over:
            position.saved = epochs_done
            self._save(in_a_pass, knows_rows)
            self._saver.wait()
        if not in_a_pass:
            position.trail.end_pass()

    def _count(self, steps: int) -> None:
        for _ in range(steps):
            self._position.trail.step()
            self._is_due |= self._position.stream.step() and self._position.keeps_offsets
        self._step += steps
        by_time = self._moments and self._moments.is_due_after(steps)
        self._is_due |= bool(by_time or (self._every_steps and self._step % self._every_steps < steps))

    def _save_if_due(self) -> None:
        # After a pass's last step, the epoch's own checkpoint is next, or else the next pass's first step.
        if self._is_due and not (self._position.trail.is_at_end or self._is_over):
            self._save(in_a_pass=True)

    def _save(self, in_a_pass: bool, knows_rows: bool = True) -> None:
        assert self._owners
        holdings, epoch = Holdings(*self._owners), self._folder.first_epoch + self._epoch
        snapshot = Snapshot(lambda: self._shared_items(holdings), lambda: self._own_items(holdings))
        self._saver.save((epoch, self._step), snapshot, in_a_pass, knows_rows)
        self._folder.note(None if self._step else epoch, holdings)
        self._has_checkpoint, self._is_due = True, False

    def _micro_batch_read(self) -> None:
        """The reader has come back for more. In the loop's own thread, no step can come before it has got some."""
        untrained = self._position.stream.untrained
        if untrained and threading.current_thread() is self._thread:
            if self._counts_steps:
                raise DataError(ONE_BATCH_A_STEP)
            self._count(untrained)
            self._save_if_due()

    def _check_restored(self, call: str) -> None:
        if not self._owners:
            raise ValueError(f"Call restore(model, optimizer) before {call}, even on a first run.")

    # A framework adds to these.

    def _build(self, optimizer: Any, variables: list[Variable]) -> None:
        optimizer.build(variables)

    def _shared_items(self, holdings: Holdings) -> Items:
        return holdings.items()

    def _own_items(self, holdings: Holdings) -> Items:
        return {}

    def _put_back_more(self, holdings: Holdings, stored: Items) -> None:
        """What `_shared_items` and `_own_items` have added."""
