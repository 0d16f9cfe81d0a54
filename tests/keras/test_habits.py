"""What people write out of habit, from one process or from other tools, on two workers."""

import importlib.metadata
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from keras_options import assert_same
from programs import linear_model, regression_rows

from tfos_feed import StartupError, TFCluster, WorkerError, testing

pytestmark = pytest.mark.slow

# With Keras 3.12, a stateful RNN cannot be traced for a feed's batches, even in one process.
TAKES_ANY_BATCH_SIZE = not importlib.metadata.version("keras").startswith("3.12.")


def noting(seen):
    """A layer that notes each batch that passes it in training."""
    import keras
    import tensorflow as tf

    class Noting(keras.Layer):
        supports_masking = True

        def compute_output_shape(self, shape):
            return shape

        def call(self, x, training=False):
            if training:
                tf.numpy_function(lambda batch: seen.append(batch.copy()), [x], [])
            return x

    return Noting()


def test_fit_shuffles_unless_it_or_the_dataset_says_otherwise(sc):
    def main(args, ctx):
        import keras
        import tensorflow as tf

        feed, seen = ctx.get_data_feed(), []
        with ctx.strategy().scope():
            model = keras.Sequential([keras.Input((1,)), noting(seen), keras.layers.Dense(1)])
            model.compile(keras.optimizers.SGD(0.0), "mse")

        def order(dataset, epochs=1, **options):
            seen.clear()
            model.fit(dataset, epochs=epochs, verbose=0, **options)
            return np.concatenate(seen).astype(int).reshape(epochs, -1).tolist()

        plain = feed.dataset(8)
        keras.utils.set_random_seed(5 + ctx.rank)
        found = {
            "default": order(plain, 2),
            "mapped": order(plain.map(lambda x, y: (x, y)).prefetch(2), class_weight={0: 1.0}),
            ".shuffle": order(plain.map(lambda x, y: (x, y)).shuffle(2), shuffle=False),
            ".shard": order(plain.shard(2, ctx.rank)),
            "not in fit": order(plain, shuffle=False),
            "not in the dataset": order(feed.dataset(8, shuffle=False)),
            "not after fit": [[int(x) for batch, _ in plain for x in batch[:, 0]]],
            "a buffer": order(feed.dataset(8, shuffle=4)),
        }
        with pytest.raises(ValueError, match=r"\.skip\(\).*validation="):
            model.fit(plain.take(5), validation_data=plain.skip(5), verbose=0)
        with pytest.raises(ValueError, match=r"\.zip\(\) goes by their order"):
            model.fit(tf.data.Dataset.zip(plain.map(lambda x, _: x), tf.data.Dataset.range(9)), verbose=0)
        with pytest.raises(ValueError, match="its own share already"):
            plain.shard(10, 0)
        return found

    rows = sc.parallelize([(np.float32([n]), 0) for n in range(400)], 1)
    first, second = TFCluster.run(sc, main, None, 2).train(rows).results
    for way, epochs in first.items():
        for own, others in zip(epochs, second[way], strict=True):
            assert sorted(own + others) == list(range(400)), way
            assert (own == sorted(own)) == way.startswith("not"), way
            assert (abs(np.corrcoef(own, range(200))[0, 1]) > 0.5) == way.startswith(("not", "a buffer")), way
    assert first["default"][0] != first["default"][1]


def test_the_shuffle_of_fit_repeats_with_keras_seed_also_without_a_strategy(no_leaks):
    def main(seed, ctx):
        import keras

        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input((1,)), noting(seen := []), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        model.fit(ctx.get_data_feed().dataset(8), verbose=0)
        return np.concatenate(seen).ravel().tolist()

    rows = [(np.float32([n]), 0.0) for n in range(40)]
    first, again, other = (testing.run_in_process(main, seed, rows) for seed in (1, 1, 2))
    assert first == again != other and first != sorted(first) == list(range(40))


