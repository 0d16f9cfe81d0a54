"""Programs that are killed at some step, and whose whole model says which rows they have trained on."""

import collections
import functools
import itertools
import os
import signal
import time
import types

import numpy as np
import pytest
from programs import first_time, ids_in

from tfos_feed import TFCluster, WorkerDiedError
from tfos_feed._worker.checkpoints.loop import Loop

GLOBAL_BATCH = 12


class Variable:
    """Enough of one for a checkpoint, without the seconds that importing TensorFlow takes."""

    def __init__(self, *shape):
        self.value, self.shape = np.zeros(shape, np.int64), shape

    def numpy(self):
        return self.value.copy()

    def assign(self, value):
        self.value = np.array(value)


def read_ahead(batches, count):
    waiting = collections.deque()
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > count:
            yield waiting.popleft()
    yield from waiting


def count_rows(args, ctx):
    """How often each row was trained on, and a number that depends on every global batch and on their order."""
    feed, checkpoints = (
        ctx.get_data_feed(),
        Loop(ctx.mgr._saver, *map(args["every"].get, ["every_steps", "every_seconds"])),
    )
    counts, digest = variables = Variable(args["rows"]), Variable()
    size, steps = args.get("global_batch", GLOBAL_BATCH) // ctx.num_workers, args.get("steps")

    def passes(count):
        batches = (feed.batches(size, **args["options"]) for _ in range(count))
        return read_ahead(itertools.chain.from_iterable(batches), 3)

    endless = passes(999)  # For epochs of so many `steps`, which have nothing to do with the passes.
    for epoch in range(checkpoints.restore(types.SimpleNamespace(variables=variables)), feed.num_epochs):
        for batch in itertools.islice(endless, steps) if steps else passes(1):
            ids = np.concatenate(ctx._link.gather("step", ids_in(batch)))
            counts.assign(counts.value + np.bincount(ids, minlength=args["rows"]))
            digest.assign(hash((int(digest.value), *sorted(ids.tolist()))))
            checkpoints.step()
            for kill in args["kills"] if ctx.rank == ctx.num_workers - 1 else ():
                if counts.value.sum() >= kill and first_time(f"{args['folder']}/killed at {kill}"):
                    if args.get("once_stored"):
                        ctx.mgr._saver.wait()
                    os.kill(os.getpid(), signal.SIGKILL)
            if "every_seconds" in args["every"]:
                time.sleep(2 * args["every"]["every_seconds"])  # A step takes time.
        checkpoints.save(epoch + 1)
    return counts.value.tolist(), int(digest.value)


def global_batches(report):
    """By epoch."""
    by_epoch = zip(*report.results, strict=True)
    return [
        [sorted(np.concatenate(step).tolist()) for step in zip(*shares, strict=True)] for shares in by_epoch
    ]


def digest_of(report):
    """What `count_rows` makes of the batches that `read_ids` got."""
    return functools.reduce(
        lambda digest, batch: hash((digest, *batch)), itertools.chain(*global_batches(report)), 0
    )


def submit(sc, data, folder, workers, kills=(), epochs=2, cache=False, every=None, shape=None, **options):
    args = {"rows": data.count(), "kills": list(kills), "folder": str(folder), "options": options}
    args |= {"every": {"every_steps": 3} if every is None else every, **(shape or {})}
    cluster = TFCluster.run(
        sc, count_rows, args, workers, checkpoint_dir=f"{folder}/checkpoints", resume=True
    )
    return cluster.train(data, epochs, cache=cache)


def run(sc, data, folder, workers, kills, **how):
    """Submits it with each number of workers in turn. All runs but the last are killed, after so many rows."""
    for count in workers[:-1]:
        with pytest.raises(WorkerDiedError, match="SIGKILL"):
            submit(sc, data, folder, count, kills, **how)
    return submit(sc, data, folder, workers[-1], kills, **how)


def fit(args, ctx):
    """Keras, whose chief is killed once, at the step `args["kill"]`."""
    import keras

    feed, size = ctx.get_data_feed(), GLOBAL_BATCH // ctx.num_workers
    with ctx.strategy().scope():
        keras.utils.set_random_seed(0)
        layers = [
            keras.layers.Dense(4, "tanh"),
            keras.layers.Dropout(args.get("dropout", 0)),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input((3,)), *layers])
        model.compile(keras.optimizers.Adam(0.05), "mse", steps_per_execution=args.get("together", 1))

    def step(batch, logs):
        if (
            ctx.is_chief
            and int(model.optimizer.iterations.numpy()) >= args.get("kill", 999)
            and first_time(args["marker"])
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    dataset, steps = feed.dataset(size, shuffle=True, seed=1), None
    if args.get("repeat"):
        dataset, steps = dataset.repeat(), feed.steps_per_epoch(size)
    callbacks = [
        ctx.checkpoint_callback(every_steps=4),
        keras.callbacks.LambdaCallback(on_train_batch_end=step),
    ]
    how = {"epochs": feed.num_epochs, "steps_per_epoch": steps, "shuffle": False, "verbose": 0}
    model.fit(dataset.prefetch(2), callbacks=callbacks, **how)
    return int(model.optimizer.iterations.numpy()), model.get_weights()
