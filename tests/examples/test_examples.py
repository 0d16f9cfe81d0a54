"""The examples, run as their users would run them."""

import json
import re
import sys

import numpy as np
import pytest
from programs import ROOT, python, run

from tfos_feed import DataError

EXAMPLES = ROOT / "examples"
MNIST = EXAMPLES / "mnist"

pytestmark = pytest.mark.usefixtures("no_leaks")


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(MNIST)
    monkeypatch.syspath_prepend(EXAMPLES)


def accuracy(done):
    return float(re.search(r"Accuracy.*: ([\d.]+)%", done.stdout)[1])


def lines_in(folder):
    return np.concatenate(
        [np.loadtxt(part, delimiter=",", ndmin=2) for part in sorted(folder.glob("part-*"))]
    )


@pytest.mark.example
@pytest.mark.timeout(500)
def test_mnist_trains_exports_and_scores_like_one_process(tmp_path):
    import keras
    import tensorflow as tf

    for kind in ("csv", "tfr"):
        python(MNIST / "mnist_data_setup.py", "--output", "data", "--format", kind, cwd=tmp_path)
    train, test = (
        ["--images", f"data/csv/{name}/images", "--labels", f"data/csv/{name}/labels"]
        for name in ("train", "test")
    )
    held_out = ["--test_images", test[1], "--test_labels", test[3]]
    done = run(
        [
            "spark-submit",
            "--master",
            "local[2]",
            MNIST / "mnist_spark.py",
            *train,
            *held_out,
            "--model",
            "m",
            "--epochs",
            50,
            "--steps",
            300,
        ],
        tmp_path,
    )
    assert accuracy(done) >= 94 and "1,000 held-out" in done.stdout and "cut short" in done.stdout
    python(
        MNIST / "mnist_spark.py",
        "--mode",
        "inference",
        "--format",
        "tfr",
        "--images",
        "data/tfr/test",
        "--model",
        "m",
        "--output",
        "a",
        cwd=tmp_path,
    )
    images = lines_in(tmp_path / test[1]).astype(np.float32)
    alone = keras.models.load_model(tmp_path / "m/model.keras").predict(images, verbose=0).argmax(1)
    assert lines_in(tmp_path / "a")[:, 1].tolist() == alone.tolist()

    python(MNIST / "mnist_pipeline.py", *test, "--model", "p", "--epochs", 1, cwd=tmp_path)
    python(
        MNIST / "mnist_pipeline.py",
        *test,
        "--model",
        "p",
        "--mode",
        "inference",
        "--output",
        "b",
        cwd=tmp_path,
    )
    exported = tf.saved_model.load(str(tmp_path / "p/export"))
    alone = exported.serve(images).numpy().argmax(1)
    assert lines_in(tmp_path / "b")[:, 1].tolist() == alone.tolist()


def write_digits(folder, count, parts, line):
    folder.mkdir()
    for number, digits in enumerate(np.array_split(range(count), parts)):
        (folder / f"part-{number}").write_text("".join(line(digit % 10) + "\n" for digit in digits))
    (folder / "_SUCCESS").touch()
    return str(folder)


def test_images_and_labels_pair_up_however_they_are_split(sc, tmp_path):
    import mnist_data

    images = write_digits(tmp_path / "images", 37, 12, lambda digit: ",".join([str(digit)] * 784))
    labels = write_digits(
        tmp_path / "labels", 37, 2, lambda digit: ",".join(str(int(n == digit)) for n in range(10))
    )
    assert [
        (int(image[0]), label) for image, label in mnist_data.load(sc, images, labels, "csv").collect()
    ] == [(n % 10,) * 2 for n in range(37)]
    with pytest.raises(DataError, match=r"has 37 images.*has 36 labels"):
        mnist_data.load(sc, images, write_digits(tmp_path / "fewer", 36, 1, str), "csv")
    with pytest.raises(DataError, match=r"bad/part-0, line 8: value 1 is 'x'"):
        mnist_data.load(
            sc, images, write_digits(tmp_path / "bad", 37, 1, lambda d: "x" if d == 7 else str(d)), "csv"
        )


@pytest.mark.parametrize(
    "content",
    [
        b"5\n0\n",
        b"label\r\n5\r\n\r\n0",
        b"\xef\xbb\xbf5.0\n 0 \n\n",
        b"sep=;\nMy digits;;\n5,0;\n;;\n0,0;\n",
        b'"5"\r"0"\r',
        b"0,1,2,3,4,5,6,7,8,9\n0,0,0,0,0,1,0,0,0,0\n1,0,0,0,0,0,0,0,0,0\n",
        "0\t0\t0\t0\t0\t1\t0\t0\t0\t0\n0\n".encode("utf-16"),
    ],
)
def test_csv_files_are_read_as_people_save_them(content):
    import mnist_data

    assert list(mnist_data.parse("labels.csv", content, mnist_data.label)) == [5, 0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"5\n10", "line 2: a label is a digit"), (b"5.5", r"not 5\.5"), (b"label\nn/a\n1", "line 2")],
)
def test_a_bad_line_is_named(content, cause):
    import mnist_data

    with pytest.raises(DataError, match=cause):
        list(mnist_data.parse("labels.csv", content, mnist_data.label))


