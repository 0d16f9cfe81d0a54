"""The table of Keras options under which W workers with batch B are held to one process with batch WB."""

from dataclasses import dataclass, field

import numpy as np

ROWS, EPOCHS = 37, 2
BATCHES = {2: 4, 3: 5}  # By the number of workers. In the last step one has three rows, and each other two.
BATCH = BATCHES[2]


def table(seed, rows=ROWS):
    rng = np.random.default_rng(seed)
    x, tokens = rng.normal(size=(rows, 3)).astype(np.float32), rng.integers(1, 6, (rows, 4))
    tokens[np.arange(4) >= rng.integers(1, 5, (rows, 1))] = 0
    return {
        "x": x,
        "y": x @ np.float32([[1], [-2], [0.5]]),
        "label": rng.integers(2, size=rows),
        "weight": rng.uniform(0.1, 3, rows).astype(np.float32),
        "tokens": tokens,
        "tags": rng.integers(3, size=(rows, 4)),
        "spike": np.where(np.arange(rows) == 20, 5e4, 0.1).astype(np.float32)[:, None],
        "tags_weight": rng.uniform(0.1, 3, (rows, 4)).astype(np.float32),
        "chance": rng.uniform(size=(rows, 1)).astype(np.float32),
        "chances": rng.uniform(size=(rows, 4, 1)).astype(np.float32),
        "history": [row[row > 0] for row in tokens],
        "text": [" ".join("_abcde"[token] for token in row if token) for row in tokens],
    }


def dense(k, *middle, last=None, **arguments):
    first = k.layers.Dense(4, "tanh", **arguments)
    return k.Sequential([k.Input((3,)), first, *middle, last or k.layers.Dense(1)])


def classifier(k):
    return dense(k, last=k.layers.Dense(2, "softmax"))


def embedded(k):
    layers = [k.layers.Embedding(50, 3), k.layers.Flatten(), k.layers.Dense(1)]
    return k.Sequential([k.Input((4,), dtype="int64"), *layers])


def tagger(k):
    layers = [k.layers.Embedding(6, 3, mask_zero=True), k.layers.Dense(3, "softmax")]
    return k.Sequential([k.Input((4,), dtype="int64"), *layers])


def two_outputs(k):
    hidden = k.layers.Dense(4, "tanh")(x := k.Input((3,)))
    return k.Model(x, {"y": k.layers.Dense(1)(hidden), "label": k.layers.Dense(2, "softmax")(hidden)})


def half_precision(k):
    half = k.layers.Dense(1, kernel_initializer="zeros", dtype="mixed_float16")
    return k.Sequential([k.Input((3,)), half, k.layers.Activation("linear", dtype="float32")])


def subclassed(k, **methods):
    class Subclassed(k.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = k.layers.Dense(4, "tanh"), k.layers.Dense(1)
            self.first.build((None, 3))
            self.last.build((None, 4))

        def call(self, x):
            hidden = self.first(x)
            self.add_loss(0.1 * k.ops.mean(hidden**2))
            return self.last(hidden)

    return type("Subclassed", (Subclassed,), methods)()


def scaled_by_the_replicas(k):
    import tensorflow as tf

    def train_step(self, data):
        (x, y), n = data, self.distribute_strategy.num_replicas_in_sync
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x)) + 0.01 * tf.reduce_sum(self.last.kernel**2) / n
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.metrics[0].update_state(loss * n, sample_weight=tf.shape(x)[0])
        return {"loss": self.metrics[0].result()}

    return subclassed(k, train_step=train_step)


@dataclass
class Case:
    """Each function is given the keras module."""

    model: object = dense
    optimizer: object = lambda k: k.optimizers.SGD(0.05)
    compile: object = lambda k: {}
    callbacks: object = lambda k: []
    columns: object = ("x", "y")
    fit: dict = field(default_factory=dict)
    tolerance: float = 1e-5
    eager_reference: bool = False
    pad: bool | None = None
    whole: bool = False  # Every replica has to compute all rows.


def optimizer(name, **arguments):
    return Case(optimizer=lambda k: getattr(k.optimizers, name)(**{"learning_rate": 0.02, **arguments}))


def compiled(model=dense, columns=("x", "y"), **arguments):
    return Case(model, compile=lambda k: arguments, columns=columns)


