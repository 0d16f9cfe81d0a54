"""Promise 12: `shuffle=True`, and checkpoints in mid-epoch."""

import os
import random
import sys
import time

import numpy as np
import pytest
import resuming
from programs import first_time, ids, ids_of, read_ids, through
from resuming import global_batches

from tfos_feed import DataError, TFCluster, WorkerDiedError

ROWS = 603


def shuffled(sc, data, workers, epochs=2, cache=False, queue_bytes=1 << 20, **options):
    options = {"batch_size": 12 // workers, "shuffle": True, "seed": 1, **options}
    return TFCluster.run(sc, read_ids, options, workers, queue_bytes=queue_bytes).train(
        data, epochs, cache=cache
    )


def test_the_same_run_again_on_any_number_of_workers_in_any_order_of_tasks(spark, sc, tmp_path):
    def flaky(number, rows):
        for row in rows:
            if row == 300 and not first_time(tmp_path / "counted") and first_time(tmp_path / "failed"):
                os._exit(1)
            yield row

    rdd = sc.range(ROWS, numSlices=3).union(sc.parallelize([], 1)).mapPartitionsWithIndex(flaky)
    reports = [
        shuffled(sc, rdd, 2),
        shuffled(sc, sc.range(ROWS, numSlices=1), 1),
        shuffled(sc, spark.range(ROWS).repartition(3).sort("id"), 3, columns="id"),
    ]
    first, second = wanted = global_batches(reports[0])
    assert (tmp_path / "failed").exists() and all(global_batches(report) == wanted for report in reports)
    assert all(
        (e.rows, e.exact, e.complete) == (ROWS, True, True) for report in reports for e in report.epochs
    )
    assert ids_of(reports[0].results, 0) == ids_of(reports[0].results, 1) == list(range(ROWS))
    assert (
        first != second
        and abs(np.corrcoef([np.mean(batch) for batch in first], range(len(first)))[0, 1]) < 0.4
    )
    cached = global_batches(shuffled(sc, rdd, 2, epochs=3, cache=True))
    assert (
        cached[0] == first
        and cached[1] != cached[2] != first
        and sorted(np.concatenate(cached[2])) == list(range(ROWS))
    )
    unseeded = [global_batches(shuffled(sc, rdd, 2, epochs=1, seed=None)) for _ in range(2)]
    assert unseeded[0] != unseeded[1]


@pytest.mark.parametrize(
    "change", [lambda rows: random.sample(rows, len(rows)), lambda rows: rows[random.randrange(99) :]]
)
@pytest.mark.connect
def test_an_input_that_does_not_repeat_gets_one_warning_and_still_gives_no_row_twice(sc, caplog, change):
    report = shuffled(sc, through(ids(sc, ROWS, 4), lambda rows: change(list(rows))), 2)
    assert caplog.text.count("The input does not repeat") == 1 and "Parquet" in caplog.text
    assert [(epoch.exact, epoch.complete) for epoch in report.epochs] == [(False, True)] * 2
    for number, epoch in enumerate(report.epochs):
        assert len(set(ids_of(report.results, number))) == epoch.rows > ROWS - 4 * 99


@pytest.mark.slow
def test_memory_is_bounded_in_a_shuffle_of_many_times_its_size(spark):
    def main(args, ctx):
        import tracemalloc

        import pyarrow  # noqa: F401

        tracemalloc.start()
        seen = [batch["id"].tolist() for batch in ctx.get_data_feed().batches(10, shuffle=True)]
        return seen, tracemalloc.get_traced_memory()[1], os.listdir(ctx._link.setup.folder)

    frame = spark.range(20_000, numPartitions=8).selectExpr(
        "id", "binary(rpad(string(id), 8000, 'x')) AS content"
    )
    [(seen, peak, files)] = TFCluster.run(spark, main, None, 1, queue_bytes=8 << 20).train(frame).results
    assert sorted(np.ravel(seen)) == list(range(20_000)) and peak < 20 << 20
    assert abs(np.corrcoef(np.ravel(seen), range(20_000))[0, 1]) < 0.03
    assert not [name for name in files if name.startswith("tmp")]


def test_a_shuffle_shows_progress_while_the_first_batch_waits(sc, capfd, monkeypatch):
    def slow(number, rows):
        time.sleep(0.5 * (number == 2))
        return rows

    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)  # In a notebook it is a bar.
    monkeypatch.setattr("tfos_feed._driver.console._PLAIN_WAIT_EVERY", 0)
    shuffled(sc, sc.range(ROWS, numSlices=3).mapPartitionsWithIndex(slow), 1, epochs=1)
    shown = capfd.readouterr().err
    assert "epoch 1, counting: 402 rows" in shown and "epoch 1, shuffling: 402 of 603 rows" in shown


