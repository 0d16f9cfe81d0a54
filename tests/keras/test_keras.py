"""Keras on two workers. Importing TensorFlow takes seconds, so each test runs several cases in one cluster."""

import numpy as np
import pytest
from programs import counting, linear_model, regression_rows

from tfos_feed import DataError, TFCluster, WorkerError, compat, testing
from tfos_feed._driver.coordinator import watchdog

pytestmark = pytest.mark.slow


def recording_model(ctx, rows, **compile_arguments):
    """A model whose weight `seen` counts, for each id, how often all workers together have trained on it."""
    import keras
    import tensorflow as tf

    class Seen(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="seen")
            self.counts = self.add_variable((rows,), "zeros")

        def update_state(self, ids):
            self.counts.assign_add(tf.reduce_sum(tf.one_hot(tf.cast(ids[:, 0], tf.int32), rows), 0))

        def result(self):
            return tf.reduce_sum(self.counts)

    class Recorder(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.seen = keras.layers.Dense(2, "softmax"), Seen()

        def call(self, x):
            return self.dense(x / rows)

        def train_step(self, data):
            self.seen.update_state(data[0])
            return super().train_step(data)

    with ctx.strategy().scope():
        model = Recorder()
        model.compile("sgd", "sparse_categorical_crossentropy", **compile_arguments)
    return model


def fit_and_record(model, dataset, epochs=2, **arguments):
    import keras

    seen = []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(model.seen.counts.numpy().tolist())
    )
    model.fit(dataset, epochs=epochs, callbacks=[note], verbose=0, shuffle=False, **arguments)
    return seen


def id_rows(sc, rows):
    return sc.parallelize([(np.float32([n]), n % 2) for n in range(rows)], 2)


WAYS = [
    "plain",
    "map",
    "class_weight",
    "steps_per_epoch",
    "chief looks",
    "prefetch",
    "repeat",
    "cache",
    "steps_per_execution",
]


@pytest.mark.parametrize("rows", [5, 19, 301])
def test_fit_trains_on_every_row_once_and_the_peek_is_free(sc, tmp_path, rows):
    def main(args, ctx):
        from tensorflow.data import AUTOTUNE

        feed, seen = ctx.get_data_feed(), {}
        dataset = feed.dataset(4)  # Before the strategy.
        model = recording_model(ctx, rows)
        for way in WAYS:
            if way != "plain":
                assert feed.next_round()
            if way == "chief looks" and ctx.is_chief:
                next(iter(dataset))
            if way == "steps_per_execution":
                model = recording_model(ctx, rows, steps_per_execution=3)
            changed = {
                "map": lambda: dataset.map(lambda x, y: (x + 0, y)),
                "steps_per_epoch": lambda: dataset.map(lambda x, y: (x, y)),
                "prefetch": lambda: (
                    dataset.map(lambda *batch: batch, AUTOTUNE).prefetch(AUTOTUNE).prefetch(4)
                ),
                "repeat": lambda: dataset.repeat(),
                "cache": lambda: dataset.cache(),
            }.get(way, lambda: dataset)()
            arguments = {"class_weight": {0: 1.0, 1: 2.0}} if way == "class_weight" else {}
            if way in ("steps_per_epoch", "repeat"):
                arguments["steps_per_epoch"] = feed.steps_per_epoch(4)
            seen[way] = fit_and_record(model, changed, 3, **arguments)
        return seen

    with TFCluster.run(sc, main, None, 2, queue_bytes=1) as cluster:
        for way in WAYS:
            report = cluster.train(counting(id_rows(sc, rows), tmp_path / way), 3, feed_timeout=60)
            assert [(e.rows, e.complete) for e in report.epochs] == [(rows, True)] * 3, way
            jobs = 3 + (way in ("steps_per_epoch", "repeat"))  # One is the count.
            assert len((tmp_path / way).read_text()) == 2 * jobs, way
    for seen in report.results:
        assert seen == {way: [[1.0] * rows] * 3 for way in WAYS}


