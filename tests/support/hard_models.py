"""Programs that were written for one process, and that no simple scaling of a loss gets right on several."""

import json
import os

import numpy as np
from keras_options import CLASSES, Case, compiled, dense, embedded, subclassed, tagger


def _tf():
    import tensorflow as tf

    return tf


def layer(k, call, **weights):
    """`weights` are the initial values of its non-trainable ones."""

    class Own(k.Layer):
        supports_masking = True

        def build(self, shape):
            for name, value in weights.items():
                made = self.add_weight(
                    shape=np.shape(value), trainable=False, dtype=np.asarray(value).dtype.name
                )
                made.assign(value)
                setattr(self, name, made)

        def compute_output_shape(self, shape):
            return shape

        def call(self, x, training=False):
            changed = call(self, x, training)
            return x if changed is None else changed

    return Own()


def with_layer(call, whole=False, **weights):
    return Case(lambda k: dense(k, layer(k, call, **weights)), whole=whole)


def with_term(term, whole=False):
    return with_layer(lambda self, x, _: self.add_loss(0.1 * term(_tf(), x)), whole)


def with_step(loss, whole=False, decorated=False, change=lambda tf, gradients: gradients):
    """`loss(tf, keras, model, y, y_pred)`"""

    def model(k):
        tf = _tf()

        def train_step(self, data):
            with tf.GradientTape() as tape:
                value = loss(tf, k, self, data[1], self(data[0], training=True))
            gradients = change(tf, tape.gradient(value, self.trainable_weights))
            self.optimizer.apply(gradients, self.trainable_weights)
            self.metrics[0].update_state(value)
            return {"loss": self.metrics[0].result(), "last": value}

        return subclassed(k, train_step=tf.function(train_step) if decorated else train_step)

    return Case(model, compile=lambda k: {"metrics": None}, whole=whole)


def with_loss(more, whole=False):
    def model(k):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return k.Model.compute_loss(self, x, y, y_pred, sample_weight) + more(_tf(), x, y, y_pred)

        return subclassed(k, compute_loss=compute_loss)

    return Case(model, whole=whole)


def against_the_other_rows(y_true, y_pred):
    scores = y_pred @ _tf().transpose(y_true)
    return _tf().reduce_logsumexp(scores, 1) - _tf().linalg.diag_part(scores)


def of_positive_labels(y_true, y_pred):
    return _tf().boolean_mask(_tf().square(y_true - y_pred), y_true[:, 0] > -1)


def root_mean_square(y_true, y_pred):
    return _tf().sqrt(_tf().reduce_mean(_tf().square(y_true - y_pred)))


def two_losses(y_true, y_pred):
    import keras

    return keras.losses.MeanSquaredError()(y_true, y_pred) + keras.losses.Huber()(y_true, y_pred)


def largest_error(k):
    class Largest(k.Metric):
        def __init__(self):
            super().__init__(name="largest")
            self.largest = self.add_weight(shape=(), initializer="zeros")

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.largest.assign(k.ops.maximum(self.largest, k.ops.max(k.ops.abs(y_true - y_pred))))

        def result(self):
            return self.largest.value

    return Largest()


def running_mean(self, x, training):
    if training:
        self.mean.assign(0.5 * self.mean + 0.5 * _tf().reduce_mean(x, 0))
        self.steps.assign_add(1)


def count_rows(self, x, training):
    if training:
        self.seen.assign_add(_tf().shape(x, "int64")[0])


def normalised_tagger(k):
    layers = [k.layers.Embedding(6, 3, mask_zero=True), k.layers.BatchNormalization(momentum=0.5)]
    return k.Sequential([k.Input((4,), dtype="int64"), *layers, k.layers.Dense(3, "softmax")])


def twin_norms(k):
    """Two collectives of one size that nothing but their order tells apart."""
    x = k.Input((3,))
    twins = [k.layers.BatchNormalization(momentum=0.5)(k.layers.Dense(4, "tanh")(x)) for _ in range(2)]
    return k.Model(x, k.layers.Dense(1)(k.layers.Concatenate()(twins)))


