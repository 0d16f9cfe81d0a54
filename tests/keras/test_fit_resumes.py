"""A training that is killed and resumed ends as the unbroken one does."""

import faults
import interrupted_fits
import numpy as np
import pytest
from programs import linear_model, regression_rows
from resuming import fit
from sampling import sample

from tfos_feed import TFCluster, WorkerDiedError, _in_process, testing
from tfos_feed._worker import exceptions

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("args", "workers"),
    [
        ({"kill": 13}, (2, 3)),
        ({"kill": 30, "repeat": True}, (2, 1)),
        ({"kill": 14, "together": 2, "dropout": 0.3}, (1, 1)),
    ],
    ids=["more workers", "repeat", "random state"],
)
def test_the_same_run_again_across_a_kill_in_mid_epoch(sc, tmp_path, args, workers):
    rows = regression_rows(12 * 16 + 6)

    def submit(count, folder="checkpoints", **changes):
        given = {**args, "marker": str(tmp_path / "killed"), **changes}
        return TFCluster.run(sc, fit, given, count, checkpoint_dir=tmp_path / folder).train(
            sc.parallelize(rows, 3), 3
        )

    with pytest.raises(WorkerDiedError):
        submit(workers[0])
    report = submit(workers[1])
    steps, undisturbed = testing.run_in_process(fit, {**args, "kill": 999}, rows, 3)
    assert report.resumed_step in (8, 12) and f"Resumed after step {report.resumed_step} of epoch" in str(
        report
    )
    for taken, weights in report.results:
        assert taken == steps == 3 * 17
        for got, wanted in zip(weights, undisturbed, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4, rtol=0)


class Killed(Exception):
    pass


def kill():
    raise Killed


def in_process(folder, program, args, rows, epochs=0):
    return _in_process.run(program, args, rows, epochs, str(folder / "checkpoints"))


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.table
@pytest.mark.parametrize("seed", sample(range(20), 3))
def test_the_same_run_again_with_callbacks_in_any_shape_of_loop(no_leaks, tmp_path_factory, seed):
    def run(folder, **more):
        return in_process(
            folder, interrupted_fits.fit, args | {"folder": str(folder)} | more, interrupted_fits.ROWS
        )

    args, folder = interrupted_fits.shape_of(seed), tmp_path_factory.mktemp("resumed")
    unbroken = run(tmp_path_factory.mktemp("unbroken"))
    with pytest.raises(Killed):
        run(folder, fault=kill)
    assert run(folder) == unbroken, args
    assert run(folder) == unbroken, "killed after the fit"


def test_the_same_run_again_with_callbacks_on_two_workers(sc, tmp_path_factory):
    def run(**more):
        folder = tmp_path_factory.mktemp("run")
        args = interrupted_fits.shape_of(0) | {
            "steps": 3,
            "every_steps": 2,
            "kill": 12,
            "folder": str(folder),
        }
        cluster = TFCluster.run(
            sc, interrupted_fits.fit, args | more, 2, checkpoint_dir=folder, max_restarts=1
        )
        return cluster.train(sc.parallelize(interrupted_fits.ROWS, 2))

    resumed = run(fault=faults.kill_self)
    assert resumed.resumed_from and resumed.results == run().results


@pytest.mark.parametrize("in_fit", [True, False], ids=["fit", "own loop"])
def test_every_optimizer_and_variable_that_a_model_holds_is_saved(no_leaks, tmp_path_factory, in_fit):
    def main(dies, ctx):
        import keras
        import tensorflow as tf

        class Pair(keras.Model):
            def __init__(self):
                super().__init__()
                self.parts = [keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]) for _ in range(2)]
                self.own = {"optimizers": [keras.optimizers.Adam(0.1) for _ in self.parts]}
                self.noise, self.built = tf.random.Generator.from_seed(1), True

            def train_step(self, data):
                for part, optimizer in zip(self.parts, self.own["optimizers"], strict=True):
                    with tf.GradientTape() as tape:
                        loss = tf.reduce_mean((part(data[0]) - data[1] + self.noise.normal([])) ** 2)
                    optimizer.apply(tape.gradient(loss, part.trainable_variables), part.trainable_variables)
                return {"loss": loss}

        keras.utils.set_random_seed(0)
        model, checkpoints, dataset = Pair(), ctx.checkpoint_callback(), ctx.get_data_feed().dataset(8)
        model.compile()
        if in_fit:
            death = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: n == 2 and dies and kill())
            model.fit(dataset, epochs=4, callbacks=[checkpoints, death], verbose=0)
        else:
            module, batches = tf.Module(), iter(dataset)
            module.model = model
            for epoch in range(checkpoints.restore(module), 4):
                if epoch == 2 and dies:
                    kill()
                model.train_step(next(batches))
                checkpoints.save(epoch + 1)
        return [each.tolist() for each in model.get_weights()]

    folder, rows = tmp_path_factory.mktemp("resumed"), regression_rows(32)
    with pytest.raises(Killed):
        in_process(folder, main, True, rows)
    assert in_process(folder, main, False, rows) == in_process(
        tmp_path_factory.mktemp("u"), main, False, rows
    )


