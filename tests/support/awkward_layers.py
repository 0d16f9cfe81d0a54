"""Layers that Keras trains, and that its own saving changes or loses. Each takes `x`, or for a table `word`."""

import numpy as np

WORDS = ["north", "south\r", "two\nlines", " ", "wörd"]


def drawn_in_init(k):
    class Mixer(k.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.matrix = np.random.normal(size=(2, 2)).astype("float32")

        def call(self, x):
            return k.ops.matmul(x, self.matrix)

    return Mixer(name="drawn_in_init")


def lambda_with_a_closure(k):
    shift = np.random.normal(size=2).astype("float32")
    return k.layers.Lambda(lambda x: k.ops.tanh(x + shift), output_shape=(2,), name="lambda_with_a_closure")


def changed_after_init(k):
    class Scale(k.Layer):
        factor = 1.0

        def call(self, x):
            return x * self.factor

    layer = Scale(name="changed_after_init")
    layer.factor = 3.0
    return layer


def bare_variable(k):
    import tensorflow as tf

    class Offset(k.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.offset = tf.Variable(np.random.normal(size=2).astype("float32"), trainable=False)

        def call(self, x):
            return x + self.offset

    return Offset(name="bare_variable")


def word_line_ends(k):
    lookup = k.layers.StringLookup(output_mode="one_hot", name="word_line_ends")
    lookup.adapt(WORDS)
    return lookup


def word_table_in_a_closure(k):
    import tensorflow as tf

    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(WORDS, [1.0, 2, 3, 4, 5]), 0.0)
    return k.layers.Lambda(
        lambda word: table.lookup(word)[:, None], output_shape=(1,), name="word_table_in_a_closure"
    )


def python_call(k):
    import tensorflow as tf

    factor = np.random.uniform(1, 2)

    def call(x):
        scaled = tf.numpy_function(lambda values: np.float32(factor * values), [x], tf.float32)
        return tf.ensure_shape(
            scaled + tf.py_function(lambda values: tf.sin(values), [x], tf.float32), x.shape
        )

    return k.layers.Lambda(call, output_shape=(2,), name="python_call")


AWKWARD = [
    drawn_in_init,
    lambda_with_a_closure,
    changed_after_init,
    bare_variable,
    word_line_ends,
    word_table_in_a_closure,
]


def model_of(k, makers):
    """With an output for each, after a trained layer."""
    inputs = {"x": k.Input((2,), name="x"), "word": k.Input((), dtype="string", name="word")}
    layers = [make(k) for make in makers]
    hidden = {each.name: each(inputs["word" if each.name.startswith("word") else "x"]) for each in layers}
    model = k.Model(inputs, {f"after_{name}": k.layers.Dense(1)(each) for name, each in hidden.items()})
    model.compile("sgd", "mse")
    return model


def rows(count=20):
    x = np.random.default_rng(0).normal(size=(count, 2)).astype("float32")
    return x, np.array((WORDS * count)[:count], object)
