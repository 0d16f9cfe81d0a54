"""A commit with a fault at every step, on a disk and where a rename copies one file after another."""

import itertools
import re
from pathlib import Path

import pytest

from tfos_feed._driver.storage.publication import Publication
from tfos_feed._spark.files import LocalFiles, Storage

OLD = {"model/a": "old", "model/deep/b": "old", "model/stale": "old", "z": "old", "_SUCCESS": "old"}
NEW = {"model/a": "new", "model/deep/b": "new", "part": "new", "z": "new", "_SUCCESS": "new"}
OTHER = {"unrelated": "kept"}


def content(folder):
    files = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return {str(file): Path(folder, file).read_text() for file in files if "_tfos_feed-" not in str(file)}


class Faulty(LocalFiles):
    """Fails before or after the steps in `failing`, and checks at each that `_SUCCESS` tells the truth."""

    def __init__(self, target, copies, failing):
        self.target, self.copies, self.failing, self.steps = target, copies, failing, 0

    def step(self):
        if "_SUCCESS" in (now := content(self.target)):
            assert now in (OLD | OTHER, NEW | OTHER)
        self.steps += 1
        if self.steps in self.failing:
            raise OSError("the server is gone.")

    def rename(self, source, target):
        self.step()
        if self.copies:
            home, place = Path(source[5:]), Path(target[5:])
            files = [file for file in [home, *sorted(home.rglob("*"))] if file.is_file()]
            for file in files:
                (copy := place / file.relative_to(home)).parent.mkdir(parents=True, exist_ok=True)
                copy.write_text(file.read_text())
                self.step()
            for file in files:
                file.unlink()
                self.step()
            super().delete(source)
        else:
            super().rename(source, target)
        self.step()

    def list(self, path):
        self.step()
        return super().list(path)

    def delete(self, path):
        if not path.endswith(".crc"):
            self.step()
        super().delete(path)


def publish(target, copies, failing):
    for name, text in (OLD | OTHER).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_text(text)
    publication, error = Publication(Storage(), str(target)), None
    for name, text in NEW.items():
        publication.add(name.rpartition("/")[0], is_folder=True)
        publication.add(name, is_folder=False)
        publication.write(text.encode())
    publication.files = Faulty(target, copies, failing)
    try:
        publication.commit()
    except OSError as raised:
        error = str(raised)
    publication.close()
    return error


@pytest.mark.parametrize("copies", [False, True], ids=["a disk", "an object store"])
@pytest.mark.parametrize("again", [None, 0, 1, 2, 4, 7, 12, 20], ids=lambda steps: f"lasting after {steps}")
def test_the_old_or_the_new_content_survives_and_the_error_says_where(tmp_path, copies, again):
    places = set()
    for step in itertools.count(1):
        target = tmp_path / str(step)
        lasting = () if again is None else range(step + again + 1, step + 1000)
        if (error := publish(target, copies, {step, *lasting})) is None:
            break
        found = re.search(r"The (earlier|new) content is whole in file:(\S+?)[.,](?: |$)", error)
        which, place = found.groups() if found else ("earlier", target)
        assert content(place) | OTHER == (OLD if which == "earlier" else NEW) | OTHER, error
        assert "the server is gone" in error and content(target)["unrelated"] == "kept"
        places.add(Path(place).name if Path(place) != target else "target")
        assert again is not None or not list(target.glob("_tfos_feed-*"))
    assert content(target) == NEW | OTHER
    assert places >= ({"target", "old", "new"} if again == 0 else {"target"})