def saturated(k):
    """Right only if the cross-entropy still finds the logits."""
    far_out = k.layers.Dense(1, "sigmoid", bias_initializer=k.initializers.Constant(25))
    return dense(k, last=far_out)


def gan(k):
    tf = _tf()

    class Gan(k.Model):
        def __init__(self):
            super().__init__()
            self.maker = dense(k, k.layers.BatchNormalization(momentum=0.5), last=k.layers.Dense(3))
            self.critic = dense(k)
            self.second = k.optimizers.Adam(0.02)
            self.tracker = k.metrics.Mean(name="critic")

        def train_step(self, data):
            real, entropy = data[0], k.losses.BinaryCrossentropy(from_logits=True)
            seeds, ones = tf.sin(3 * real), tf.ones_like(real[:, :1])
            both = tf.concat([self.maker(seeds), real], 0)
            with tf.GradientTape() as tape:
                loss = entropy(tf.concat([ones, 0 * ones], 0), self.critic(both))
            weights = self.critic.trainable_weights
            self.second.apply(tape.gradient(loss, weights), weights)
            with tf.GradientTape() as tape:
                fooled = tf.reduce_mean(tf.nn.softplus(self.critic(self.maker(seeds, training=True))))
            weights = self.maker.trainable_weights
            self.optimizer.apply(tape.gradient(fooled, weights), weights)
            self.tracker.update_state(loss)
            return {"critic": self.tracker.result(), "maker": fooled}

        def test_step(self, data):
            return {"real": tf.reduce_mean(self.critic(data[0]))}

    return Gan()


def unbuilt(k):
    class Unbuilt(k.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = k.layers.Dense(4, "tanh"), k.layers.Dense(1)

        def call(self, x):
            return self.last(self.first(x))

    return Unbuilt()


def decorated(k, inner):
    """With a `tf.function` that would keep whatever its first trace has met."""

    class Decorated(k.Model):
        def __init__(self):
            super().__init__()
            self.first, self.inner, self.last = k.layers.Dense(4, "tanh"), inner, k.layers.Dense(1)
            self.last(self.inner(self.first(k.Input((3,)))))

        @_tf().function
        def call(self, x, training=False):
            return self.last(self.inner(self.first(x), training=training))

    return Decorated()


def noise_that_averages_out(self, x, training):
    return x + _tf().round(_tf().reduce_mean(_tf().random.normal([10_000])))


def with_a_constant_of_each_workers_own(k):
    rank = json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index", 0)
    return dense(k, layer(k, lambda self, x, _: x * (2 + rank)))


def keeping_a_tensor(k):
    class Positions(k.Layer):
        def build(self, shape):
            self.table = k.ops.sin(k.ops.arange(shape[-1], dtype="float32"))

        def call(self, x):
            return x + self.table

    class Late(k.Model):
        def __init__(self):
            super().__init__()
            self.positions, self.last = Positions(), k.layers.Dense(1)

        def call(self, x):
            return self.last(x)

        def train_step(self, data):
            return super().train_step((self.positions(data[0]), data[1]))

    return Late()


def in_batch_softmax(tf, k, model, y, y_pred):
    entropy = k.losses.SparseCategoricalCrossentropy(from_logits=True)
    return entropy(tf.range(tf.shape(y)[0]), y_pred @ tf.transpose(y))


def by_a_counted_batch(tf, k, model, y, y_pred):
    rows = tf.distribute.get_replica_context().all_reduce("SUM", tf.cast(tf.shape(y)[0], tf.float32))
    return tf.reduce_sum(tf.square(y - y_pred)) / rows


def with_a_python_condition(tf, k, model, y, y_pred):
    errors = y - y_pred
    if model.optimizer.iterations > 2:
        errors = 2 * errors
    return tf.reduce_mean(tf.square(errors))


def in_a_function(tf, k, model, y, y_pred):
    return tf.function(lambda a, b: k.losses.Huber(reduction="sum")(a, b))(y, y_pred) / 8


def own_call(k):
    class Ratio(k.Loss):
        def __call__(self, truth, guess, sample_weight=None):
            return k.ops.sum(k.ops.square(truth - guess)) / k.ops.sum(k.ops.square(truth))

    return {"loss": Ratio()}


def root_of_a_loss(self, x, training):
    import keras

    self.add_loss(_tf().sqrt(keras.losses.MeanSquaredError()(0 * x, x)))


def with_a_bare_variable(k):
    largest = _tf().Variable(0.0, trainable=False)
    return dense(
        k, layer(k, lambda self, x, training: x * largest.assign(k.ops.max(x)) if training else x * largest)
    )


def with_clipped_embeddings(k):
    tf = _tf()

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data, self(data[0]))
        gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.5)
        self.optimizer.apply(gradients, self.trainable_weights)
        return {"last": loss}

    return type("Clipped", (k.Sequential,), {"train_step": train_step})(embedded(k).layers)


