"""The feed, as `map_fun` sees it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfos_feed._columns.request import ColumnChoice, PerColumn, Request
from tfos_feed._columns.shaping import Shaper
from tfos_feed._core import dealing, options, steps
from tfos_feed._core.messages import Name, Round
from tfos_feed._core.nest import Nest
from tfos_feed._tfos.next_batch import QueueRows
from tfos_feed._wire.queues import Manager
from tfos_feed._worker.batches.batching import Batch, made_by
from tfos_feed._worker.framework import FedRows
from tfos_feed._worker.manager import WorkerManager
from tfos_feed._worker.passes import as_batches
from tfos_feed._worker.passes.position import Position
from tfos_feed.errors import ClusterError, DataError

if TYPE_CHECKING:
    import keras
    import tensorflow as tf

_MOST_EMPTY_PASSES = 100_000
_IMMUTABLE = {int, float, bool, str, bytes, type(None)}


def _own(result: Any) -> Any:
    """A copy, with arrays in place of tensors."""
    kind = type(result)
    if kind in _IMMUTABLE or isinstance(result, np.number):
        return result
    if kind is np.ndarray and not result.dtype.hasobject:
        return result.copy()
    if kind in (tuple, list):
        is_flat = _IMMUTABLE.issuperset(map(type, result))
        return kind(result if is_flat else map(_own, result))
    if kind is dict:
        return {key: _own(value) for key, value in result.items()}
    return _own(result.numpy()) if hasattr(result, "numpy") else copy.deepcopy(result)


class Batches:
    """What the training rows, the validation rows and further inputs have in common."""

    def __init__(self, mgr: Manager, qname: str, extra: str | None = None) -> None:
        self._mgr, self._qname, self._extra = mgr, qname, extra

    def batches(
        self,
        batch_size: int,
        *,
        columns: ColumnChoice = None,
        drop_remainder: bool = False,
        shuffle: int = 0,
        seed: int | None = None,
        fill_null: PerColumn = None,
        dtypes: PerColumn = None,
        pad: PerColumn = None,
        truncate: PerColumn = None,
    ) -> Iterator[Nest]:
        """One pass over this worker's rows, as NumPy batches. All workers get the same number of them.

        A batch has the shape of a row, with a leading axis: a dict of arrays for a DataFrame's rows, a tuple for
        tuples. The last four options take one value for all columns, or a dict by column.

        Args:
            batch_size: The most rows in a batch of this worker.
            columns: Which columns, by name or position, arranged in tuples and dicts. Those in a list are stacked
                into one matrix. "a.b" is a struct's field or a map's key.
            drop_remainder: Leaves out the last rows, so that all batches are full.
            shuffle: True for a uniform shuffle of the whole input, or the rows in a buffer of each worker.
            seed: Makes the shuffle the same in every run.
            fill_null: Replaces nulls, which are otherwise a `DataError`. A number also replaces NaN.
            dtypes: A type to cast to, "ragged" for arrays of varying length, or "sparse" for sparse vectors.
            pad: Pads arrays to this length, or with True to the longest in the batch.
            truncate: Keeps so many of each array's first items, or if it is negative of its last.

        Example:
            for x, y in feed.batches(64, columns=(["age", "income"], "label"), shuffle=True):
                ...
        """
        request = Request(
            batch_size, columns, drop_remainder, shuffle, seed, fill_null, dtypes, pad, truncate
        )
        shaper = Shaper(request, self._warn)
        return made_by(shaper.batches, self._read(request, shaper, looking=False))

    def dataset(
        self,
        batch_size: int,
        *,
        columns: ColumnChoice = None,
        drop_remainder: bool = False,
        shuffle: int = options.NO_SHUFFLE,
        seed: int | None = None,
        fill_null: PerColumn = None,
        dtypes: PerColumn = None,
        pad: PerColumn = None,
        map: Callable[..., Any] | None = None,
        truncate: PerColumn = None,
    ) -> tf.data.Dataset:
        """The rows as a `tf.data.Dataset` of batches. Each iteration is one pass.

        It takes the arguments of `batches`, and waits for the first rows, to learn their types. `map` is applied to
        each row, in parallel. Unless `shuffle` is given here, Keras's `fit` shuffles as its own `shuffle` says.

        Example:
            model.fit(feed.dataset(64, columns=("image", "label")), epochs=feed.num_epochs)
        """
        request = Request(
            batch_size, columns, drop_remainder, shuffle, seed, fill_null, dtypes, pad, truncate
        )
        options.optional_function("map", map)
        framework, shaper = self._node._framework, Shaper(request, self._warn)
        if self._scores():
            return framework.dataset(request, shaper, self._read, map, None)
        framework.before_a_dataset()
        self._round()
        rows = FedRows(lambda: self._round().stream, self._known_steps, self._on_training)
        return framework.dataset(request, shaper, self._read, map, rows)

    def _warn(self, text: str) -> None:
        """All training workers see the same kind of rows, so one says it."""
        if not self._position.link.rank or self._position.round is None:
            self._position.link.warn(text)

    def _scores(self) -> bool:
        return False

    @property
    def _node(self) -> WorkerManager:
        if not isinstance(self._mgr, WorkerManager):
            raise ClusterError(
                "Only next_batch works on a Manager of your own. Use ctx.mgr, or ctx.get_data_feed()."
            )
        return self._mgr

    @property
    def _position(self) -> Position:
        return self._node._position

    def _round(self) -> Round:
        """The current `train` call, waiting for the first."""
        self._wait_for_work()
        if self._position.round is None:
            if self._node._rows.scoring.rows_left:
                raise DataError(
                    "The driver has called inference(), whose rows are read through a feed with train_mode=False."
                )
            raise DataError("There are no rows: the feed has ended before any call to train().")
        self._position.check_queue(self._qname)
        return self._position.round

    def _wait_for_work(self) -> None:
        rows = self._node._rows
        if (
            self._position.round is None
            and not (rows.scoring.rows_left or rows.done)
            and rows.wait(self._qname) == "items"
        ):
            raise DataError("Items that user code puts on a queue are read with next_batch.")

    def _read(self, request: Request, shaper: Shaper, looking: bool) -> Generator[Batch, None, None]:
        self._round()
        yield from as_batches.validation(self._position, request, shaper, self._extra)

    def _known_steps(self, request: Request) -> int | None:
        totals = as_batches.validation_share(self._position, request, self._extra).totals or ()
        return steps.plan(totals, 0, request.batch_size, request.drop_remainder).steps

    def _on_training(self) -> None:
        """Called when a dataset has given more than a look."""


class _NoSuchInput(KeyError, ValueError):
    __str__ = Exception.__str__


class _Extra(Mapping[str, Batches]):
    """The further inputs of the current `train` call."""

    def __init__(self, feed: Batches) -> None:
        self._feed = feed

    def __getitem__(self, name: str) -> Batches:
        if name not in list(self):
            raise _NoSuchInput(f"train was given no extra input {name!r}. Its extra inputs are {list(self)}.")
        return Batches(self._feed._mgr, self._feed._qname, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._feed._round().extra)

    def __len__(self) -> int:
        return len(self._feed._round().extra)


def _places_by_tensor(mapping: Mapping[str, str]) -> dict[str, list[int]]:
    """Rows have the columns in sorted order. Several for one tensor are stacked in the mapping's order."""
    places = {column: at for at, column in enumerate(sorted(mapping))}
    found: dict[str, list[int]] = {mapping[column]: [] for column in places}
    for column, tensor in mapping.items():
        found[tensor].append(places[column])
    return found