def test_vocabularies_are_the_ones_that_were_trained_with(no_leaks, tmp_path):
    def main(args, ctx):
        import keras

        feed, words = ctx.get_data_feed(), [row["word"] for row in rows]
        learnt = [keras.layers.StringLookup(output_mode="one_hot"), keras.layers.Normalization(axis=None)]
        feed.adapt(dict(zip(["word", "x"], learnt, strict=True)))
        given = [
            keras.layers.StringLookup(vocabulary=list(dict.fromkeys(words))[:2], output_mode="one_hot"),
            keras.layers.Normalization(axis=None, mean=float(len(rows)), variance=2.0),
            keras.layers.Discretization([len(rows) - 3.5]),
        ]
        inputs = {"word": keras.Input((), dtype="string"), "x": keras.Input(())}
        outputs = [layer(inputs["word" if "lookup" in layer.name else "x"]) for layer in learnt + given]
        flat = [keras.layers.Reshape((-1,))(keras.ops.cast(each, "float32")) for each in outputs]
        model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(flat)))
        model.compile("sgd", "mse")
        dataset = feed.dataset(9, columns=({"word": "word", "x": "x"}, "x"))
        model.predict(dataset, verbose=0)
        model.fit(dataset, callbacks=[ctx.checkpoint_callback()], verbose=0)
        return model.predict(
            {"word": np.array(["a", "b", "c"], object), "x": np.arange(3.0)}, verbose=0
        ).tolist()

    rows = [{"word": word, "x": float(n)} for n, word in enumerate("aabb")]
    trained = in_process(tmp_path, main, None, rows)
    rows = [{"word": word, "x": float(n)} for n, word in enumerate("ccbbbaa")]
    assert in_process(tmp_path, main, None, rows) == trained


def test_what_cannot_be_saved_or_written_is_refused_before_the_first_step(no_leaks):
    def main(args, ctx):
        import keras
        import tensorflow as tf

        class Own(keras.callbacks.Callback):
            get_state, set_state = object, print

        model, dataset = linear_model(), ctx.get_data_feed().dataset(4)
        for given in [np.zeros(3)], tf.Module(), [model, keras.metrics.Mean()]:
            with pytest.raises(TypeError, match="checkpoint"):
                ctx.checkpoint_callback().restore(given)
        with pytest.raises(TypeError, match=r"Own\.get_state cannot be saved"):
            model.fit(dataset, callbacks=[ctx.checkpoint_callback(), Own()], verbose=0)
        for kind in "CSVLogger", "TensorBoard", "ModelCheckpoint", "BackupAndRestore":
            with pytest.raises(ValueError, match=rf"{kind} points at 'hdfs:.*ctx\.output_dir"):
                model.fit(dataset, callbacks=[getattr(keras.callbacks, kind)("hdfs:///m.keras")], verbose=0)
        assert int(model.optimizer.iterations) == 0
        for write in model.save, model.export, tf.io.gfile.makedirs:
            with pytest.raises(Exception) as caught:
                write("hdfs://host/m.keras")
            assert "ctx.output_dir" in exceptions.for_exception("worker:0", caught.value).text

    testing.run_in_process(main, None, regression_rows(8))


def test_loaded_saved_models_and_layers_of_any_name_are_saved(no_leaks, tmp_path):
    def main(value, ctx):
        import keras
        import tensorflow as tf

        class Normalization(keras.layers.Layer):
            def call(self, x):
                return x

        plain, module = tf.Module(), tf.Module()
        plain.weight = tf.Variable(0.0)
        plain.get = tf.function(lambda: plain.weight + 0, input_signature=[])
        tf.saved_model.save(plain, str(tmp_path / "plain"))
        module.loaded, module.layer = tf.saved_model.load(str(tmp_path / "plain")), Normalization()
        module.traced = plain.get.get_concrete_function()
        checkpoints = ctx.checkpoint_callback()
        if not checkpoints.restore(module):
            module.loaded.weight.assign(value)
            checkpoints.save(1)
        return float(module.loaded.weight)

    assert [in_process(tmp_path, main, value, [0]) for value in (3.0, 4.0)] == [3, 3]


def test_a_program_that_lacks_the_checkpoints_fit_is_told(no_leaks, tmp_path):
    def main(phases, ctx):
        import tensorflow as tf

        for epoch in range(phases):
            if (checkpoints := ctx.checkpoint_callback()).restore(tf.Variable(0)) <= epoch:
                checkpoints.save(epoch + 1)

    in_process(tmp_path, main, 2, [0])
    with pytest.raises(ValueError, match="from a later fit or loop"):
        in_process(tmp_path, main, 1, [0])
