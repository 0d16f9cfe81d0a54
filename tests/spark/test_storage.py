"""`ctx.output_dir` and `ctx.input_path`, on a file system that TensorFlow cannot open."""

import hashlib
import os
from pathlib import Path

import faults
import pytest

from tfos_feed import TFCluster, WorkerDiedError, WorkerError


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".crc")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_the_chief_publishes_and_every_worker_can_read(sc, viewfs):
    uri, local = viewfs
    (local / "model").mkdir(parents=True)
    (local / "model/stale").write_text("old")
    (local / "unrelated").write_text("kept")

    def main(args, ctx):
        from programs import lockstep

        with ctx.output_dir(uri) as folder:
            Path(folder, "model/empty").mkdir(parents=True)
            Path(folder, "model/weights").write_bytes(os.urandom(20 << 20))
            Path(folder, "rank 100%").write_text(str(ctx.rank))
        lockstep(ctx)
        copy = Path(ctx.input_path(f"{uri}/model"))
        return (
            sorted(os.listdir(copy)),
            hashlib.sha256((copy / "weights").read_bytes()).digest(),
            Path(ctx.input_path(f"{uri}/rank 100%")).read_text(),
        )

    results = TFCluster.run(sc, main, None, 2).shutdown()
    found = content(local)
    assert results == [(["empty", "weights"], hashlib.sha256(found.pop("model/weights")).digest(), "0")] * 2
    assert found == {"unrelated": b"kept", "rank 100%": b"0"}


@pytest.mark.parametrize("error", [WorkerError, WorkerDiedError])
def test_a_failed_block_or_a_worker_killed_while_publishing_leaves_the_earlier_content(sc, viewfs, error):
    uri, local = viewfs
    local.mkdir()
    (local / "weights").write_text("earlier")

    def main(args, ctx):
        if error is WorkerDiedError:
            ctx._link.tick = faults.kill_self  # Called once the first piece has been uploaded.
        with ctx.output_dir(uri) as folder:
            Path(folder, "weights").write_bytes(bytes(20 << 20))
            assert error is WorkerDiedError

    with pytest.raises(error):
        TFCluster.run(sc, main, None, 1).shutdown()
    assert content(local) == {"weights": b"earlier"} and os.listdir(local) == ["weights"]


def test_the_way_up_from_a_new_folder_ends_at_the_root():
    from tfos_feed._driver.storage.publication import _parent

    assert [_parent(uri) for uri in ("hdfs://nn:8020/a", "hdfs://nn:8020/", "file:/a/b")] == [
        "hdfs://nn:8020/",
        "hdfs://nn:8020/",
        "file:/a",
    ]


def test_a_bad_place_is_a_clear_error_on_entry(sc, tmp_path):
    (tmp_path / "file").touch()
    places = {
        "nosuch://x/y": "nosuch",
        "viewfs://test/elsewhere": "elsewhere",
        str(tmp_path / "file/below"): "is a file",
    }

    def main(args, ctx):
        for place, message in places.items():
            with pytest.raises(OSError, match=f"Cannot write to .*{message}"), ctx.output_dir(place):
                raise AssertionError("entered")
        with pytest.raises(FileNotFoundError, match=f"file:{args}/absent"):
            ctx.input_path("absent")
        return True

    assert TFCluster.run(sc, main, sc._jvm.System.getProperty("user.dir"), 1).shutdown() == [True]
    for place, message in places.items():
        with pytest.raises(ValueError, match=f"checkpoint_dir.*{message}"):
            TFCluster.run(sc, main, None, 1, checkpoint_dir=place)


def test_a_driver_in_a_kubernetes_pod_is_warned_of_its_own_disk(sc, tmp_path, caplog):
    settings = sc._jsc.sc().conf().set("spark.kubernetes.submitInDriver", "true")
    try:
        TFCluster.run(sc, print, None, 1, checkpoint_dir=tmp_path).shutdown()
    finally:
        settings.remove("spark.kubernetes.submitInDriver")
    assert "on the driver's own disk" in caplog.text