def test_each_replica_has_random_numbers_of_its_own_which_repeat_with_a_seed(sc):
    def main(args, ctx):
        import keras
        import tensorflow as tf

        feed, strategy = ctx.get_data_feed(), ctx.strategy()

        class Noise(keras.layers.Layer):
            def call(self, x):
                shape = tf.shape(x)
                drawn = tf.random.normal(shape), tf.random.normal(shape, seed=3), keras.random.normal(shape)
                return tf.stack([x, *drawn], 1)

        def draws():
            keras.utils.set_random_seed(1)
            with strategy.scope():
                dropout, seen = keras.layers.Dropout(0.5), []
                layers = [dropout, Noise(), noting(seen), keras.layers.GlobalAveragePooling1D()]
                model = keras.Sequential([keras.Input((64,)), *layers, keras.layers.Dense(1)])
                model.compile("sgd", "mse")
            model.fit(feed.dataset(4), verbose=0)
            [in_a_loop] = strategy.experimental_local_results(
                strategy.run(lambda: dropout(tf.ones([4, 64]), training=True))
            )
            mapped = (
                feed.dataset(4, map=lambda x, _: tf.random.normal([64])),
                feed.dataset(4).map(lambda x, _: tf.random.normal([4, 64])),
            )
            kinds = [*np.moveaxis(seen[-1], 1, 0), in_a_loop, *(next(iter(each)) for each in mapped)]
            kinds[5] = np.sort(kinds[5], None).reshape(4, 64)  # `map=` runs in parallel, so rows take turns.
            return np.array(kinds), model.get_weights()[0]

        keras.random.normal([1])  # An older Keras takes a seed for its global generator only once.
        return draws(), draws()

    rows = sc.parallelize([(np.ones(64, "float32"), 0.0)] * 16, 1)
    ((first, weights), (again, _)), ((second, theirs), _) = (
        TFCluster.run(sc, main, None, 2).train(rows).results
    )
    assert ((first == second).mean((1, 2)) < 0.6).all()
    np.testing.assert_array_equal(first, again)
    np.testing.assert_array_equal(weights, theirs)


def test_one_model_from_the_chiefs_weights_through_fine_tuning_and_separate_ones_on_request(sc):
    rows = regression_rows(16)
    x, y = map(np.stack, zip(*rows, strict=True))

    def fine_tune(model, fit, rank=0):
        import keras

        model.set_weights([each + rank for each in model.get_weights()])
        fit(model)
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01, use_ema=True))
        model.compile(optimizer, "mse", metrics=[keras.metrics.MeanAbsoluteError()])
        return fit(model).history, model.get_weights()

    def main(args, ctx):
        import keras

        feed = ctx.get_data_feed()
        with ctx.strategy().scope():
            model = linear_model()
        tuned = fine_tune(model, lambda model: model.fit(feed.dataset(8), epochs=2, verbose=0), ctx.rank)
        with ctx.strategy().scope():
            on_arrays = linear_model()
        on_arrays.fit(x, y, batch_size=16, verbose=0)
        with ctx.strategy().scope():
            predicted = on_arrays.predict_on_batch(x)
            assert float(keras.losses.MeanSquaredError()(y, y + 2)) == pytest.approx(4)
        np.testing.assert_allclose(predicted, on_arrays(x))
        outside = linear_model()
        with pytest.raises(ValueError, match=r"ctx\.strategy\(\)\.scope\(\).*ctx\.local_model"):
            outside.fit(feed.dataset(8), verbose=0)
        with ctx.strategy().scope(), pytest.raises(ValueError, match="kernel' was made outside"):
            around = keras.Sequential([keras.Input((3,)), outside])
            around.compile("sgd", "mse")
            around.fit(feed.dataset(8), verbose=0)
        (separate := ctx.local_model(outside)).fit(feed.dataset(8), verbose=0)
        return tuned, on_arrays.get_weights(), separate.get_weights()[0]

    results = TFCluster.run(sc, main, None, 2).train(sc.parallelize(rows, 1)).results
    expected = fine_tune(linear_model(), lambda model: model.fit(x, y, epochs=2, verbose=0))
    (once := linear_model()).fit(x, y, verbose=0)
    for tuned, on_arrays, _ in results:
        assert_same([tuned, on_arrays], [expected, once.get_weights()])
    assert (results[0][2] != results[1][2]).all()


def test_a_row_that_only_evens_out_the_steps_does_not_count(sc):
    rows = [(np.float32([n, 1, -n]) / 4, np.float32([n]), ["a"] * n) for n in range(5)]
    x, y, _ = map(list, zip(*rows, strict=True))

    def main(args, ctx):
        feed, found = ctx.get_data_feed(), []
        for make in (
            lambda rows: rows.dataset(1, columns=(0, 1)),
            lambda rows: rows.dataset(1, dtypes={2: "ragged"}).map(lambda x, y, _: (x, y)).prefetch(1),
            lambda rows: rows.dataset(1, columns=(0, 1), map=lambda x, y: (x, y)),
        ):
            with ctx.strategy().scope():
                model = linear_model()
            options = {"steps_per_epoch": 3, "epochs": 2, "shuffle": False, "verbose": 0}
            logs = model.fit(make(feed).repeat(), validation_data=make(feed.validation), **options).history
            found.append((logs, model.get_weights()))
        return found

    data = sc.parallelize(rows, 1)
    report = TFCluster.run(sc, main, None, 2).train(data, validation=data, cache=True)
    model, arrays = linear_model(), (np.stack(x), np.stack(y))
    logs = model.fit(
        *arrays, validation_data=arrays, batch_size=2, epochs=2, shuffle=False, verbose=0
    ).history
    assert_same(report.results, [[(logs, model.get_weights())] * 3] * 2)
    assert {epoch.padded for epoch in report.epochs} == {1}


