"""Promise 11: several workers give the result of one process, or say before the first step why they cannot."""

import csv
import os
import traceback

import keras_options as options
import leaks
import numpy as np
import pytest
import random_models
from hard_models import HARD
from keras_options import BATCH, Case, assert_same, in_one_process, on_workers
from programs import split_cpu
from sampling import sample

from tfos_feed import ClusterError, TFCluster
from tfos_feed._driver.coordinator import watchdog

pytestmark = pytest.mark.slow

# With EVERY_MODEL=200, three workers get the whole table too, and that many random models are tried.
EVERY_MODEL = int(os.environ.get("EVERY_MODEL", 0))
RANDOM = {f"random model {seed}": random_models.case(seed) for seed in range(EVERY_MODEL or 8)}
CASES = options.CASES | HARD | RANDOM
# Three replicas sum in a ring, and have one in the middle of a gather.
ON_THREE = [
    "a mask",
    "repeated ids under Adam",
    "in-batch negatives over embeddings",
    "a GAN",
    "texts that are padded inside the model",
    *list(RANDOM)[:4],
]
# Those that take another way through a step when a worker has several replicas.
WITH_REPLICAS = [
    "global_clipnorm",
    "a loss of one's own with a mask",
    "repeated ids under Adam",
    "a GAN",
    "a layer that counts rows",
    "run_eagerly",
]


def fit_cases(cases, ctx):
    outcomes, notices = {}, []
    ctx._link.warn = notices.append
    for name, case in cases.items():
        notices.clear()
        try:
            outcomes[name] = on_workers(case, ctx), list(notices)
        except Exception:  # One case's error is to fail that case's test.
            outcomes[name] = traceback.format_exc()
    return outcomes


def assert_all_same(results, name):
    for outcomes in results:
        assert not isinstance(outcomes[name], str), outcomes[name]
    (first, notices), (last, _) = results[0][name], results[-1][name]
    assert_same(first, in_one_process(CASES[name], workers=len(results)), CASES[name].tolerance)
    assert_same(first, last, 0)
    assert bool(notices) == CASES[name].whole, notices
    assert all("every replica computes all rows" in notice for notice in notices)


def selected_cases(session, scratch, request, workers):
    """One cluster for all the cases that have been selected."""
    items = (item for item in request.session.items if request.fixturename in item.fixturenames)
    cases = {name: CASES[name] for name in (item.callspec.params["case"] for item in items)}
    check = leaks.Check(scratch)
    results = options.train(
        TFCluster.run(session, fit_cases, cases, workers, keep_warm=300), session.sparkContext
    )
    check.assert_nothing_left()
    return results


@pytest.fixture(scope="module")
def two_workers(_session, scratch, request):
    return selected_cases(_session, scratch, request, 2)


@pytest.fixture(scope="module")
def three_workers(_session, scratch, request):
    return selected_cases(_session, scratch, request, 3)


@pytest.mark.timeout(900 + 10 * EVERY_MODEL)
@pytest.mark.table
@pytest.mark.parametrize("case", CASES if EVERY_MODEL else sample(CASES, 20))
def test_two_workers_give_the_weights_and_logs_of_one_process(two_workers, case):
    assert_all_same(two_workers, case)


@pytest.mark.timeout(900 + 10 * EVERY_MODEL)
@pytest.mark.table
@pytest.mark.parametrize("case", CASES if EVERY_MODEL else sample(ON_THREE, 3))
def test_three_workers_give_them_too(three_workers, case):
    assert_all_same(three_workers, case)


def test_several_replicas_in_each_worker_give_them_too(sc):
    def main(cases, ctx):
        split_cpu(2)
        return fit_cases(cases, ctx)

    results = options.train(TFCluster.run(sc, main, {name: CASES[name] for name in WITH_REPLICAS}, 2), sc)
    for name in WITH_REPLICAS:
        assert_all_same(results, name)