def one_process(rows, batch_size, epochs, **compile_arguments):
    model = linear_model(**compile_arguments)
    x, y = map(np.stack, zip(*rows, strict=True))
    model.fit(x, y, batch_size=batch_size, epochs=epochs, shuffle=False, verbose=0)
    return model


def assert_same_weights(theirs, ours):
    for a, b in zip(theirs, ours, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5, rtol=0)


@pytest.mark.parametrize("replicas", [1, 2])
def test_two_workers_match_one_process_in_weights_and_validation_metrics(sc, replicas):
    rows = regression_rows(96 + 7)

    def main(args, ctx):
        import tensorflow as tf

        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * replicas)
        feed = ctx.get_data_feed()
        with ctx.strategy().scope():
            model = linear_model()
        history = model.fit(
            feed.dataset(8), validation_data=feed.validation.dataset(8), epochs=2, verbose=0, shuffle=False
        )
        in_pieces = model.evaluate(feed.validation.dataset(3), verbose=0)
        assert ctx.strategy() is ctx.strategy() and ctx.strategy().num_replicas_in_sync == 2 * replicas
        return model.get_weights(), [history.history[m][-1] for m in ("val_loss", "val_mae")], in_pieces

    report = TFCluster.run(sc, main, None, 2).train(
        sc.parallelize(rows[:96], 1), 2, validation=sc.parallelize(rows[96:], 3)
    )
    alone = one_process(rows[:96], 16, 2)
    expected = alone.evaluate(*map(np.stack, zip(*rows[96:], strict=True)), verbose=0)
    for weights, validation, in_pieces in report.results:
        assert_same_weights(weights, alone.get_weights())
        np.testing.assert_allclose([validation, in_pieces], [expected] * 2, rtol=1e-5)


def test_early_stopping_stops_all_workers_and_spark(sc, tmp_path):
    def main(args, ctx):
        import keras

        feed = ctx.get_data_feed()
        with ctx.strategy().scope():
            model = linear_model()
        stop = keras.callbacks.EarlyStopping(min_delta=1e9, patience=1)
        data = {"x": feed.dataset(8), "validation_data": feed.validation.dataset(8), "validation_steps": 1}
        return len(model.fit(**data, epochs=feed.num_epochs, callbacks=[stop], verbose=0).epoch)

    rows = sc.parallelize(regression_rows(160), 1)
    report = TFCluster.run(sc, main, None, 2).train(
        counting(rows, tmp_path / "t"), 100, validation=counting(rows, tmp_path / "v")
    )
    assert report.results == [2, 2] and len(report.epochs) == 2
    assert ((tmp_path / "t").read_text(), (tmp_path / "v").read_text()) == (
        "xxxx",
        "x",
    )  # A look, a count, two epochs.


