"""Models that are composed at random, from a seed: layers, losses, metrics, weights and masks."""

import random

import hard_models as hard
from keras_options import Case

LAYERS = [
    lambda k: k.layers.Dense(3, "tanh"),
    lambda k: k.layers.Dense(3, "tanh", kernel_regularizer="l2", activity_regularizer="l2"),
    lambda k: k.layers.BatchNormalization(momentum=0.5, epsilon=0.1),
    lambda k: k.layers.LayerNormalization(epsilon=0.1),
    lambda k: hard.layer(k, lambda self, x, _: self.add_loss(0.01 * k.ops.sum(x * x, -1))),
    lambda k: hard.layer(k, lambda self, x, _: self.add_loss(0.1 * k.ops.mean(x * x))),
    lambda k: hard.layer(k, lambda self, x, _: x - 0.5 * k.ops.mean(x, 0)),
]
REDUCTIONS = ["sum_over_batch_size", "sum", "mean_with_sample_weight"]
LOSSES = [
    lambda k, how: k.losses.MeanSquaredError(reduction=how),
    lambda k, how: k.losses.Huber(reduction=how),
    lambda k, how: k.losses.BinaryCrossentropy(reduction=how),
    lambda k, how: lambda y, p: k.ops.mean(k.ops.square(y - p) / (1 + k.ops.var(p)), -1),
    lambda k, how: lambda y, p: k.losses.log_cosh(y, p) + k.losses.Huber(reduction=how)(y, p) / 9,
]
METRICS = [
    lambda k: "mae",
    lambda k: k.metrics.RootMeanSquaredError(name="rmse"),
    lambda k: k.metrics.MeanSquaredError(name="mse"),
    hard.largest_error,
]
OPTIMIZERS = [
    lambda k: k.optimizers.SGD(0.02),
    lambda k: k.optimizers.SGD(0.02, momentum=0.5, global_clipnorm=0.5),
    lambda k: k.optimizers.Adam(0.02, epsilon=0.01),
    lambda k: k.optimizers.Adagrad(0.05),
]


def case(seed):
    choose = random.Random(seed)
    inputs = choose.choice(["numbers", "tokens", "masked tokens"])
    layers = choose.choices(LAYERS, [3, 2, 4, 1, 2, 2, 1], k=choose.randint(1, 3))
    loss, reduction = choose.choice(LOSSES), choose.choice(REDUCTIONS)
    plain, weighed = (choose.sample(METRICS, choose.randint(0, 2)) for _ in range(2))

    def model(k):
        first = [k.Input((3,))]
        if inputs != "numbers":
            first = [k.Input((4,), dtype="int64"), k.layers.Embedding(6, 3, mask_zero=inputs != "tokens")]
        return k.Sequential([*first, *(make(k) for make in layers), k.layers.Dense(1, "sigmoid")])

    def compile(k):
        metrics = {"metrics": plain, "weighted_metrics": weighed}
        return {"loss": loss(k, reduction), **{name: [m(k) for m in some] for name, some in metrics.items()}}

    columns = ("x", "chance", "weight") if inputs == "numbers" else ("tokens", "chances", "tags_weight")
    columns = columns[: choose.choice([2, 3])]
    return Case(model, choose.choice(OPTIMIZERS), compile, columns=columns, whole=LAYERS[-1] in layers)