@pytest.mark.parametrize(("rows", "message"), [(0, "input is empty"), (1, "fewer rows than workers")])
@pytest.mark.connect
def test_too_few_rows_to_shuffle(sc, rows, message):
    with pytest.raises(DataError, match=message):
        shuffled(sc, ids(sc, rows), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "workers", "kills"),
    [
        ({"every": {"every_seconds": 0.01}}, [2, 1], [500]),
        ({"shuffle": 40, "cache": True, "columns": "id"}, [2, 3, 1], [200, ROWS + 300]),
        ({"shuffle": True, "seed": 1}, [2, 3, 1], [ROWS + 150, ROWS + 400]),
        ({"shuffle": True, "seed": 1, "cache": True, "columns": "id"}, [2, 3], [ROWS + 300]),
    ],
    ids=["by time", "a buffer and the cache", "shuffled", "shuffled and cached"],
)
@pytest.mark.connect
def test_the_rest_of_an_epoch_is_exactly_the_rows_that_were_not_trained_on(
    spark, sc, tmp_path, options, workers, kills
):
    data = ids(spark if "columns" in options else sc, ROWS, 4)
    report = resuming.run(spark, data, tmp_path, workers, kills, **options)
    counts, digest = report.results[0]
    assert counts == [2] * ROWS and all(epoch.exact and epoch.complete for epoch in report.epochs)
    assert report.resumed_from == kills[-1] // ROWS and 0 < report.resumed_step <= kills[-1] % ROWS // 12 + 1
    assert report.epochs[0].rows == ROWS - 12 * report.resumed_step
    if options.get("shuffle") is True:
        undisturbed = shuffled(spark, ids(sc, ROWS), 2, cache="cache" in options)
        assert digest == resuming.digest_of(undisturbed)


@pytest.mark.parametrize("options", [{}, {"shuffle": True}], ids=["in order", "shuffled"])
@pytest.mark.connect
def test_an_input_that_has_changed_since_the_checkpoint_is_no_exact_epoch(spark, tmp_path, caplog, options):
    frame, how = spark.range(ROWS, numPartitions=2), {"epochs": 1, "kills": [400], "columns": "id", **options}
    with pytest.raises(WorkerDiedError):
        resuming.submit(spark, frame, tmp_path, 1, **how)
    report = resuming.submit(spark, frame.selectExpr("if(id = 7, 8, id) AS id"), tmp_path, 1, **how)
    assert caplog.text.count("The input has changed since the checkpoint") == 1
    assert report.resumed_step and [epoch.exact for epoch in report.epochs] == [False]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_every_row_once_with_epochs_that_are_no_passes(sc, tmp_path, seed):
    """Three passes of 20 steps."""
    rng = random.Random(seed)
    steps, options = rng.choice([4, 5, 6, 15, 30]), rng.choice([{}, {"shuffle": 30}, {"shuffle": True}])
    workers, kills = [rng.randint(1, 3) for _ in range(3)], sorted(rng.sample(range(24, 700, 48), 2))
    how = {"epochs": 60 // steps, "every": {}, "shape": {"steps": steps}, **options}
    report = resuming.run(sc, sc.range(235, numSlices=3), tmp_path, workers, kills, **how)
    assert report.results[0][0] == [3] * 235 and all(epoch.exact for epoch in report.epochs)


@pytest.mark.parametrize("shuffle", [0, True])
@pytest.mark.parametrize(
    ("rows", "options", "counted"), [(50, {}, {"padded": 1}), (62, {"drop_remainder": True}, {"dropped": 14})]
)
def test_a_rest_that_is_too_small_for_the_new_workers_or_batches(
    sc, tmp_path, shuffle, rows, options, counted
):
    data, how = sc.range(rows, numSlices=2), {"every": {"every_steps": 2}, "shuffle": shuffle, **options}
    with pytest.raises(WorkerDiedError):
        resuming.submit(sc, data, tmp_path, 1, [48], shape={"once_stored": True}, **how)
    report = resuming.submit(sc, data, tmp_path, 3, shape={"global_batch": 30}, **how)
    assert report.resumed_step == 4 and counted.items() <= vars(report.epochs[0]).items()
    assert [epoch.complete for epoch in report.epochs] == [True, True]
