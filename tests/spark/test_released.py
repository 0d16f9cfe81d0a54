"""What a release wrote still opens, and what it offered is still there."""

import importlib
import inspect
import json
import operator
import shutil
import sys

import numpy as np
import pytest
import released_programs
from programs import ROOT, read_ids, regression_rows

from tfos_feed import TFCluster, dfutil, testing
from tfos_feed.ml import KerasClassificationModel, KerasClassifier
from tfos_feed.pipeline import TFEstimator, TFModel


def releases_with(name):
    folders = sorted(each.parent for each in (ROOT / "tests/released").glob(f"*/{name}"))
    assert folders
    return pytest.mark.parametrize("release", folders, ids=lambda folder: folder.name)


@pytest.mark.slow
@releases_with("checkpoints")
def test_a_checkpoint_folder_resumes(sc, tmp_path, release):
    folder = shutil.copytree(release / "checkpoints", tmp_path / "checkpoints")
    cluster = TFCluster.run(sc, released_programs.fit, {"rate": 0.1}, 1, checkpoint_dir=folder)
    report = cluster.train(sc.parallelize(regression_rows(16), 1), 3)
    [(restored, epochs)] = report.results
    with np.load(release / "checkpoints/epoch-000002/state.npz") as state:
        assert restored == [state[name].tolist() for name in state.files]
    assert (report.resumed_from, epochs) == (2, [2])


@releases_with("shuffled")
@pytest.mark.parametrize("name", released_programs.PASSES)
def test_a_checkpoint_in_mid_epoch_resumes(sc, tmp_path, release, name):
    folder, options = shutil.copytree(release / name, tmp_path / name), released_programs.PASSES[name]
    cluster = TFCluster.run(sc, released_programs.count_rows, options, 1, checkpoint_dir=folder)
    report = cluster.train(sc.range(96, numSlices=3))
    [(counts, _)] = report.results
    assert (report.resumed_step, report.epochs[0].exact, counts) == (3, True, [1] * 96)


@pytest.mark.slow
@releases_with("classifier")
def test_a_saved_classifier_and_its_model_open(spark, release):
    classifier = KerasClassifier.load(str(release / "classifier"))
    assert (classifier.getOrDefault("weight"), classifier.getFeaturesCol()) == (2.0, ["v"])
    frame = spark.range(2).selectExpr("double(id) AS v", "id AS label")
    for model in classifier.fit(frame), KerasClassificationModel.load(str(release / "classification")):
        scores = [row.probability[1] for row in model.transform(frame).collect()]
        assert scores == pytest.approx(1 / (1 + np.exp([0, -2])))


@pytest.mark.slow
@releases_with("model")
def test_a_saved_model_scores(spark, release):
    scored = TFModel.load(str(release / "model")).transform(spark.range(2).selectExpr("double(id) AS v"))
    assert [row.out for row in scored.collect()] == [12, 13]


@pytest.mark.slow
@releases_with("estimator")
@pytest.mark.parametrize("name", ["estimator", f"estimator-{sys.implementation.cache_tag}"])
def test_a_saved_estimator_fits(spark, tmp_path, release, name):
    if not (release / name).exists():
        pytest.skip("A function that is pickled by value opens only in the Python that wrote it.")
    estimator, frame = TFEstimator.load(str(release / name)), spark.range(3).selectExpr("double(id) AS v")
    assert (estimator.getBatchSize(), estimator.getExportDir()) == (3, "export")
    if name == "estimator":
        pickled = estimator.train_fn.args[0]
        assert all(pickled[name] is look_up(name) for name in pickled.keys() & DOCUMENTED["names"].keys())
    scored = estimator.setExportDir(tmp_path).fit(frame).transform(frame)
    assert [row.out for row in scored.collect()] == [6, 7, 8]


@releases_with("tfrecords-plain")
@pytest.mark.parametrize("name", ["tfrecords-plain", "tfrecords-gzip"])
def test_tfrecords_load(sc, release, name):
    frame = dfutil.loadTFRecords(sc, release / name).select("id", "x", "name", "raw", "items")
    assert list(map(tuple, frame.collect())) == released_programs.ROWS


DOCUMENTED = json.loads((ROOT / "tests/released/documented.json").read_text())


def look_up(name, handed=()):
    """`name` starts with a public module, or with one of the objects that a program is handed."""
    first, _, rest = name.partition(".")
    owner = handed[first] if first in handed else importlib.import_module(f"tfos_feed.{first}")
    path, _, last = rest.rpartition(".")
    owner = operator.attrgetter(path)(owner) if path else owner
    is_property = isinstance(inspect.getattr_static(owner, last, None), property)
    return None if is_property else getattr(owner, last)


def parameters_of(function):
    return [
        f"{'*' * (each.kind is each.KEYWORD_ONLY)}{each.replace(annotation=each.empty)}"
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def test_every_documented_name_keeps_its_parameters(sc):
    report = TFCluster.run(sc, read_ids, {"batch_size": 1}, 1).train(sc.range(1))

    def check(_, ctx):
        handed = {"ctx": ctx, "feed": ctx.get_data_feed(), "queue": ctx.mgr.get_queue("input")}
        handed |= {"report": report, "epoch": report.epochs[0]}
        for name, before in DOCUMENTED["names"].items():
            found = look_up(name, handed)
            if before is None:
                continue
            now = parameters_of(found)
            if before and before[-1].startswith("**"):  # New names come before that.
                assert now.pop() == before[-1], name
                before = before[:-1]
            assert now[: len(before)] == before, name
            assert all("=" in added for added in now[len(before) :]), name

    testing.run_in_process(check, None, [0])


@pytest.mark.parametrize("stage", DOCUMENTED["params"])
def test_every_documented_param_keeps_its_getter_and_setter(stage):
    members = {name.lower() for name in dir(look_up(stage))}
    for param in DOCUMENTED["params"][stage]:
        word = param.replace("_", "").lower()
        assert {param.lower(), f"get{word}", f"set{word}"} <= members