def test_what_changes_a_dataset_neither_hangs_nor_misleads_silently(sc, capfd, caplog):
    def main(args, ctx):
        import tensorflow as tf

        feed, seen = ctx.get_data_feed(), {}
        model = recording_model(ctx, 400)

        def check(x, y):
            return tf.debugging.check_numerics(x / x[0], "id 0") * x[0], y

        ways = {
            "take 3": lambda d: d.take(3),
            "take 20": lambda d: d.take(20),
            "shuffle": lambda d: d.shuffle(100),
            "filter": lambda d: d.filter(lambda x, y: x[0, 0] > 0),
            "ignore_errors": lambda d: d.map(check).ignore_errors(),
            "unbatch": lambda d: d.unbatch().batch(16),
            "cache": lambda d: d.cache(),
            "shard": lambda d: d.shard(2, ctx.rank),
            "more in the second epoch": lambda d: d.filter(lambda x, y: (x[0, 0] < 80) | (epoch > 0)),
        }
        epoch, stock_reset = tf.Variable(0), model.reset_metrics
        model.reset_metrics = lambda: (epoch.assign_add(1), stock_reset())
        for way, change in ways.items():
            assert feed.next_round()
            epoch.assign(-1)
            seen[way] = list(map(sum, fit_and_record(model, change(feed.dataset(4)))))
        own = tf.data.Dataset.from_tensor_slices((np.float32(range(40))[:, None], np.zeros(40))).batch(8)
        return seen, fit_and_record(model, own, 1)[0][:41]

    with TFCluster.run(sc, main, None, 2) as cluster:
        reports = [cluster.train(id_rows(sc, 400).coalesce(1), 2, feed_timeout=60) for _ in range(9)]
    seen, own = reports[-1].results[0]
    whole = dict.fromkeys(["shuffle", "unbatch", "cache", "shard"], [400, 400])  # noqa: RUF024
    assert seen == {
        "take 3": [24, 24],
        "take 20": [160, 160],
        "filter": [396, 396],
        "more in the second epoch": [80, 400],
        "ignore_errors": [396, 396],
        **whole,
    }
    assert own == [1.0] * 40 + [0.0]  # Any other dataset is sharded, as TensorFlow does it.
    assert [[e.complete for e in report.epochs] for report in reports] == [[False]] * 2 + [[True, True]] * 7
    assert {e.rows for report in reports[2:] for e in report.epochs} == {400}
    warnings = capfd.readouterr().err + caplog.text
    for text in ".cache()", "starts over", "cut short":
        assert text in warnings


def test_fewer_steps_than_a_pass_and_statistics_and_clipping_over_all_rows(sc):
    def main(args, ctx):
        import keras

        feed = ctx.get_data_feed()
        model = recording_model(ctx, 16)
        halves = fit_and_record(model, feed.dataset(2), steps_per_epoch=2)
        with ctx.strategy().scope():
            model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
            model.compile(loss=lambda y, out: y + 0 * out)
        ids = feed.validation.dataset(2).map(lambda x, _: (x, x))
        first = model.fit(ids, validation_data=ids, validation_steps=1, verbose=0).history["val_loss"]
        with ctx.strategy().scope():
            norm = keras.layers.BatchNormalization(momentum=0, center=False, scale=False)
            summed = keras.layers.Dense(1, kernel_initializer="zeros")
            model = keras.Sequential([keras.Input((1,)), norm, summed])
            # The bias's gradient is the mean of the labels: 100 on one worker, and -50 on the other.
            model.compile(keras.optimizers.SGD(1.0, clipvalue=1.0), lambda y, out: y * out[:, 0])
        dataset = feed.dataset(8).map(lambda x, odd: (x, 100 - 150 * odd))
        model.fit(dataset, verbose=0, shuffle=False)
        [mean] = ctx.strategy().experimental_local_results(norm.moving_mean.value)
        return halves, float(mean[0]), float(summed.bias.numpy()[0]), first

    rows = id_rows(sc, 16).coalesce(1)
    results = TFCluster.run(sc, main, None, 2).train(rows, validation=rows).results
    halves, means, biases, firsts = zip(*results, strict=True)
    assert halves == ([[1] * 8 + [0] * 8, [0] * 8 + [1] * 8],) * 2
    assert means == (7.5, 7.5) and biases == (-1, -1) and firsts == ([1.5],) * 2


