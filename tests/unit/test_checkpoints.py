"""Never the wrong checkpoint: one job on a folder, and a read error is no damage."""

import collections
import hashlib
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfos_feed import ClusterError
from tfos_feed._core import checkpoint, failures
from tfos_feed._core.checkpoint import Manifest
from tfos_feed._core.options import ClusterOptions
from tfos_feed._driver.storage import checkpoints, claim
from tfos_feed._driver.storage.checkpoints import Checkpoints
from tfos_feed._spark.files import LocalFiles, Storage
from tfos_feed._worker import exceptions
from tfos_feed._worker.checkpoints import items
from tfos_feed._worker.checkpoints.folder import storage_errors


@pytest.fixture
def job(no_leaks, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(checkpoints, "_PAUSES", (0, 0))
    started = []
    yield (lambda **options: started.append(Checkpoints(Storage(), str(tmp_path), **options)) or started[-1])
    for each in started:
        each.release()


def write(folder, epoch, step=0):
    (own := folder / checkpoint.folder_name(epoch, step)).mkdir()
    (own / checkpoint.STATE).write_bytes(b"state")
    manifest = Manifest(
        epoch, checkpoint.fingerprint(None), hashlib.sha256(b"state").hexdigest(), 0, epoch, step
    )
    (own / checkpoint.MANIFEST).write_text(manifest.to_json())
    return own


def test_a_second_job_is_refused_before_it_deletes_anything(job, tmp_path):
    first = job()
    write(tmp_path, 1)
    with pytest.raises(ValueError, match=f"{tmp_path} is in use by another job"):
        job(resume=False)
    assert first.newest().epoch == 1
    first.release()
    assert job().newest().epoch == 1


def test_a_job_that_was_killed_here_does_not_make_its_successor_wait(job, tmp_path, caplog):
    source = (
        "import os, sys; from tfos_feed._driver.storage.checkpoints import Checkpoints; "
        "from tfos_feed._spark.files import Storage; Checkpoints(Storage(), sys.argv[1]); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", source, tmp_path]).returncode == -9
    [stale] = os.listdir(tmp_path)
    job()
    assert stale not in os.listdir(tmp_path) and not caplog.messages


def test_a_silent_job_is_taken_over_and_then_neither_saves_nor_restarts(job, tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "_BEAT_SECONDS", 999)
    monkeypatch.setattr(claim, "_SILENT_SECONDS", 0.3)
    (tmp_path / ".claim-elsewhere").write_text(json.dumps({"host": "another", "pid": 1}))
    paused, successor = job(), job()
    write(tmp_path, 1)
    for call in paused.check_claim, paused.newest:
        with pytest.raises(ValueError, match="another job has taken it over"):
            call()
    paused.mark_finished()
    assert successor.newest().epoch == 1 and not (tmp_path / checkpoint.FINISHED).exists()


@pytest.mark.parametrize("name", [checkpoint.STATE, checkpoint.MANIFEST])
@pytest.mark.parametrize("failing", [2, 99])
def test_a_read_error_is_tried_again_and_is_then_an_error(job, tmp_path, monkeypatch, caplog, name, failing):
    def read(files, path):
        if path.endswith(f"000002/{name}") and next(tries, None) is not None:
            raise TimeoutError("503 Slow Down")
        return stock(files, path)

    folder, stock, tries = job(), LocalFiles.read, iter(range(failing))
    write(tmp_path, 1), write(tmp_path, 2)
    monkeypatch.setattr(LocalFiles, "read", read)
    if failing == 2:
        assert folder.newest().epoch == 2
    else:
        with pytest.raises(ClusterError, match=r"left as they are.*503 Slow Down") as caught:
            folder.newest()
        assert caught.value.retryable
    assert "damaged" not in caplog.text


def test_a_missing_file_a_bad_parse_and_a_wrong_hash_are_damage_and_three_checkpoints_are_kept(
    job, tmp_path, caplog
):
    folder, (*_, missing, unparsed, other) = job(), [write(tmp_path, n // 3, n % 3) for n in range(1, 6)]
    (missing / checkpoint.STATE).unlink()
    (unparsed / checkpoint.MANIFEST).write_text("{")
    (other / checkpoint.STATE).write_bytes(b"other")
    assert folder.newest().moment == (0, 2) and caplog.text.count("is damaged") == 3
    folder.prune(Manifest(1, "", "", 0, 1, step=1))
    assert sorted(filter(None, map(checkpoint.moment_of, os.listdir(tmp_path)))) == [
        (0, 2),
        (1, 0),
        (1, 1),
        (1, 2),
    ]


@pytest.mark.parametrize(
    ("error", "retryable"), [(OSError("503 Slow Down"), True), (OSError(13, "Permission denied"), False)]
)
def test_a_storage_error_in_a_save_is_retryable_if_it_may_pass(error, retryable):
    with pytest.raises(OSError) as caught, storage_errors("save"):
        raise error
    assert failures.may_pass(exceptions.for_exception("worker:0", caught.value)) is retryable


def test_a_restart_gets_the_workers_that_there_is_room_for_down_to_min_workers():
    options = ClusterOptions(6, num_ps=1, eval_node=True, min_workers=2)
    assert [options.workers_with_room_for(nodes) for nodes in (0, 4, 5, 6, 9)] == [2, 2, 3, 4, 4]
    assert ClusterOptions(4).workers_with_room_for(1) == 4
    with pytest.raises(ValueError, match="min_workers=5 is more than the 4"):
        ClusterOptions(4, min_workers=5)


def test_a_pid_means_nothing_in_another_container_of_the_same_name(job, tmp_path):
    first = job()
    [own] = tmp_path.iterdir()
    theirs = json.loads(own.read_text()) | {"pid": 2**22 + 1}
    first.release()
    assert claim._is_known_dead(json.dumps(theirs).encode())
    assert not claim._is_known_dead(json.dumps(theirs | {"pid_space": "another"}).encode())


def test_the_last_checkpoints_of_earlier_phases_are_kept():
    moments = [(1, 0), (1, 5), (2, 0), (3, 0), (4, 0), (4, 5), (5, 0), (6, 0)]
    saved = Manifest(5, "", "", 0, 5, earlier=(None, 1, 0))
    assert checkpoint.to_delete(moments, saved) == [(3, 0), (2, 0), (1, 5)]


LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
    | st.floats(width=32, allow_nan=False).map(np.float32)
    | st.lists(st.integers(0, 9)).map(np.uint8)
    | st.lists(st.binary()).map(lambda values: np.array(values, object))
)  # fmt: skip


@given(
    st.recursive(
        LEAVES,
        lambda inner: (
            st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers() | st.text(), inner)
        ),
    )
)
def test_an_item_comes_back_with_its_types(value):
    items.write(file := io.BytesIO(), {"item": value})
    file.seek(0)
    assert repr(items.read(file)["item"]) == repr(items.copy_of(value)) == repr(value)


@pytest.mark.parametrize("value", [object(), collections.Counter(), np.array([None]), [{"inner": print}]])
def test_what_would_not_come_back_as_it_is_is_refused(value):
    with pytest.raises(TypeError, match="a checkpoint cannot hold"):
        items.copy_of(value)
