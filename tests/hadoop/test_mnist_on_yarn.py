"""The commands of docs/deploying.md, as they stand there."""

import re
import shutil

import programs
import pytest
from programs import ROOT
from servers import BUCKET

pytestmark = [pytest.mark.hadoop, pytest.mark.timeout(1200)]


def shell(hadoop, folder, containing, **variables):
    [block] = [text for text in programs.blocks("docs/deploying.md", "sh") if containing in text]
    script = f'hdfs() {{ shift; {hadoop.dfs_command} "$@"; }}\n{block}'
    return programs.run(["bash", "-eu", "-c", script], folder, timeout=900, **hadoop.environment, **variables)


@pytest.fixture(scope="module")
def checkout(_servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed") / "checkout"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "build", "out"))
    shell(_servers, folder, "venv-pack")
    (folder / "environment.tar").unlink()
    programs.python("examples/mnist/mnist_data_setup.py", "--output", "mnist", cwd=folder)
    _servers.dfs("-put", folder / "mnist", ".")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_mnist_with_a_packed_environment(hadoop, s3, checkout, mode):
    on_hdfs, on_s3 = f"hdfs:///mnist-{mode}", f"s3a://{BUCKET}/mnist-{mode}"
    model, checkpoints = (on_hdfs, on_s3) if mode == "client" else (on_s3, on_hdfs)
    done = shell(hadoop, checkout, "--master yarn", MODE=mode, MODEL=model, CHECKPOINTS=checkpoints)
    printed = done.stdout if mode == "client" else hadoop.container_logs()
    assert float(re.search(r"Accuracy on 400 held-out digits: ([\d.]+)%", printed)[1]) >= 94
    stored = {on_hdfs: hadoop.dfs("-ls", "-R", "-C", on_hdfs), on_s3: " ".join(s3.content(f"mnist-{mode}"))}
    assert "model.keras" in stored[model] and "export/saved_model.pb" in stored[model]
    assert "epoch-000005/state.npz" in stored[checkpoints] and "finished.json" in stored[checkpoints]
    assert "_tfos_feed" not in " ".join(stored.values())