def reduced(reduction):
    return Case(compile=lambda k: {"loss": k.losses.Huber(reduction=reduction)}, columns=("x", "y", "weight"))


def embedding(name):
    return Case(embedded, lambda k: getattr(k.optimizers, name)(0.05), columns=("tokens", "y"))


def adam_at_half_the_rate(k):
    class Halved(k.optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate / 2)

    return Halved(0.05)


def stopping_on_a_batch(k):
    class Stop(k.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            self.model.stop_training = batch > 1 and float(logs["loss"]) > 0

    return [Stop()]


CLASSES = "sparse_categorical_crossentropy"
CASES = {
    "plain": Case(),
    "clipnorm": optimizer("SGD", clipnorm=0.1),
    "global_clipnorm": optimizer("Adam", global_clipnorm=0.1),
    "clipvalue": optimizer("SGD", clipvalue=0.1, momentum=0.9, nesterov=True),
    "gradient_accumulation_steps": optimizer("Adam", gradient_accumulation_steps=3, clipnorm=0.5),
    "weight_decay": optimizer("AdamW", weight_decay=0.5, amsgrad=True, beta_1=0.8, beta_2=0.9, epsilon=1e-3),
    "use_ema": optimizer("RMSprop", use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3, centered=True),
    "loss_scale_factor": optimizer("SGD", loss_scale_factor=128),
    **{
        name: optimizer(name) for name in ("Adadelta", "Adafactor", "Adamax", "Ftrl", "Lamb", "Lion", "Nadam")
    },
    "AdamW on a schedule": Case(
        optimizer=lambda k: k.optimizers.AdamW(
            k.optimizers.schedules.CosineDecay(0.1, 8), 0.5, 0.8, 0.9, 1e-3
        )
    ),
    "an Adam with an update_step of its own": Case(optimizer=adam_at_half_the_rate),
    "schedule": Case(optimizer=lambda k: k.optimizers.SGD(k.optimizers.schedules.CosineDecay(0.1, 8))),
    "mixed_float16 with an overflow": Case(
        half_precision,
        lambda k: k.optimizers.LossScaleOptimizer(k.optimizers.SGD(0.05), 4.0, dynamic_growth_steps=3),
        compile=lambda k: {"metrics": []},
        columns=("x", "spike"),
        tolerance=1e-3,  # Each replica rounds its gradients to float16.
    ),
    "sample weights": compiled(columns=("x", "y", "weight"), weighted_metrics=["mse"]),
    "class weights": Case(
        classifier,
        compile=lambda k: {"loss": CLASSES, "metrics": ["accuracy"]},
        columns=("x", "label"),
        fit={"class_weight": {0: 0.5, 1: 3.0}},
    ),
    "metrics with a state": Case(
        lambda k: dense(k, last=k.layers.Dense(1, "sigmoid")),
        compile=lambda k: {"loss": "binary_crossentropy", "metrics": [k.metrics.AUC(name="auc"), "accuracy"]},
        columns=("x", "label"),
    ),
    "reduction sum": reduced("sum"),
    "reduction mean_with_sample_weight": reduced("mean_with_sample_weight"),
    "a loss function": compiled(loss=lambda y, out: (y - out)[:, 0] ** 4 / 20),
    "a loss as a metric": Case(compile=lambda k: {"metrics": [k.losses.Huber(name="huber")]}),
    "weight regularizers": Case(lambda k: dense(k, kernel_regularizer="l2", bias_regularizer="l1")),
    "an activity regularizer": Case(lambda k: dense(k, activity_regularizer="l2")),
    "constraints": Case(lambda k: dense(k, kernel_constraint=k.constraints.MaxNorm(0.5))),
    "a mask": compiled(tagger, ("tokens", "tags"), loss=CLASSES, metrics=["accuracy"]),
    "jit_compile": compiled(jit_compile=True),
    "run_eagerly": Case(compile=lambda k: {"run_eagerly": True}, whole=True),
    "steps_per_execution that divides": compiled(steps_per_execution=5),
    "steps_per_execution that does not": compiled(steps_per_execution=3),
    "synchronised BatchNormalization": Case(
        lambda k: dense(k, k.layers.BatchNormalization(momentum=0.5, synchronized=True))
    ),
    "several outputs": Case(
        two_outputs,
        columns=("x", {"y": "y", "label": "label"}),
        compile=lambda k: {
            "loss": {"y": "mse", "label": CLASSES},
            "loss_weights": {"y": 0.3, "label": 2.0},
            "metrics": {"label": "accuracy"},
        },
        eager_reference=True,  # In a graph, Keras logs an output's loss as if the short last batch had one row.
    ),
    "a subclass with add_loss": Case(subclassed),
    "a train_step that divides by the replicas": compiled(scaled_by_the_replicas, metrics=None),
    **{f"repeated ids under {name}": embedding(name) for name in ("Adam", "Adagrad", "SGD")},
    "EarlyStopping": Case(
        callbacks=lambda k: [k.callbacks.EarlyStopping(min_delta=1e9, restore_best_weights=True)],
        fit={"epochs": 4},
    ),
    "ReduceLROnPlateau": Case(
        callbacks=lambda k: [k.callbacks.ReduceLROnPlateau(patience=0, min_delta=1e9)], fit={"epochs": 3}
    ),
    "LearningRateScheduler": Case(
        callbacks=lambda k: [k.callbacks.LearningRateScheduler(lambda n, lr: lr / 2)]
    ),
    "SwapEMAWeights": Case(
        optimizer=lambda k: k.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5),
        callbacks=lambda k: [k.callbacks.SwapEMAWeights(swap_on_epoch=True)],
    ),
    "a callback that stops on a batch's logs": Case(callbacks=stopping_on_a_batch),
}