def test_what_all_workers_call_and_what_the_chief_may_do_alone(sc, tmp_path):
    x, y = map(np.stack, zip(*regression_rows(32), strict=True))

    def main(args, ctx):
        import keras

        class Double(keras.layers.Layer):
            def call(self, inputs):
                return 2 * inputs

        feed = ctx.get_data_feed()
        with ctx.strategy().scope():
            layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)]
            model = keras.Sequential([keras.Input((3,)), *layers, Double(), keras.layers.Dense(1)])
            model.compile("adam", "mse", metrics=["mae"])
        with ctx.output_dir(str(tmp_path)) as folder:
            writers = [
                keras.callbacks.ModelCheckpoint(f"{folder}/best.keras"),
                keras.callbacks.CSVLogger(f"{folder}/log.csv"),
            ]
            model.fit(feed.dataset(4), epochs=2, callbacks=writers if ctx.is_chief else [], verbose=0)
        together = (
            model.evaluate(x, y, verbose=0),
            float(model.metrics[0].result()),
            model.predict(x, verbose=0).shape,
        )
        if not ctx.is_chief:
            assert ctx.local_model(model).predict(x, verbose=0).shape == (32, 1)
            return together
        model.save(tmp_path / "model.keras")
        model.export(tmp_path / "export", verbose=False)
        with ctx.strategy().scope():
            local = ctx.local_model(model)
        np.testing.assert_allclose(local.predict(x, verbose=0), model(x), atol=1e-6)
        assert len(local.evaluate(x, y, verbose=0)) == 2
        return together

    results = TFCluster.run(sc, main, None, 2).train(sc.parallelize(regression_rows(64), 2), 2).results
    assert results[0] == results[1] and results[0][2] == (32, 1)
    assert {path.name for path in tmp_path.iterdir()} == {"best.keras", "log.csv", "model.keras", "export"}


@pytest.mark.parametrize("call", ["evaluate", "predict", "result"])
def test_a_chief_left_alone_in_a_collective_gets_the_hint(sc, call, monkeypatch):
    monkeypatch.setattr(watchdog, "_COLLECTIVE_SECONDS", 1)

    def main(args, ctx):
        with ctx.strategy().scope():
            model = linear_model()
        model.fit(ctx.get_data_feed().dataset(4), verbose=0)
        x = np.zeros((4, 3))
        if ctx.is_chief:
            {
                "evaluate": lambda: model.evaluate(x, x[:, 0]),
                "predict": lambda: model.predict(x),
                "result": model.metrics[0].result,
            }[call]()

    with pytest.raises(WorkerError, match=r"(?s)returned early.*ctx\.local_model"):
        TFCluster.run(sc, main, None, 2).train(sc.parallelize(regression_rows(16), 2), 1)


def test_workers_without_a_strategy_are_warned_and_a_late_one_is_explained(sc, capfd):
    def main(args, ctx):
        return len(list(ctx.get_data_feed().dataset(4)))

    def late(args, ctx):
        assert not compat.is_gpu_available()
        linear_model()
        ctx.strategy()

    assert TFCluster.run(sc, main, None, 2).train(sc.parallelize(regression_rows(16), 2), 1).results == [2, 2]
    assert "training separate models" in capfd.readouterr().err
    with pytest.raises(WorkerError, match="has to come before TensorFlow runs any op"):
        TFCluster.run(sc, late, None, 2, env={"CUDA_VISIBLE_DEVICES": ""}).shutdown()


def preprocessing():
    from keras import layers

    return {
        "word": layers.StringLookup(),
        "number": layers.IntegerLookup(max_tokens=12),
        "text": layers.TextVectorization(output_mode="tf_idf", ngrams=2),
        "tags": layers.StringLookup(output_mode="multi_hot"),
        ("a", "b"): layers.Normalization(),
        "a": layers.Normalization(axis=None),
        "b": layers.Discretization(num_bins=5),
        **{f"id{n}": layers.StringLookup() for n in range(33)},
    }


def state_of(layer):
    if hasattr(layer, "get_vocabulary"):
        weights = getattr(getattr(layer, "_lookup_layer", layer), "idf_weights", [])
        return list(map(str, layer.get_vocabulary())), np.array(weights)
    return [], np.ravel(getattr(layer, "bin_boundaries", None) or [layer.mean, layer.variance])