@pytest.mark.parametrize("batch_norm", ["global", "local"])
def test_batch_statistics_end_alike_on_all_workers_in_fit_and_in_a_custom_loop(sc, batch_norm):
    def main(args, ctx):
        import keras
        import tensorflow as tf

        with pytest.raises(ValueError, match="'global' or 'local'"):
            ctx.strategy(batch_norm="sync")
        strategy, feed = ctx.strategy(batch_norm=batch_norm), ctx.get_data_feed()
        with pytest.raises(ValueError, match="first call"):
            ctx.strategy(batch_norm="local" if batch_norm == "global" else "global")
        with ctx.strategy().scope():
            norm = keras.layers.BatchNormalization(momentum=0)
            model = keras.Sequential([keras.Input((1,)), norm])
            model.compile("sgd", "mse", metrics=[total := keras.metrics.TruePositives()])

        def statistics():
            return [float(each.numpy()[0]) for each in (norm.moving_mean, norm.moving_variance)]

        seen = []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: seen.append(statistics())
        )
        logs = model.fit(feed.dataset(4), callbacks=[note], shuffle=False, verbose=0).history
        assert float(total.result()) == logs["true_positives"][0] > 0

        def step(x, y):
            model(2 * x, training=True)
            total.update_state(y, y)

        total.reset_state()
        for batch in strategy.experimental_distribute_dataset(feed.dataset(4)):
            tf.function(lambda batch: strategy.run(step, batch))(batch)
        return seen[0], statistics(), float(total.result())

    rows = sc.parallelize([(np.float32([n]), np.float32([1])) for n in (0, 10, 2, 12)], 1)
    variance = 26 if batch_norm == "global" else 1
    assert (
        TFCluster.run(sc, main, None, 2).train(rows).results == [([6, variance], [12, 4 * variance], 4)] * 2
    )


def test_a_feature_space_is_adapted_as_in_one_process(no_leaks):
    def space():
        from keras.utils import FeatureSpace

        kinds = "float_normalized", "string_categorical", "integer_categorical", "float_discretized", "float"
        return FeatureSpace(
            dict(zip("abcde", kinds, strict=True)), crosses=[("b", "c")], num_discretization_bins=3
        )

    def main(args, ctx):
        with pytest.raises(ValueError, match=r"\['c', 'd'\], which are not among its columns"):
            ctx.get_data_feed().adapt({("a", "b"): space()})
        ctx.get_data_feed().adapt({tuple("edcba"): (adapted := space())})
        return adapted

    import tensorflow as tf

    numbers = np.random.default_rng(0).normal(5, 2, 30).astype(np.float32)
    columns = {
        "a": numbers,
        "b": np.array(list("xyyzzz") * 5),
        "c": np.arange(30) // 20,
        "d": -numbers,
        "e": numbers,
    }
    rows = [{name: column[n].item() for name, column in columns.items()} for n in range(30)]
    (expected := space()).adapt(tf.data.Dataset.from_tensors(columns))
    np.testing.assert_allclose(
        testing.run_in_process(main, None, rows)(columns), expected(columns), atol=1e-5
    )


def test_a_keras_that_has_not_been_tested_is_refused(no_leaks, monkeypatch):
    import keras

    monkeypatch.setattr(keras, "__version__", "3.7.0")
    with pytest.raises(RuntimeError, match=r"Keras 3\.7\.0.*keras>=3\.12,<3\.17"):
        testing.run_in_process(lambda _, ctx: ctx.get_data_feed().dataset(1), None, [1])