@pytest.mark.example
def test_tabular_stops_early(tmp_path):
    done = python(EXAMPLES / "tabular.py", cwd=tmp_path)
    assert accuracy(done) > 90 and int(re.search(r"Stopped after (\d+)", done.stdout)[1]) < 50


@pytest.mark.example
def test_click_through_has_the_vocabularies_of_one_process_and_serves_strings(spark, tmp_path):
    import click_through
    import keras
    import tensorflow as tf

    assert accuracy(python(EXAMPLES / "click_through.py", tmp_path, cwd=tmp_path)) > 90
    model, rows = keras.models.load_model(tmp_path / "model.keras"), click_through.clicks(spark).collect()
    for name in click_through.IDS:
        alone = keras.layers.StringLookup()
        alone.adapt([row[name] for row in rows])
        assert model.get_layer(f"{name}_ids").get_vocabulary() == alone.get_vocabulary()
    exported = tf.saved_model.load(str(tmp_path / "export"))
    serve = exported.signatures["serving_default"]
    raw = {
        "user": ["user-1", "a stranger"],
        "site": ["site-1"] * 2,
        "ad": ["ad-11", "ad-17"],
        "price": [99.0] * 2,
    }
    liked, disliked = serve(**{name: tf.constant(values) for name, values in raw.items()})["output_0"]
    assert liked > 0.5 > disliked


@pytest.mark.example
def test_mnist_learns_from_digits_that_are_sorted_by_label(tmp_path):
    python(MNIST / "mnist_data_setup.py", "--output", "data", cwd=tmp_path)
    images, labels = (lines_in(tmp_path / "data/csv/train" / name) for name in ("images", "labels"))
    order = np.lexsort(labels.T)
    for name, values in ("images", images), ("labels", labels):
        np.savetxt(tmp_path / f"{name}.csv", values[order], "%d", ",")
    held_out = ["--test_images", "data/csv/test/images", "--test_labels", "data/csv/test/labels"]
    given = ["--cluster_size", 2, "--images", "images.csv", "--labels", "labels.csv", "--model", "m"]
    done = python(MNIST / "mnist_spark.py", *given, *held_out, cwd=tmp_path)
    print(done.stdout)
    assert accuracy(done) >= 94


@pytest.mark.example
def test_the_recommender_learns_from_every_kind_of_column(tmp_path):
    # Without any one of its five columns, the best is 81%.
    assert accuracy(python(EXAMPLES / "recommender.py", tmp_path, cwd=tmp_path)) > 95
    assert (tmp_path / "model/model.keras").exists()


@pytest.mark.example
def test_retrieval_finds_each_users_items_from_the_two_towers(tmp_path):
    assert accuracy(python(EXAMPLES / "retrieval.py", cwd=tmp_path)) > 95


@pytest.mark.example
def test_images(tmp_path):
    done = python(EXAMPLES / "images.py", cwd=tmp_path)
    assert accuracy(done) > 90 and len(re.findall(r"301 +150 to 151 +19", done.stdout)) == 4


@pytest.mark.example
def test_gradient_tape_matches_one_process(tmp_path):
    done = python(EXAMPLES / "gradient_tape.py", cwd=tmp_path)
    assert float(re.search(r"from one process: (\S+)", done.stdout)[1]) < 1e-5


@pytest.mark.example
def test_the_sweep_runs_as_a_notebook(tmp_path):
    (tmp_path / "sweep.ipynb").write_bytes((EXAMPLES / "sweep.ipynb").read_bytes())
    run(
        [sys.executable, "-m", "nbconvert", "--to", "notebook", "--execute", "--inplace", "sweep.ipynb"],
        tmp_path,
        TRIALS="3",
    )
    shown = json.dumps(
        [cell.get("outputs") for cell in json.loads((tmp_path / "sweep.ipynb").read_text())["cells"]]
    )
    assert re.findall(r"trial \d: rate [\d.]+, (\w+)", shown) == ["5", "interrupted", "2"]
    assert "3 runs in MLflow" in shown and "<table>" in shown


@pytest.mark.slow
def test_twenty_trials_do_not_grow_the_driver(sc, caplog):
    import gc

    import psutil
    from programs import read_ids

    from tfos_feed import TFCluster
    from tfos_feed._driver.coordinator.monitor import Coordinator

    def trial():
        TFCluster.run(sc, read_ids, {"batch_size": 8}, 1).train(sc.parallelize(range(9), 1))

    def held_after(trials):
        for _ in range(trials):
            trial()
        gc.collect()
        return psutil.Process().num_fds(), sum(type(each) is Coordinator for each in gc.get_objects())

    (files, coordinators), (files_after, coordinators_after) = held_after(1), held_after(19)
    assert files_after <= files + 3 and coordinators_after <= coordinators + 1
    assert "still open" not in caplog.text
    forgotten = TFCluster.run(sc, lambda args, ctx: ctx.get_data_feed().next_round(), None, 1)
    trial()
    assert "An earlier cluster is still open" in caplog.text and forgotten.shutdown() == [False]
