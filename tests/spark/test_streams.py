import itertools
import os
import time

import faults
import numpy as np
import pytest
import resuming
from programs import lockstep

from tfos_feed import DataError, TFCluster
from tfos_feed._worker.checkpoints.loop import Loop


def take_steps(args, ctx):
    batches = []
    for batch in ctx.get_data_feed().batches(10, columns=args["columns"]):
        batches.append(batch.tolist())
        lockstep(ctx)
        if len(batches) == args["steps"]:
            break
    return batches


def test_a_streaming_dataframe_is_one_endless_pass_that_stops_with_the_workers(spark):
    stream = (
        spark.readStream.format("rate-micro-batch")
        .option("rowsPerBatch", 77)
        .option("numPartitions", 2)
        .load()
    )
    cluster = TFCluster.run(spark, take_steps, {"columns": "value", "steps": 20}, 2, queue_bytes=1)
    assert not cluster.train(stream).finished
    results = cluster.shutdown()
    ids = [row for batches in results for batch in batches for row in batch]
    assert sorted(ids) == list(range(5 * 77))
    assert not spark.streams.active


def test_a_stream_cannot_be_counted(spark):
    cluster = TFCluster.run(spark, lambda args, ctx: ctx.get_data_feed().num_rows, None, 1)
    with pytest.raises(DataError, match="A stream has no number of rows"), cluster:
        cluster.train(spark.readStream.format("rate").load())


@pytest.mark.filterwarnings("ignore:DStream is deprecated")
def test_a_dstream_stops_with_the_workers(sc):
    from pyspark.streaming import StreamingContext

    ssc = StreamingContext(sc, 0.1)
    stream = ssc.queueStream([sc.parallelize(range(n, n + 51), 2) for n in range(0, 510, 51)])
    cluster = TFCluster.run(sc, take_steps, {"columns": None, "steps": 12}, 2)
    cluster.train(stream)
    ssc.start()
    ids = [row for batches in cluster.shutdown(ssc) for batch in batches for row in batch]
    assert sorted(ids) == list(range(204))
    assert StreamingContext.getActive() is None and sc.parallelize([1]).sum() == 1


def files_of(spark, folder, sizes, first=0):
    """A stream that deletes what it has committed, with a micro-batch for each of these numbers of ids."""
    folder.mkdir(exist_ok=True)
    for size in sizes:
        (file := folder / f"{first}.csv").write_text("".join(f"{first + n}\n" for n in range(size)))
        os.utime(file, (time.time() - 5000 + first,) * 2)
        first += size
    reader = spark.readStream.schema("id long").options(maxFilesPerTrigger=1, cleanSource="delete")
    return reader.csv(str(folder))


def test_every_row_once_spark_commits_only_what_the_workers_have_had(spark, tmp_path):
    def main(args, ctx):
        batches = itertools.islice(ctx.get_data_feed().batches(10, columns="id"), 13)
        return [time.sleep(0.1) or batch.tolist() for batch in batches]

    with TFCluster.run(spark, main, None, 1) as cluster:
        cluster.train(files_of(spark, tmp_path, [50] * 8))
    assert np.ravel(cluster.shutdown()).tolist() == list(range(130))
    assert {f"{first}.csv" for first in range(100, 400, 50)} <= set(os.listdir(tmp_path))


@pytest.mark.parametrize(
    ("way", "steps", "distinct"), [("batches", 7, 44), ("next_batch", 6, 44), ("drop_remainder", 4, 40)]
)
def test_equal_steps_and_no_batch_waits_for_the_next_micro_batch(spark, tmp_path, way, steps, distinct):
    def main(args, ctx):
        feed = ctx.get_data_feed()
        batches = feed.batches(5, columns="id", drop_remainder=way == "drop_remainder", shuffle=40)
        if way == "next_batch":
            batches = iter(lambda: [row.id for row in feed.next_batch(5)], None)
        return [lockstep(ctx) or list(batch) for batch in itertools.islice(batches, steps)]

    with TFCluster.run(spark, main, None, 2) as cluster:
        cluster.train(files_of(spark, tmp_path, [21, 1, 22]), feed_timeout=20)
    batches = [batch for own in cluster.shutdown(timeout=60) for batch in own]
    assert len(set().union(*batches)) == distinct and all(0 < len(batch) <= 5 for batch in batches)


def count_stream(args, ctx):
    """Its model is how often each row was trained on. It is killed at some steps, each time at a later one."""
    counts = resuming.Variable(args["rows"])
    checkpoints = Loop(ctx.mgr._saver, None, None)
    assert checkpoints.restore(counts) == 0
    for step, batch in enumerate(ctx.get_data_feed().batches(5, columns="id")):
        ids = np.concatenate(ctx._link.gather("step", batch))
        counts.assign(counts.value + np.bincount(ids, minlength=args["rows"]))
        if args["steps"]:
            checkpoints.step()
        if ctx.attempt < len(args["kills"]) and step == args["kills"][ctx.attempt]:
            time.sleep(0.02 * ctx.attempt)
            faults.kill_self()
        if counts.value[: args["until"]].all():
            checkpoints.save(1)
            return counts.value.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "kills"), [(True, [1, 2, 5, 3, 6]), (False, [4])], ids=["step", "only save"]
)
def test_every_row_once_in_a_stream_that_is_killed_and_then_run_again(
    spark, tmp_path, monkeypatch, steps, kills
):
    def run(stream, until, kills=()):
        args = {"rows": 360, "until": until, "kills": kills, "steps": steps}
        options = {"checkpoint_dir": tmp_path / "checkpoints", "max_restarts": 5, "resume": True}
        with TFCluster.run(spark, count_stream, args, 2, **options) as cluster:
            report = cluster.train(stream, feed_timeout=30)
        assert report.restarts == len(kills)
        return cluster.shutdown()[0]

    monkeypatch.setattr("tfos_feed._driver.attempts._FIRST_PAUSE", 0)
    assert run(files_of(spark, tmp_path / "in", [30] * 10), 300, kills) == [1] * 300 + [0] * 60
    assert run(files_of(spark, tmp_path / "in", [30] * 2, first=300), 360) == [1] * 360


@pytest.mark.slow
def test_a_fit_on_a_stream_goes_on_in_its_next_run(spark, tmp_path):
    def main(until, ctx):
        import keras

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.0), "mse")
        seen = []

        def step(batch, logs):
            seen.append(batch)
            model.stop_training = len(seen) == 5

        callbacks = [ctx.checkpoint_callback(), keras.callbacks.LambdaCallback(on_train_batch_end=step)]
        dataset = ctx.get_data_feed().dataset(10, columns=(["id"], "id"), dtypes="float32")
        model.fit(dataset.prefetch(2), callbacks=callbacks, verbose=0)
        return int(model.optimizer.iterations)

    for run in range(2):
        with TFCluster.run(spark, main, None, 1, checkpoint_dir=tmp_path / "checkpoints") as cluster:
            cluster.train(files_of(spark, tmp_path / "in", [25, 15], first=40 * run), feed_timeout=30)
        assert cluster.shutdown() == [5 * (run + 1)]