def test_adapt_gives_every_worker_the_state_of_one_process(spark):
    import tensorflow as tf

    rng = np.random.default_rng(0)
    rows = [
        {
            "word": f"wörd{rng.zipf(1.5) % 300}",
            "number": int(rng.zipf(1.3) % 40),
            "text": " ".join(rng.choice(["The", "cat", "sat,", "on", "a", "mat"], 4)),
            "tags": [f"t{tag}" for tag in rng.integers(9, size=rng.integers(1, 4))],
            "a": float(rng.normal(100, 3)),
            "b": float(rng.exponential()),
            **{f"id{k}": f"v{rng.integers(5 + k)}" for k in range(33)},
        }
        for _ in range(5001)
    ]

    def main(args, ctx):
        ctx.strategy()
        layers = preprocessing()
        ctx.get_data_feed().adapt(layers)
        return {key: state_of(layer) for key, layer in layers.items()}

    report = TFCluster.run(spark, main, None, 2).train(spark.createDataFrame(rows).repartition(3))
    assert report.epochs == []
    for key, layer in preprocessing().items():
        values = [[row[name] for name in key] if isinstance(key, tuple) else row[key] for row in rows]
        if key == "tags":
            layer.adapt(tf.data.Dataset.from_tensors(tf.ragged.constant(values)))
        else:
            layer.adapt(np.array(values))
        vocabulary, numbers = state_of(layer)
        for states in report.results:
            assert states[key][0] == vocabulary, key
            np.testing.assert_allclose(states[key][1], numbers, rtol=1e-5, err_msg=str(key))


def test_a_fit_whose_layers_differ_between_workers_stops_before_the_first_step(sc):
    def main(args, ctx):
        import keras
        import tensorflow as tf

        feed, layers = ctx.get_data_feed(), keras.layers

        def fit(layer, where):
            def apply(x, y):
                return tf.reshape(layer(x), tf.shape(x)), y

            with ctx.strategy().scope():
                first = [keras.Input((), dtype="int64"), layer] if where == "model" else [keras.Input(())]
                model = keras.Sequential([*first, layers.Embedding(99, 1)])
                model.compile("sgd", "mse")
            dataset = feed.dataset(8, map=apply if where == "map=" else None)
            model.fit(dataset.map(apply) if where == ".map" else dataset, verbose=0, shuffle=False)

        ctx.strategy()
        own = np.concatenate(list(feed.batches(8, columns=0)))
        for layer in layers.IntegerLookup(), layers.Normalization(None), layers.Discretization(num_bins=4):
            layer.adapt(own)
            for where in "model", ".map", "map=":
                with pytest.raises(DataError, match=rf"'{layer.name}' differs between workers.*feed\.adapt"):
                    fit(layer, where)
        shared = layers.Discretization(num_bins=4)
        feed.adapt({0: shared})
        fit(shared, "map=")
        feed.next_round()
        # Both workers have the same two vocabularies, each in the other's place.
        orders = [[1, 2], [2, 1]][:: 1 - 2 * ctx.rank]
        swapped = [layers.IntegerLookup(vocabulary=order, name=f"at{n}") for n, order in enumerate(orders)]
        with pytest.raises(DataError, match="'at0' differs"):
            fit(lambda x: swapped[1](swapped[0](x)), ".map")
        fit(keras.Sequential(swapped), "model")

    rows, cluster = sc.parallelize([(n, 1.0) for n in range(40)], 1), TFCluster.run(sc, main, None, 2)
    assert [epoch.rows for epoch in cluster.train(rows).epochs] == [40, 40]
    with pytest.raises(DataError, match=r"'at\d' differs between workers"):
        cluster.train(rows)


def test_adapt_finds_quantiles_in_more_values_than_it_keeps(sc):
    def main(args, ctx):
        import keras

        ctx.get_data_feed().adapt({"x": (layer := keras.layers.Discretization(num_bins=4))})
        return list(layer.bin_boundaries)

    # Skewed, sorted, and other for each worker, so that no part of the values stands for them all.
    values = np.sort(np.random.default_rng(0).exponential(size=1_500_000)).reshape(-1, 100)
    values[1::2] *= 3
    report = TFCluster.run(sc, main, None, 2).train(sc.parallelize([{"x": row} for row in values], 1))
    np.testing.assert_allclose(report.results, [np.quantile(values, [0.25, 0.5, 0.75])] * 2, rtol=0.03)


