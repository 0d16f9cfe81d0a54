"""The programs of the README and the tutorial, as they stand there."""

import re

import installs
import nbformat
import pytest
from programs import assert_as_in_the_tutorial, blocks, python, run, script

pytestmark = [pytest.mark.example, pytest.mark.usefixtures("no_leaks")]


def test_the_readme_classifies_and_prints_nothing_of_tensorflows(tmp_path):
    done = python(script(blocks("README.md", "python")[0], tmp_path), cwd=tmp_path, TF_CPP_MIN_LOG_LEVEL="0")
    assert float(re.search(r"AUC: ([\d.]+)", done.stdout)[1]) > 0.99
    assert not re.search(
        r"Lost task|TaskKilled|cuda|cuInit|oneDNN|absl::|\.(cc|h):\d|/job:",
        done.stdout + done.stderr,
        re.IGNORECASE,
    )


def test_the_readme_trains_on_a_cluster(tmp_path):
    done = python(script(blocks("README.md", "python")[1], tmp_path), cwd=tmp_path)
    assert float(re.search(r"Loss: (\S+)", done.stdout)[1]) < 0.01
    assert (tmp_path / "my_model/model.keras").exists()


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    """It has the package from a wheel."""
    folder = tmp_path_factory.mktemp("installed")
    found = installs.bare_python(folder)
    installs.install(found, installs.wheel(folder), folder)
    return found


@pytest.mark.timeout(400)
def test_the_tutorial_runs_as_a_script_and_prints_what_it_shows(interpreter, tmp_path):
    program = script("\n".join(blocks("docs/tutorial.md", "python")), tmp_path)
    printed = run([interpreter, program], tmp_path, timeout=350, PYSPARK_PYTHON=str(interpreter)).stdout
    print(printed)
    assert_as_in_the_tutorial(printed)


@pytest.mark.timeout(400)
def test_the_tutorial_runs_as_a_notebook_with_its_curves(interpreter, tmp_path):
    is_installed = f"import tfos_feed; assert tfos_feed.__file__.startswith({str(interpreter.parents[1])!r})"
    sources = [is_installed, *blocks("docs/tutorial.md", "python"), "tuned.bestModel"]
    cells = list(map(nbformat.v4.new_code_cell, sources))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), file := tmp_path / "tutorial.ipynb")
    command = [interpreter, "-m", "nbconvert", "--to", "notebook", "--execute", "--inplace", file]
    run(command, tmp_path, timeout=350, PYSPARK_PYTHON=str(interpreter))
    outputs = [output for cell in nbformat.read(file, 4).cells for output in cell.outputs]
    *fits, fitted = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", ())]
    assert [(page.count("<circle"), "epoch 3/3: loss" in page) for page in fits] == [(3, True)] * 3
    assert fitted.count("<circle") == 3 and "rows per worker" in fitted
    printed = "".join(output.get("text", "") for output in outputs)
    assert not re.search(r"Lost task|TaskKilled|cuda|cuInit|rows/s|\[worker", printed, re.IGNORECASE), printed
    assert_as_in_the_tutorial("".join(output.text for output in outputs if output.get("name") == "stdout"))
