"""The package as it is installed and submitted. The functions that take `sc` run in a driver of their own."""

import re
import shutil
import sysconfig
import zipfile
from pathlib import Path

import faults
import programs
import pytest
from installs import bare_python, checkout, install, wheel
from programs import ROOT, python, read_ids, run

from tfos_feed import StartupError, TFCluster

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("no_leaks"), pytest.mark.timeout(400)]

MNIST = ROOT / "examples/mnist"


def zipped(folder, version=None):
    with zipfile.ZipFile(folder / "tfos_feed.zip", "w") as archive:
        for file in (ROOT / "tfos_feed").rglob("*.py"):
            text = f"VERSION = {version!r}" if version and file.name == "_version.py" else file.read_text()
            archive.writestr(str(file.relative_to(ROOT)), text)
    return folder / "tfos_feed.zip"


@pytest.mark.parametrize("how", ["wheel", "git", "zip"])
def test_installed_outside_the_checkout_it_runs_the_example(tmp_path, digits, how):
    interpreter, example = bare_python(tmp_path), shutil.copytree(MNIST, tmp_path / "example")
    flags = ["--py-files", zipped(tmp_path)] if how == "zip" else []
    if how != "zip":
        install(interpreter, wheel(tmp_path) if how == "wheel" else f"git+file://{ROOT}", tmp_path)
    pythons = dict.fromkeys(["PYSPARK_PYTHON", "PYSPARK_DRIVER_PYTHON"], str(interpreter))
    done = run(
        ["spark-submit", "--master", faults.TWO_EXECUTORS, *flags, example / "mnist_spark.py", *digits],
        tmp_path,
        **pythons,
    )
    assert "Accuracy on 100 held-out digits" in done.stdout


@pytest.mark.parametrize("editable", [[], ["--editable"]])
def test_it_installs_and_feeds_without_a_compiler(tmp_path, editable):
    interpreter = bare_python(tmp_path)
    flags = ["--no-deps", "--ignore-installed", *editable]
    run([interpreter, "-m", "pip", "install", *flags, checkout(tmp_path)], tmp_path, CC="false")
    program = """
        from tfos_feed import testing
        from tfos_feed._columns import compiled

        def total(args, ctx):
            return sum(int(row.sum()) for batch in ctx.get_data_feed().batches(64) for row in batch)

        print(compiled.speedups, testing.run_in_process(total, None, [[1] * (n % 3) for n in range(30_000)]))
    """
    assert run([interpreter, programs.script(program, tmp_path)], tmp_path).stdout == "None 30000\n"


def refused(sc, folder):
    with pytest.raises(StartupError, match=r"has tfos_feed version 0\.0\.1, and the driver has"):
        TFCluster.run(sc, read_ids, None, 1)


def test_another_version_on_an_executor_is_a_clear_error(tmp_path):
    conf = {"spark.executorEnv.PYTHONPATH": str(zipped(tmp_path, "0.0.1"))}
    with faults.own_driver(tmp_path, refused, **conf) as driver:
        assert driver.wait(100) == 0, (tmp_path / "log").read_text()[-6000:]


def test_a_missing_tensorboard_is_named_with_its_cure(tmp_path):
    python("-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("tensorboard"):
            (site / package.name).symlink_to(package)
    source = """
        from tfos_feed import TFCluster, testing

        with testing.local_spark() as spark:
            TFCluster.run(spark, print, None, 1, tensorboard=True)
    """
    done = run([tmp_path / "venv/bin/python", programs.script(source, tmp_path)], tmp_path, code=1)
    assert re.search(r"StartupError: .*needs TensorBoard.*'tensorboard' extra", done.stderr)


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("1 / 0", 1)])
def test_a_job_under_spark_submit_exits_with_its_outcome(tmp_path, ending, code):
    source = f"""
        from pyspark import SparkContext
        from tfos_feed import TFCluster

        def main(args, ctx):
            feed = ctx.get_data_feed()
            feed.next_batch(1)
            {ending}
            feed.next_batch(100)
            print("the cluster was shut down at exit")

        sc = SparkContext()
        TFCluster.run(sc, main, None, 2).train(sc.parallelize(range(9)), 1)
    """
    done = run(["spark-submit", programs.script(source, tmp_path)], tmp_path, code=code)
    assert ("shut down at exit\n" if code == 0 else "ZeroDivisionError") in done.stdout + done.stderr