def test_the_fast_way_for_keras_own_losses_and_metrics_gives_what_the_general_one_does(sc):
    names = ["sample weights", "metrics with a state", "reduction mean_with_sample_weight", "ignore_class"]

    def main(args, ctx):
        from tfos_feed._tensorflow.keras import known

        exchange, found = ctx.strategy().team.exchange, []
        stock, gathers = exchange.gather, []
        exchange.gather = lambda *args: gathers.append(1) or stock(*args)
        for _ in "fast", "general":
            found.append(([on_workers(CASES[name], ctx) for name in names], len(gathers)))
            known.is_loss_by_row = known.is_metric_by_row = lambda *_: False
        return found

    for (fast, none), (general, some) in options.train(TFCluster.run(sc, main, None, 2), sc):
        assert_same(fast, general)
        assert none == 0 and some == 2 * len(names)


def test_callbacks_that_write_do_so_once_and_a_backup_resumes_all_workers(sc, tmp_path):
    def writers(folder):
        import keras

        return [
            keras.callbacks.CSVLogger(f"{folder}/log.csv", append=True),
            keras.callbacks.ModelCheckpoint(f"{folder}/best.keras", save_best_only=True),
            keras.callbacks.TensorBoard(f"{folder}/board", histogram_freq=1),
            keras.callbacks.ProgbarLogger(),
        ]

    def interrupted_once(fit, folder):
        import keras

        def interrupt(epoch, logs):
            if epoch == 1:
                raise InterruptedError

        with pytest.raises(InterruptedError):
            fit([keras.callbacks.BackupAndRestore(folder), keras.callbacks.LambdaCallback(interrupt)])
        return fit([keras.callbacks.BackupAndRestore(folder)])

    case = Case(optimizer=lambda k: k.optimizers.Adam(0.02))

    def main(args, ctx):
        own = str(tmp_path / f"backup{ctx.rank}")  # As on hosts that share no disk.
        resumed = interrupted_once(lambda callbacks: on_workers(case, ctx, callbacks), own)
        return on_workers(case, ctx, writers(tmp_path)), resumed

    results = options.train(TFCluster.run(sc, main, None, 2), sc)
    expected = in_one_process(case)
    for written, resumed in results:
        assert_same(written, expected)
        assert_same(resumed["weights"], expected["weights"])
        assert_same(resumed["epochs"], {name: values[1:] for name, values in expected["epochs"].items()})
    with open(tmp_path / "log.csv") as log:
        assert_same([float(row["loss"]) for row in csv.DictReader(log)], expected["epochs"]["loss"])
    import keras

    assert_same(keras.saving.load_model(tmp_path / "best.keras").get_weights(), expected["weights"])
    assert len(list(tmp_path.glob("board/train/events*"))) == 1


@pytest.mark.parametrize("pack", [0, 1], ids=["in one collective", "in one for each gradient"])
def test_what_one_worker_alone_meets_is_decided_alike_by_all(sc, pack):
    def main(args, ctx):
        import keras
        import tensorflow as tf

        ctx.strategy(tf.distribute.experimental.CommunicationOptions(bytes_per_pack=pack))
        feed, found = ctx.get_data_feed(), {}

        def fit(case, change=lambda dataset: dataset):
            with ctx.strategy().scope():
                model = options.build(case)
            return options.fit(case, model, change(feed.dataset(BATCH, columns=case.columns)), None)

        def with_nan(dataset):
            return dataset.enumerate().map(
                lambda n, xy: (xy[0], xy[1] / tf.cast(n + 9 * ctx.rank != 2, "float32"))
            )

        found["nan"] = fit(Case(callbacks=lambda k: [k.callbacks.TerminateOnNaN()]), with_nan)
        for name in "repeated ids under Adam", "a mask":
            found[name] = fit(CASES[name], lambda dataset: dataset.filter(lambda *_: not ctx.rank))
        normalised = Case(lambda k: options.dense(k, keras.layers.BatchNormalization()))
        found["no rows"] = fit(normalised, lambda dataset: dataset.filter(lambda *_: not ctx.rank))
        return found, list(feed.batches(BATCH, columns=("tokens", "y", "tags")))

    (first, batches), (second, _) = options.train(TFCluster.run(sc, main, None, 2), sc)
    assert len(first["nan"]["batches"]) == len(second["nan"]["batches"]) == 3
    assert all(np.isfinite(each).all() for found in (first, second) for each in found["no rows"]["weights"])
    import tensorflow as tf

    tokens, y, tags = map(np.concatenate, zip(*batches, strict=True))
    for name, labels in ("repeated ids under Adam", y), ("a mask", tags):
        dataset = tf.data.Dataset.from_tensor_slices((tokens, labels)).batch(BATCH)
        expected = options.fit(CASES[name], options.build(CASES[name]), dataset, None)
        assert_same([first[name], second[name]], [expected] * 2)


