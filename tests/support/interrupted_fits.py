"""A fit with dropout and many callbacks, in a loop of a random shape, which can be ended at any step."""

import os
import random

import numpy as np
from programs import first_time, regression_rows

ROWS = regression_rows(12 * 7 - 5)


def shape_of(seed):
    rng = random.Random(seed)
    repeats = rng.random() < 0.5
    return {
        "repeats": repeats,
        "steps": rng.choice([2, 3, 7, 9] if repeats else [None, None, 3, 7]),
        "every_steps": rng.choice([None, 1, 2, 3]),
        "prefetch": rng.choice([0, 2, 20]),
        "counted": rng.random() < 0.5,
        "strategy": rng.random() < 0.7,
        "two_fits": rng.random() < 0.3,
        "patience": rng.choice([3, 99]),
        "kill": rng.randint(3, 12),
    }


def fit(args, ctx):
    """Calls `args["fault"]` once, after the step `args["kill"]`. Returns all that a program could see of the fit."""
    import contextlib

    import keras

    class Tally(keras.callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.seen = []

        def on_train_batch_end(self, batch, logs=None):
            self.seen.append((batch, ctx.rank, random.random(), np.random.rand()))

        def get_state(self):
            return self.seen

        def set_state(self, state):
            self.seen = state

    def maybe_fail(batch, logs):
        steps = sum(len(each.seen) for each in tallies)
        if (
            ctx.is_chief
            and steps == args["kill"]
            and "fault" in args
            and first_time(f"{args['folder']}/killed")
        ):
            args["fault"]()

    feed, size, tallies, histories = ctx.get_data_feed(), 12 // ctx.num_workers, [], []
    scope = ctx.strategy().scope if args["strategy"] or ctx.num_workers > 1 else contextlib.nullcontext
    with scope():
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Dense(4, "tanh"), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,)), *layers])
    random.seed(ctx.rank)
    if args["counted"]:
        assert feed.num_rows == len(ROWS)
    dataset = feed.dataset(size)
    dataset = dataset.repeat() if args["repeats"] else dataset
    dataset = dataset.prefetch(args["prefetch"]) if args["prefetch"] else dataset
    x, y = map(np.stack, zip(*ROWS[:12], strict=True))
    for first, last in [(0, 2), (2, 7)] if args["two_fits"] else [(0, 7)]:
        if not first or args["kill"] % 2:
            with scope():
                model.compile("rmsprop" if first else keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
        tallies.append(Tally())
        callbacks = [
            ctx.checkpoint_callback(every_steps=args["every_steps"]),
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
            keras.callbacks.EarlyStopping(patience=args["patience"], restore_best_weights=True),
            keras.callbacks.CSVLogger(os.path.join(args["folder"], "log.csv")),
            tallies[-1],
            keras.callbacks.LambdaCallback(on_train_batch_end=maybe_fail),
        ]
        how = {"initial_epoch": first, "epochs": last, "steps_per_epoch": args["steps"], "verbose": 0}
        history = model.fit(dataset, validation_data=(x, -y), callbacks=callbacks, **how)
        histories.append((history.epoch, history.history, [each.tolist() for each in model.get_weights()]))
    with open(os.path.join(args["folder"], "log.csv")) as log:
        return histories, [each.seen for each in tallies], log.read() if ctx.is_chief else None
