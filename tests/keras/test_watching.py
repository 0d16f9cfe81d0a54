"""What the driver sees of an estimator's fit, and what Ctrl-C leaves of it."""

import json
import os
import re
import signal
import threading
import time

import numpy as np
import pytest
from programs import blocks

from tfos_feed._driver import console
from tfos_feed.ml import KerasRegressor

pytestmark = pytest.mark.slow


def counting_model():
    """Its bias, which is its prediction, counts the steps."""
    import keras

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0), lambda _, predicted: -predicted)
    return model


@pytest.fixture
def frame(spark):
    return spark.range(96).selectExpr("array(0.0d) AS features", "0.0d AS label", "id >= 80 AS held_out")


def estimator(**params):
    return KerasRegressor(
        counting_model, numWorkers=2, batchSize=4, validationIndicatorCol="held_out", **params
    )


def steps_of(model):
    return round(float(model.getModel().predict_on_batch(np.zeros((1, 1)))[0, 0]))


def test_each_epoch_is_shown_and_given_to_on_epoch_once_and_all_else_is_quiet(frame, capfd, caplog):
    seen, nodes = [], []

    def on_epoch(epoch, logs):
        seen.append((epoch, logs))
        return epoch < 2

    options = {"on_report": lambda node, values: nodes.append((node, values["epoch"]))}
    fitting = estimator(epochs=9, onEpoch=on_epoch, trainOptions=options)
    capfd.readouterr()
    model = fitting.fit(frame)
    out, err = capfd.readouterr()
    assert not caplog.messages
    assert [epoch for epoch, _ in seen] == [0, 1, 2] and fitting.partialModel is None
    assert {name: [logs[name] for _, logs in seen] for name in seen[0][1]} == model.history
    assert sorted(nodes)[:2] == [("worker:0", 0), ("worker:0", 1)] and steps_of(model) == 30
    lines = [line for line in (out + err).splitlines() if " rows/s" not in line]
    assert lines == [f"epoch {n + 1}/9: loss {-4.5 - 10 * n:g}, val_loss {-10 - 10 * n}" for n in range(3)]
    assert model._repr_html_().count("<circle") == 6 and "rows per worker" in model._repr_html_()


def test_ctrl_c_keeps_the_model_of_one_step_and_a_checkpoint_to_go_on_from(frame, tmp_path, monkeypatch):
    def callbacks():
        import keras

        return [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: time.sleep(0.25))]

    def update(self, step):
        shown.append(step.text())
        if step.label == "epoch 2" and step.rows > 16 and step.loss and not signals:
            signals.append(signal.raise_signal(signal.SIGINT))

    shown, signals, handler = [], [], signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(console.Progress, "update", update)
    fitting = estimator(epochs=2, clusterOptions={"checkpoint_dir": str(tmp_path)})
    with pytest.raises(KeyboardInterrupt):
        fitting.fit(frame, {fitting.callbacks: callbacks})
    partial = fitting.partialModel
    first, cut = partial.report.epochs
    assert first.complete and not cut.complete and len(set(cut.rows_per_worker)) == 1
    assert 10 < steps_of(partial) == 10 + cut.steps < 20 and len(partial.history["loss"]) == 1
    assert any(re.search(r"epoch 1: .*, loss -", text) for text in shown)
    assert signal.getsignal(signal.SIGINT) is handler
    resumed = fitting.fit(frame, {fitting.callbacks: callbacks})
    assert (resumed.report.resumed_from, steps_of(resumed), fitting.partialModel) == (1, 20, None)


def test_ctrl_c_between_two_epochs_keeps_the_first(frame):
    fitting = estimator(
        epochs=10_000, onEpoch=lambda epoch, _: signal.raise_signal(signal.SIGINT) if epoch == 0 else None
    )
    with pytest.raises(KeyboardInterrupt):
        fitting.fit(frame)
    model = fitting.partialModel
    assert steps_of(model) == sum(epoch.steps for epoch in model.report.epochs) >= 10


def test_ctrl_c_in_validation_keeps_that_epoch(frame):
    driver = os.getpid()

    def callbacks():
        import keras

        class Interrupt(keras.callbacks.Callback):
            def on_test_begin(self, logs=None):
                time.sleep(0.6)
                if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 0:
                    os.kill(driver, signal.SIGINT)
                time.sleep(1)

        return [Interrupt()]

    fitting = estimator(epochs=3, callbacks=callbacks)
    with pytest.raises(KeyboardInterrupt):
        fitting.fit(frame)
    assert fitting.partialModel.history == {"loss": [-4.5], "val_loss": [-10]}
    assert steps_of(fitting.partialModel) == 10 and fitting.copy().partialModel is None


def test_ctrl_c_during_a_restart_ends_the_fit_with_no_model(frame):
    def callbacks():
        import keras

        return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch and os._exit(1))]

    options = {"max_restarts": 1, "before_restart": lambda _: signal.raise_signal(signal.SIGINT)}
    fitting = estimator(epochs=2, callbacks=callbacks, clusterOptions=options)
    with pytest.raises(KeyboardInterrupt):
        fitting.fit(frame)
    assert fitting.partialModel is None


def test_a_second_ctrl_c_ends_everything_at_once(frame):
    def callbacks():
        import keras

        return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: time.sleep(600 * epoch))]

    def on_epoch(epoch, logs):
        signal.raise_signal(signal.SIGINT)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()

    fitting = estimator(epochs=2, callbacks=callbacks, onEpoch=on_epoch)
    with pytest.raises(KeyboardInterrupt):
        fitting.fit(frame)
    assert fitting.partialModel is None


def test_a_fitted_model_goes_through_mlflow_and_gives_probabilities(spark, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"file:{tmp_path}/runs")
    monkeypatch.chdir(tmp_path)
    import mlflow
    import optuna

    from tfos_feed.ml import KerasClassifier

    def build(lr):
        import keras

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, "sigmoid")])
        model.compile(keras.optimizers.SGD(lr), "binary_crossentropy")
        return model

    df = spark.range(64).selectExpr("array(id % 2 * 2 - 1.0d) AS features", "id % 2 AS label")
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=1))
    names = {
        "mlflow": mlflow,
        "KerasClassifier": KerasClassifier,
        "build": build,
        "df": df,
        "trial": study.ask(),
    }
    examples = [block for block in blocks("docs/ml.md", "python") if "mlflow" in block or "trial" in block]
    with mlflow.start_run() as run:
        exec("\n".join(examples), names)
    logged = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert [each.step for each in logged] == list(range(5))
    assert len(names["pruned"].history["loss"]) == 2
    wanted = names["model"].transform(df).select("probability").collect()
    assert names["scored"].select("probability").collect() == wanted