def build(case):
    import keras

    keras.utils.set_random_seed(1)
    model = case.model(keras)
    model.compile(case.optimizer(keras), **{"loss": "mse", "metrics": ["mae"], **case.compile(keras)})
    return model


def fit(case, model, training, validation, more_callbacks=()):
    """The weights, the optimizer's state, each epoch's logs, and each batch's."""
    import keras

    batches = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: batches.append({name: float(v) for name, v in logs.items()})
    )
    history = model.fit(
        training,
        validation_data=validation,
        callbacks=[*case.callbacks(keras), note, *more_callbacks],
        **{"epochs": EPOCHS, "verbose": 0, "shuffle": False, **case.fit},
    )
    return {
        "weights": model.get_weights(),
        "optimizer": [] if hasattr(model, "second") else [each.numpy() for each in model.optimizer.variables],
        "epochs": history.history,
        "batches": batches,
    }


def on_workers(case, ctx, more_callbacks=()):
    with ctx.strategy().scope():
        model = build(case)
    feed = ctx.get_data_feed()
    options = {"columns": case.columns, "pad": case.pad and {"history": True}}
    datasets = (each.dataset(BATCHES[ctx.num_workers], **options) for each in (feed, feed.validation))
    return fit(case, model, *datasets, more_callbacks)


def in_one_process(case, more_callbacks=(), workers=2):
    import tensorflow as tf

    def dataset(rows):
        rows["history"] = tf.ragged.constant(rows["history"])
        batches = tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(rows.get, case.columns))
        if case.pad:
            return batches.map(lambda *row: row).padded_batch(workers * BATCHES[workers])
        return batches.batch(workers * BATCHES[workers])

    datasets = dataset(table(0)), dataset(table(1))
    untuned = tf.data.Options()
    untuned.autotune.enabled = False  # The end of an epoch can wait a minute for the tuner's thread.
    model = build(case)
    model.run_eagerly |= case.eager_reference
    return fit(case, model, *(each.with_options(untuned) for each in datasets), more_callbacks)


def train(cluster, sc):
    training, validation = (
        sc.parallelize([dict(zip(t, row, strict=True)) for row in zip(*t.values(), strict=True)], 1)
        for t in map(table, (0, 1))
    )
    return cluster.train(training, 10_000, feed_timeout=60, validation=validation, cache=True).results


def assert_same(theirs, expected, tolerance=1e-5):
    import keras

    ours, wanted = (dict(keras.tree.flatten_with_path(each)) for each in (theirs, expected))
    assert ours.keys() == wanted.keys()
    for path, value in wanted.items():
        np.testing.assert_allclose(ours[path], value, rtol=tolerance, atol=tolerance, err_msg=str(path))
