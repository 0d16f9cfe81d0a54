"""On YARN. The functions that take `spark` run in a driver of their own."""

import itertools
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import faults
import leaks
import programs
import pytest
import resuming
from servers import BUCKET

from tfos_feed import TFCluster
from tfos_feed._host import executor

pytestmark = [pytest.mark.hadoop, pytest.mark.timeout(400)]

ROWS = 240


def application_id(text):
    return re.search(r"application_\d+_\d+", text)[0]


def raises_in_a_worker(spark, folder):
    def main(args, ctx):
        ctx.get_data_feed().next_batch(1)
        if ctx.rank == 1:
            raise KeyError(f"no such feature, with {os.environ['TF_NUM_INTRAOP_THREADS']} thread")
        ctx.get_data_feed().next_batch(ROWS)

    cluster = TFCluster.run(spark, main, None, 2, checkpoint_dir=f"file://{folder}/checkpoints")
    assert len({node["spark_executor"] for node in cluster.cluster_info}) == 2
    cluster.train(spark.range(ROWS), 1)


def test_a_workers_exception_is_in_the_diagnostics(hadoop, tmp_path):
    done = hadoop.call(tmp_path, raises_in_a_worker, "cluster", code=1)
    status = hadoop.yarn("application", "-status", application_id(done.stderr))
    assert "Final-State : FAILED" in status
    assert "Diagnostics : WorkerError: worker:1 raised KeyError: 'no such feature, with 1 thread'" in status
    assert "on the driver's own disk" in hadoop.container_logs()


def count_and_kill(args, ctx):
    """Once, after ten steps of the second epoch, kills the JVM that `args["victim"]` names."""
    step, steps = resuming.Loop.step, itertools.count(1)

    def step_or_kill(self):
        step(self)
        if next(steps) == 30 and ctx.is_chief and programs.first_time(f"{args['folder']}/killed"):
            os.kill(int(Path(args["folder"], args["victim"]).read_text()), signal.SIGKILL)
            threading.Event().wait()

    resuming.Loop.step = step_or_kill
    return resuming.count_rows(args, ctx)


def counted(spark, folder, victim, **options):
    args = {"rows": ROWS, "kills": [], "folder": folder, "options": {}, "every": {"every_steps": 3}}
    sc = spark.sparkContext
    Path(folder, "driver").write_text(str(os.getppid()))
    Path(folder, "executor").write_text(str(sc.range(1).map(lambda _: executor.current().pid).first()))
    cluster = TFCluster.run(spark, count_and_kill, args | {"victim": victim}, 2, **options)
    report = cluster.train(sc.range(ROWS, numSlices=3), 2)
    assert [counts for counts, _ in report.results] == [[2] * ROWS] * 2
    assert report.resumed_from == 1 and report.resumed_step in (6, 9)
    assert len({node["spark_executor"] for node in cluster.cluster_info}) == 2
    return report


def loses_a_container(spark, folder):
    assert counted(spark, folder, "executor", checkpoint_dir="hdfs:///lost", max_restarts=1).restarts == 1


def test_a_killed_container_is_restarted_from_a_checkpoint(hadoop, tmp_path):
    hadoop.call(tmp_path, loses_a_container, "client")


def loses_the_driver(spark, folder):
    counted(spark, folder, "driver", checkpoint_dir=f"s3a://{BUCKET}/attempts", resume=False)
    Path(folder, "attempt").write_text(spark._jsc.sc().applicationAttemptId().get())


def test_a_second_attempt_resumes_even_with_resume_false(hadoop, tmp_path):
    hadoop.call(tmp_path, loses_the_driver, "cluster", {"spark.yarn.maxAppAttempts": 2})
    assert (tmp_path / "attempt").read_text() == "2"


def trains_for_ever(spark, folder):
    sc = spark.sparkContext
    cluster = TFCluster.run(sc, faults.read_for_ever, folder, 2)
    faults.while_training(folder, lambda: Path(folder, "id").write_text(f"{sc.applicationId}\n"))
    cluster.train(faults.endless(sc))


@pytest.mark.parametrize("mode", ["client", "cluster"])
def test_killing_the_application_leaves_no_process_or_file(hadoop, tmp_path, mode):
    environment, named = programs.child_environment(**hadoop.environment), tmp_path / "id"
    with subprocess.Popen(hadoop.command(tmp_path, trains_for_ever, mode), env=environment) as submit:
        try:
            leaks.wait_until(lambda: named.exists() and named.read_text().endswith("\n"), 200, "training")
            assert leaks.processes() and hadoop.node_files()
            hadoop.yarn("application", "-kill", named.read_text().strip())
            assert submit.wait(60) != 0
        finally:
            submit.kill()
    leaks.wait_until(lambda: not hadoop.node_files(), 30, "the nodes' files to go")