def test_the_driver_gets_reports_and_stops_all_workers_at_one_step(sc):
    def with_keras(args, ctx):
        import keras

        with ctx.strategy().scope():
            model = linear_model()
        steps = []  # Not the optimizer's count, which older Keras also raises at the end of the data.
        count = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: steps.append(step))
        callbacks = [ctx.report_callback(), count]
        history = model.fit(ctx.get_data_feed().dataset(4), epochs=100, callbacks=callbacks, verbose=0)
        return len(history.epoch), len(steps)

    def by_hand(args, ctx):
        from programs import lockstep

        feed, steps = ctx.get_data_feed(), 0
        for _ in range(feed.num_epochs):
            for _ in feed.batches(4):
                steps += 1
                lockstep(ctx)
                if ctx.is_chief:
                    ctx.report({"epoch": steps // 25})
        return steps

    import threading

    heard = []

    def on_report(node, values):
        heard.append((node, values, threading.current_thread()))
        return not (node == "worker:0" and values["epoch"] == 2)

    rows = sc.parallelize(regression_rows(32), 2)
    assert (
        TFCluster.run(sc, with_keras, None, 2).train(rows, 100, on_report=on_report).results == [(3, 12)] * 2
    )
    assert {thread for *_, thread in heard} == {threading.current_thread()}
    assert set(heard[0][1]) == {"epoch", "loss", "mae"} and {node for node, *_ in heard} == {
        "worker:0",
        "worker:1",
    }
    first, second = TFCluster.run(sc, by_hand, None, 2).train(rows, 100, on_report=on_report).results
    assert first == second and 50 <= first <= 51


def test_columns_give_keras_its_inputs_labels_and_sample_weights(no_leaks):
    def main(args, ctx):
        import keras

        inputs = {name: keras.Input((), name=name) for name in "ab"}
        model = keras.Model(inputs, keras.ops.expand_dims(inputs["a"] - inputs["b"], 1))
        model.compile(loss="mae")
        columns = {"a": "a", "b": "b"}, "label", "weight"
        return model.evaluate(ctx.get_data_feed().dataset(2, columns=columns), verbose=0)

    rows = [{"a": 5.0, "b": 1.0, "label": 0.0, "weight": weight} for weight in (1.0, 2.0)]
    assert testing.run_in_process(main, None, rows) == 6


@pytest.fixture
def meet():
    """Gives its argument back, once a second thread has called it too."""
    import threading

    meeting = threading.Barrier(2, timeout=30)

    def meet(value):
        meeting.wait()
        return value

    return meet


def test_map_is_applied_to_each_row_in_parallel_and_keeps_the_batches(no_leaks, meet):
    import tensorflow as tf

    def main(args, ctx):
        tf.random.set_seed(1)
        feed = ctx.get_data_feed()
        dataset = feed.dataset(
            4, map=lambda n, _: (tf.numpy_function(meet, [n], tf.int64), tf.random.uniform([]))
        )
        return [(ids.numpy().tolist(), noise.numpy().tolist()) for ids, noise in dataset]

    ids, noise = zip(*testing.run_in_process(main, None, [(n, "x") for n in range(10)]), strict=True)
    assert ids == ([0, 1, 2, 3], [4, 5, 6, 7], [8, 9])
    assert len({value for batch in noise for value in batch}) == 10


def test_no_tuner_holds_up_the_end_of_a_pass_and_autotune_is_still_parallel(no_leaks, meet):
    import tensorflow as tf

    def main(args, ctx):
        dataset = ctx.get_data_feed().dataset(1)
        dataset = dataset.map(lambda n: tf.numpy_function(meet, [n], tf.int64), tf.data.AUTOTUNE)
        assert dataset.options().autotune.enabled is False
        return [int(n[0]) for n in dataset.prefetch(tf.data.AUTOTUNE)]

    assert testing.run_in_process(main, None, list(range(8))) == list(range(8))