def test_a_step_is_one_collective_whose_size_follows_the_rows_and_not_the_tables(sc):
    def main(args, ctx):
        import keras
        import tensorflow as tf

        given = tf.distribute.experimental.CommunicationOptions(timeout_seconds=77)
        strategy, feed, sizes = ctx.strategy(communication_options=given), ctx.get_data_feed(), []
        with pytest.raises(ValueError, match="made already"):
            ctx.strategy(given)
        stock = tf.raw_ops.CollectiveGatherV2

        def noting(input, **arguments):
            assert arguments["timeout_seconds"] == 77
            with tf.control_dependencies([tf.numpy_function(sizes.append, [tf.size(input)], [])]):
                return stock(input=tf.identity(input), **arguments)

        tf.raw_ops.CollectiveGatherV2, found = noting, []
        for ids in 50, 50_000:
            with strategy.scope():
                layers = [keras.layers.Embedding(ids, 3), keras.layers.Flatten(), keras.layers.Dense(1)]
                model = keras.Sequential([keras.Input((4,), dtype="int64"), *layers])
                model.compile("adam", "mse", metrics=["mae"])
            dataset = feed.dataset(BATCH, columns=("tokens", "y"))
            model.fit(dataset, verbose=0, shuffle=False)
            sizes.clear()
            made = strategy.team.exchange.made
            model.fit(dataset, verbose=0, shuffle=False)
            found.append((list(sizes), strategy.team.exchange.made - made))
        return found

    for (small, others), (large, _) in options.train(TFCluster.run(sc, main, None, 2), sc):
        assert small == large and others == 0
        assert len(small) == 5 + 1  # The steps, and the end of the rows.
        assert {size % 16 for size in small} == {0}  # Else TensorFlow copies a buffer to cut it.


def test_an_embeddings_rows_that_outgrow_their_place_are_sent_again(sc):
    def build():
        import keras

        keras.utils.set_random_seed(1)
        layers = [keras.layers.Embedding(50, 3), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((None,), dtype="int64"), *layers])
        model.compile(keras.optimizers.Adam(0.05), "mse")
        return model

    def fit(model, dataset):
        import tensorflow as tf

        def longer(step, batch):
            return tf.tile(batch[0], [1, 1 + 40 * (step % 2)]), batch[1]

        model.fit(dataset.enumerate().map(longer), verbose=0, shuffle=False)
        return model.get_weights()

    def main(args, ctx):
        with ctx.strategy().scope():
            model = build()
        return fit(model, ctx.get_data_feed().dataset(BATCH, columns=("tokens", "y")))

    results = options.train(TFCluster.run(sc, main, None, 2), sc)
    import tensorflow as tf

    rows = options.table(0)
    expected = fit(build(), tf.data.Dataset.from_tensor_slices((rows["tokens"], rows["y"])).batch(2 * BATCH))
    assert_same(results, [expected] * 2)


def test_a_callback_that_stops_one_worker_alone_is_named(sc, monkeypatch):
    monkeypatch.setattr(watchdog, "NOTICE_SECONDS", 3)

    def main(args, ctx):
        on_workers(Case(callbacks=options.stopping_on_a_batch if ctx.is_chief else lambda k: []), ctx)

    with pytest.raises(ClusterError, match="has to do so on all of them"):
        options.train(TFCluster.run(sc, main, None, 2), sc)