def test_one_replica_gets_xla_where_keras_alone_would_choose_it(no_leaks, monkeypatch):
    def main(args, ctx):
        import tensorflow as tf

        with ctx.strategy().scope():
            without_a_gpu = linear_model()
            with monkeypatch.context() as patch:
                patch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"])
                model = linear_model()
        for each in without_a_gpu, model:
            each.fit(ctx.get_data_feed().dataset(4), shuffle=False, verbose=0)
        np.testing.assert_allclose(model.get_weights()[0], without_a_gpu.get_weights()[0], atol=1e-6)
        return without_a_gpu.jit_compile, model.jit_compile

    assert testing.run_in_process(main, None, regression_rows(10)) == (False, True)


def test_workers_and_scoring_use_tensorflows_back_end_whatever_keras_json_says(sc, tmp_path):
    (tmp_path / "keras.json").write_text('{"backend": "jax"}')

    def main(args, ctx):
        import keras

        return keras.backend.backend()

    assert TFCluster.run(sc, main, None, 1, env={"KERAS_HOME": str(tmp_path)}).shutdown() == ["tensorflow"]
    with pytest.raises(StartupError, match=r"'jax' back end.*KERAS_BACKEND"):
        TFCluster.run(sc, main, None, 1, env={"KERAS_BACKEND": "jax"})
    linear_model().save(file := tmp_path / "model.keras")
    scoring = f"""
        from types import SimpleNamespace
        from pathlib import Path
        from tfos_feed._ml.scoring import loading as models

        files = SimpleNamespace(value={{"model.keras": Path({str(file)!r}).read_bytes()}})
        print(type(models.describe(models.ModelRef("1", files), None)).__name__)
    """
    environment = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    command = [sys.executable, "-c", textwrap.dedent(scoring)]
    done = subprocess.run(
        command, env=environment | {"KERAS_HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.stdout.strip() == "Signature", done.stderr


def test_a_forgotten_scope_is_an_error_even_if_the_dataset_is_made_inside_the_call(sc):
    def main(args, ctx):
        linear_model().fit(ctx.get_data_feed().dataset(4), verbose=0)

    with pytest.raises(WorkerError, match=r"outside the strategy's scope.*ctx\.local_model"):
        TFCluster.run(sc, main, None, 2).train(sc.parallelize(regression_rows(16), 2))


def test_batches_that_are_given_by_hand_or_empty_and_states_that_belong_to_rows(sc):
    def batches(rank):
        """Only the second worker's grow longer."""
        rng = np.random.default_rng(rank)
        return [(x := rng.integers(1, 6, (2 + rank, 2 + step * rank)), x % 3) for step in range(3)]

    def tagger():
        import keras

        keras.utils.set_random_seed(1)
        layers = [keras.layers.Embedding(6, 3, mask_zero=True), noting([]), keras.layers.Dense(3, "softmax")]
        model = keras.Sequential([keras.Input((None,), dtype="int64"), *layers])
        model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
        return model

    def main(args, ctx):
        import keras

        feed = ctx.get_data_feed()
        with ctx.strategy().scope():
            model, linear = tagger(), linear_model()
            recurrent = keras.layers.SimpleRNN(1, stateful=True, kernel_initializer="ones", activation=None)
            stateful = keras.Sequential([keras.Input(batch_shape=(2, 1, 1)), recurrent])
            stateful.compile(keras.optimizers.SGD(0.0), "mse")
        logs = [model.train_on_batch(*batch) for batch in batches(ctx.rank)]
        late_rows = feed.dataset(2).enumerate().map(lambda n, xy: (xy[0][:n], xy[1][:n]))
        losses = [linear.evaluate(late_rows, verbose=0)[1] for _ in range(2)]
        ranks = feed.dataset(2).take(1).map(lambda x, y: (0 * x[:, :1, None] + ctx.rank, y))
        if TAKES_ANY_BATCH_SIZE:
            stateful.fit(ranks, shuffle=False, verbose=0)
        return [logs, model.get_weights()], losses, recurrent.states[0].numpy().ravel().tolist()

    rows = regression_rows(8)
    results = TFCluster.run(sc, main, None, 2).train(sc.parallelize(rows, 1)).results
    model, logs = tagger(), []
    for first, second in zip(batches(0), batches(1), strict=True):
        padded = (np.pad(each, [(0, 0), (0, second[0].shape[1] - 2)]) for each in first)
        logs.append(model.train_on_batch(*map(np.concatenate, zip(padded, second, strict=True))))
    error = linear_model().evaluate(*map(np.stack, zip(*rows[4:6], strict=True)), verbose=0)[1]
    for rank, (by_hand, losses, state) in enumerate(results):
        assert_same([by_hand, losses], [[logs, model.get_weights()], [error] * 2])
        assert state == [rank if TAKES_ANY_BATCH_SIZE else 0] * 2