def wide(k):
    return k.Sequential([k.Input((3,)), k.layers.Dense(1), k.layers.Dense(1 << 14)])


def words(k):
    vectors = k.layers.TextVectorization(vocabulary=list("abcde"))
    layers = [vectors, k.layers.Embedding(8, 3), k.layers.GlobalAveragePooling1D(), k.layers.Dense(1)]
    return k.Sequential([k.Input((), dtype="string"), *layers])


def pooled(k):
    layers = [k.layers.Embedding(6, 3), k.layers.GlobalAveragePooling1D(), k.layers.Dense(1)]
    return k.Sequential([k.Input((None,), dtype="int64"), *layers])


def ignoring_a_class(k):
    return {"loss": k.losses.SparseCategoricalCrossentropy(ignore_class=0), "metrics": None}


WEIGHED = ("x", "y", "weight")
HARD = {
    "a loss made of losses": compiled(loss=two_losses, columns=WEIGHED),
    "a loss of one value, with weights": compiled(loss=root_mean_square, columns=WEIGHED),
    "in-batch negatives": compiled(loss=against_the_other_rows),
    "in-batch negatives over embeddings": Case(
        embedded,
        lambda k: k.optimizers.Adagrad(0.05),
        lambda k: {"loss": against_the_other_rows},
        columns=("tokens", "y"),
    ),
    "a loss that leaves rows out": compiled(loss=of_positive_labels),
    "Dice": Case(
        lambda k: dense(k, last=k.layers.Dense(1, "sigmoid")),
        compile=lambda k: {"loss": k.losses.Dice()},
        columns=("x", "label", "weight"),
    ),
    "Circle": Case(
        lambda k: dense(k, last=k.layers.UnitNormalization()),
        compile=lambda k: {"loss": k.losses.Circle(gamma=2.0), "metrics": None},
        columns=("x", "label"),
    ),
    "an output of one axis": compiled(
        lambda k: dense(k, k.layers.Dense(1), last=k.layers.Reshape(())), ("x", "weight", "weight")
    ),
    "a loss of one's own with a mask": Case(
        tagger,
        compile=lambda k: {"loss": lambda y, p: k.losses.get(CLASSES)(y, p), "metrics": ["accuracy"]},
        columns=("tokens", "tags"),
    ),
    "a loss of one's own on saturated outputs": Case(
        saturated,
        compile=lambda k: {"loss": lambda y, p: k.losses.binary_crossentropy(y, p)},
        columns=("x", "label"),
    ),
    "a loss of one's own on large outputs": compiled(wide, loss=lambda y, p: (y - p) ** 2),
    "a ratio on large outputs": compiled(wide, loss=root_mean_square, metrics=[root_mean_square]),
    "ignore_class": Case(tagger, compile=ignoring_a_class, columns=("tokens", "tags", "tags_weight")),
    "reduction None": Case(compile=lambda k: {"loss": k.losses.Huber(reduction=None)}, whole=True),
    "metrics that are no sums": Case(
        compile=lambda k: {"metrics": [largest_error(k), root_mean_square, k.metrics.R2Score()]}
    ),
    "BatchNormalization": Case(lambda k: dense(k, k.layers.BatchNormalization(momentum=0.5))),
    "BatchNormalization side by side": Case(twin_norms),
    "BatchNormalization with a mask": compiled(
        normalised_tagger, ("tokens", "tags"), loss=CLASSES, metrics=None
    ),
    "add_loss by row": with_term(lambda tf, x: tf.reduce_sum(x * x, 1)),
    "add_loss of a sum": with_term(lambda tf, x: tf.reduce_sum(x * x)),
    "add_loss that pairs rows": with_term(lambda tf, x: tf.math.reduce_std(x), whole=True),
    "a layer that pairs rows": with_layer(lambda self, x, _: x - _tf().reduce_mean(x, 0), whole=True),
    "a layer with a running mean": with_layer(running_mean, mean=np.zeros(4, "float32"), steps=np.int64(0)),
    "a layer that counts rows": with_layer(count_rows, whole=True, seen=np.int64(0)),
    "SpectralNormalization": Case(lambda k: dense(k, k.layers.SpectralNormalization(k.layers.Dense(3)))),
    "compute_loss with a mean": with_loss(lambda tf, x, y, p: tf.reduce_mean(tf.abs(x - p))),
    "compute_loss that pairs rows": with_loss(
        lambda tf, x, y, p: tf.reduce_mean(against_the_other_rows(y, p)), whole=True
    ),
    "a train_step with a mean": with_step(lambda tf, k, m, y, p: tf.reduce_mean(tf.abs(y - p))),
    "a train_step with Keras's sum": with_step(lambda tf, k, m, y, p: k.losses.Huber(reduction="sum")(y, p)),
    "a train_step that is a tf.function": with_step(with_a_python_condition, decorated=True),
    "a train_step with a sum": with_step(lambda tf, k, m, y, p: tf.reduce_sum(tf.abs(y - p)), whole=True),
    "a train_step with an in-batch softmax": with_step(in_batch_softmax, whole=True),
    "a train_step with a collective": with_step(by_a_counted_batch, whole=True),
    "a train_step with a loss in a tf.function": with_step(in_a_function, whole=True),
    "a train_step that clips": with_step(
        lambda tf, k, m, y, p: m.compute_loss(None, y, p),
        change=lambda tf, g: tf.clip_by_global_norm(g, 1.0)[0],
    ),
    "a train_step that clips embeddings": Case(
        with_clipped_embeddings,
        lambda k: k.optimizers.Adam(0.05),
        lambda k: {"metrics": None},
        columns=("tokens", "y"),
    ),
    "a Loss with a __call__ of its own": Case(compile=own_call),
    "a Loss inside a layer": with_layer(root_of_a_loss),
    "add_loss whose value hides that it pairs rows": with_term(
        lambda tf, x: 100 + tf.square(tf.reduce_mean(x)) / 100, whole=True
    ),
    "state in a tf.Variable": Case(with_a_bare_variable, whole=True),
    "BatchNormalization in a tf.function": Case(
        lambda k: decorated(k, k.layers.BatchNormalization(momentum=0.5)), whole=True
    ),
    "random numbers in a tf.function": Case(lambda k: decorated(k, layer(k, noise_that_averages_out))),
    "a layer that keeps a tensor from its build": Case(keeping_a_tensor, eager_reference=True),
    "a constant of each worker's own": Case(with_a_constant_of_each_workers_own, whole=True),
    "a GAN": Case(gan, compile=lambda k: {"loss": None, "metrics": None}),
    "a model that is not built yet": Case(unbuilt),
    "texts that are padded inside the model": Case(words, columns=("text", "y"), whole=True),
    "rows that are padded to the longest": Case(pooled, columns=("history", "y"), pad=True),
}
