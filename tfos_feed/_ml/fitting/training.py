"""An estimator's fit on a worker. All that could fail after the last epoch is tried before the first."""

from __future__ import annotations

import contextlib
import inspect
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tensorflow as tf
from tensorflow import keras

from tfos_feed._ml import graph, probe
from tfos_feed._ml.fitting import goals, keras_copy
from tfos_feed._ml.fitting.callbacks import EndIfInterrupted, Interrupted, StopIfNotFinite
from tfos_feed._ml.forward import Forward, Tensors
from tfos_feed._ml.job import Facts, Fitted, Training, WrongParam
from tfos_feed._tensorflow import dataset as datasets

if TYPE_CHECKING:
    from tfos_feed._worker.context import Context
    from tfos_feed._worker.feed import Batches, DataFeed

    Totals = list[tuple[keras.Variable, tf.Tensor]]


def fit(job: Training, ctx: Context) -> Fitted | None:
    options, feed, link = job.strategy_options, ctx.get_data_feed(), ctx._link
    strategy = ctx.strategy(**(options() if callable(options) else options))
    with graph.noting_resources() as resources:
        with strategy.scope():
            model = _built(job, feed, link.briefing.entropy)
        x, *rest = datasets.first_batch(_dataset(job, feed, job.labels))
        with strategy.scope():  # The first call may make variables.
            forward = Forward(model, lambda: _dataset(job, feed, job.labels).element_spec[0])
            results = forward.predict(x)
        labels = None if job.labels is None else rest[0]
        goal = goals.check(job, model, forward, results, labels)

        def write_graph(totals: Totals) -> dict[str, bytes]:
            with link.saving(), _metrics_at_rest(model, totals):
                return _graph_files(job, forward, resources, link.setup.folder)

        totals = _totals(model)
        if ctx.is_chief:
            write_graph(totals)
        training = _dataset(job, feed, goal.label_columns, goal.encode)
        unshuffled = replace(job, feed_options=job.feed_options | {"shuffle": 0, "drop_remainder": False})
        validation = (
            _dataset(unshuffled, feed.validation, goal.label_columns, goal.encode) if job.validates else None
        )
        users = job.callbacks() if job.callbacks else ()
        finite = StopIfNotFinite()
        callbacks = [EndIfInterrupted(link), *users, finite, ctx.report_callback()]
        if job.checkpoints:
            callbacks.append(ctx.checkpoint_callback())
        warnings.filterwarnings(
            "ignore", "Your input ran out of data"
        )  # Keras says that of an interrupted epoch.
        with contextlib.suppress(Interrupted):
            model.fit(
                training, validation_data=validation, epochs=feed.num_epochs, callbacks=callbacks, verbose=0
            )
        finite.check_weights()
        totals = _totals(model)
        if not ctx.is_chief:
            return None
        files = write_graph(totals)
    logs = {name: [_plain(value) for value in values] for name, values in model.history.history.items()}
    with link.saving(), _metrics_at_rest(model, totals), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras guesses at what its format may lose, and this finds out.
        copy = keras_copy.checked(model, forward, x, link.setup.folder)
    facts = Facts(logs, goal.logits, goal.units, goal.outputs, copy.row_bytes, copy.why_not, copy.probe)
    return Fitted(files, copy.file, copy.loading, facts)


def _built(job: Training, feed: DataFeed, entropy: int) -> keras.Model:
    # With one seed, all workers' layers draw the same constants.
    keras.utils.set_random_seed(entropy % 2**31 if job.seed is None else job.seed)
    takes_feed = "feed" in inspect.signature(job.build).parameters
    model = job.build(**job.hyperparameters, **({"feed": feed} if takes_feed else {}))
    if getattr(model, "optimizer", None) is None:
        raise TypeError(f"build has to return a compiled Keras model, and it gave {model!r}.")
    return model


def _totals(model: keras.Model) -> Totals:
    """All workers call it, since a metric's variable is a sum over them."""
    return [(each, tf.constant(each.numpy())) for metric in model.metrics for each in metric.variables]


@contextlib.contextmanager
def _metrics_at_rest(model: keras.Model, totals: Totals) -> Iterator[None]:
    """A layer may update or read a metric in its `call`. That takes all workers, and the chief is here alone."""
    with contextlib.ExitStack() as stack:
        for variable, total in totals:
            stack.enter_context(probe.replaced(vars(variable), "_value", total))
        for metric in model.metrics:
            stack.enter_context(probe.replaced(vars(metric), "update_state", lambda *args, **kwargs: None))
        yield


def _dataset(
    job: Training, rows: Batches, labels: Any, encode: Callable[[Any], Any] | None = None
) -> tf.data.Dataset:
    columns = tuple(each for each in (job.features, labels, job.weight) if each is not None)
    dataset = rows.dataset(job.batch_size, columns=columns, **job.feed_options)
    if encode is None:
        return dataset
    if labels is None:
        return datasets.with_other_labels(dataset, lambda x, weight: (x, None, weight))
    return datasets.with_other_labels(dataset, lambda x, y, *weight: (x, encode(y), *weight))


def _graph_files(job: Training, forward: Forward, resources: list[Any], scratch: str) -> dict[str, bytes]:
    """Those of a SavedModel, which has been seen to load and to have the outputs that are asked for."""
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        parts = forward.parts(job.goal.outputs) if job.goal.kind == "outputs" else []
        graph.write(forward, parts, resources, folder)
        if unknown := set(job.goal.outputs) - set(known := (loaded := graph.Graph.read(folder)).output_names):
            raise WrongParam(
                f"outputCols names {sorted(unknown)}. The model's outputs, and its named layers that are called once "
                f"and give one tensor, are {known}."
            )
        if job.goal.outputs:
            specs, call = loaded.function(job.goal.outputs)
            results: Tensors = tf.function(call).get_concrete_function(*specs.values()).structured_outputs
            goals.check_columns(results)
        return {
            file.relative_to(folder).as_posix(): file.read_bytes()
            for file in folder.rglob("*")
            if file.is_file()
        }


def _plain(value: Any) -> Any:
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.tolist() if hasattr(value, "tolist") else value