class DataFeed(Batches):
    """A worker's share of the rows. Get it from `ctx.get_data_feed()`, which describes the arguments.

    Read it with `dataset` for Keras, with `batches` for NumPy, or row by row with `next_batch`.

    Attributes:
        validation: Has `batches` and `dataset` over the rows of `train(validation=...)`.
        extra: The same for each name in `train(extra=...)`.
    """

    def __init__(
        self,
        mgr: Manager,
        train_mode: bool = True,
        qname_in: str = "input",
        qname_out: str = "output",
        input_mapping: Mapping[str, str] | None = None,
    ) -> None:
        if mgr.get_queue(qname_in) is None:
            raise ValueError(f"There is no queue {qname_in!r}: name it in TFCluster.run(..., queues=...).")
        super().__init__(mgr, qname_in)
        self.mgr, self.train_mode, self.qname_in, self.qname_out = mgr, train_mode, qname_in, qname_out
        self.input_tensors = (
            None if input_mapping is None else [input_mapping[c] for c in sorted(input_mapping)]
        )
        self._places = _places_by_tensor(input_mapping or {})
        self.validation = Batches(mgr, qname_in)
        self.extra: Mapping[str, Batches] = _Extra(self.validation)
        self._rows = mgr._rows if isinstance(mgr, WorkerManager) else QueueRows(mgr)
        self._empty_passes = 0

    @property
    def num_epochs(self) -> int:
        """What `train` was given, or 1 if it leaves that to the workers."""
        return self._round().epochs_wanted(as_rows=False)

    @property
    def columns(self) -> list[Name]:
        """The names of the columns, or a tuple's positions."""
        self._round()
        return list(self._position.fact("columns"))

    @property
    def num_rows(self) -> int:
        """The rows of all workers together. Spark counts them once, when this is first read."""
        self._round()
        rows, self._position.counted = int(self._position.fact("count")), True
        return rows

    def steps_per_epoch(self, batch_size: int, drop_remainder: bool = False) -> int:
        """How many batches of this size each worker gets in an epoch. It has the rows counted."""
        options.whole("batch_size", batch_size, 1)
        return self._steps(self.num_rows, batch_size, drop_remainder)

    def next_round(self) -> bool:
        """Waits for another `train` call (True), or for `shutdown` (False)."""
        position = self._position
        position.leave(for_good=True)
        return not position.link.terminated and isinstance(position.wait(None), Round)

    def adapt(
        self, layers: Mapping[Any, keras.Layer], *, fill_null: PerColumn = None, truncate: PerColumn = None
    ) -> None:
        """Adapts Keras preprocessing layers to all rows, with the same state on every worker. All workers call it.

        Args:
            layers: A dict from a column to its layer, or from a tuple of columns to a layer or a `FeatureSpace`.
            fill_null, truncate: As in `batches`.

        Example:
            feed.adapt({"city": keras.layers.StringLookup(), "age": keras.layers.Normalization(axis=None)})
        """
        self._round()
        self._node._framework.adapt(self._node._saver, layers, fill_null, truncate)

    def next_batch(self, batch_size: int) -> Any:
        """Up to `batch_size` rows as they were sent; with an `input_mapping`, a dict of lists."""
        if type(batch_size) is not int or batch_size < 1:
            batch_size = options.whole("batch_size", batch_size, 1)
        rows = self._rows.next_batch(batch_size, self.qname_in, self.train_mode)
        if self.input_tensors is None:
            return rows
        try:
            return {
                tensor: [[row[at] for at in places] if places[1:] else row[places[0]] for row in rows]
                for tensor, places in self._places.items()
            }
        except (LookupError, TypeError):
            raise DataError(
                f"input_mapping needs rows with the {len(self.input_tensors)} columns by position."
            ) from None

    @property
    def done_feeding(self) -> bool:
        """The same as `should_stop()`."""
        return self._rows.should_stop()

    @done_feeding.setter
    def done_feeding(self, done: bool) -> None:
        self._rows.done = done

    def should_stop(self) -> bool:
        """True once `next_batch` has met the end of the rows, or the feed has been stopped."""
        return self._rows.should_stop()

    def batch_results(self, results: Iterable[Any]) -> None:
        """One result for each row that was read, in the same order."""
        if isinstance(results, Mapping):
            raise DataError(
                "batch_results takes one result for each row, and a dict of outputs is not that: zip its values."
            )
        # Copies, as the results are sent later, and their buffer may be used again before then.
        listed = [_own(result) for result in (_own(results) if hasattr(results, "numpy") else results)]
        if listed:
            self._rows.batch_results(listed, self.qname_out)

    def terminate(self) -> None:
        """This worker wants no more rows. Works from any thread."""
        self._rows.terminate(self.qname_in)

    def _read(self, request: Request, shaper: Shaper, looking: bool) -> Generator[Batch, None, None]:
        link = self._position.link
        if link.stop.reached:
            self._position.terminate()
        if link.terminated:
            self._empty_passes += 1
            if self._empty_passes > _MOST_EMPTY_PASSES:
                raise ClusterError(
                    "The feed has been stopped, and map_fun keeps opening passes. Check feed.should_stop()."
                )
            return
        self._wait_for_work()
        if self._is_scoring():
            yield from as_batches.scoring(self._node._rows, self.qname_in, request, shaper, looking)
            return
        self._round()
        self._position.batched_by = self
        yield from as_batches.training(self._position, request, shaper, looking)

    def _scores(self) -> bool:
        if self.train_mode:
            self._node._framework.before_a_dataset()  # While Spark starts.
        self._wait_for_work()
        return self._is_scoring()

    def _is_scoring(self) -> bool:
        """After training, a feed of its own with `train_mode=False` is for the rows of `inference`."""
        if self._position.round is None:
            return bool(self._node._rows.scoring.rows_left) or not self.train_mode
        return not self.train_mode and self._position.batched_by not in (None, self)

    def _known_steps(self, request: Request) -> int | None:
        rows = self._position.link.passes.counted(self._round().number)
        self._position.counted |= rows is not None
        return None if rows is None else self._steps(rows, request.batch_size, request.drop_remainder)

    def _steps(self, rows: int, batch_size: int, drop_remainder: bool) -> int:
        workers = self._position.link.briefing.workers
        dealing.check_enough(rows, workers)
        return steps.steps_per_epoch(rows, workers, batch_size, drop_remainder)

    def _on_training(self) -> None:
        self._node._framework.warn_if_training_apart()
