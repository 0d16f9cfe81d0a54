import pytest
from programs import ROOT, python


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    python(ROOT / "examples/mnist/mnist_data_setup.py", "--output", folder, cwd=folder)
    return ["--images", folder / "csv/test/images", "--labels", folder / "csv/test/labels", "--epochs", 1]
