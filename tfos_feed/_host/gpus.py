"""The GPUs that this process could use, found without TensorFlow."""

import contextlib
import os
import shutil
import subprocess

from tfos_feed._core import placement


def host_gpus() -> tuple[str, ...]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
            listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    return tuple(gpu for gpu in (listed or "").replace(",", " ").split() if gpu != "-1")


def keep_to_the_task(most: int) -> None:
    """Hides all GPUs but so many: those of the task, where Spark schedules them."""
    from pyspark import TaskContext

    # Python workers are reused, and each task has to count from what the executor was given.
    original = os.environ.setdefault("TFOS_EXECUTOR_GPUS", ",".join(host_gpus()))
    task = TaskContext.get()
    given = task.resources().get("gpu") if task else None
    gpus = placement.visible(given.addresses, original) if given else original.split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[:most])
