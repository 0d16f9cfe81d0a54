"""The GPUs that this process could use, found without TensorFlow."""

import contextlib
import os
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from tfos_feed._core import gpus
from tfos_feed._core.log import log
from tfos_feed._core.messages import GpuView
from tfos_feed._host import executor

_VISIBLE, _GROWTH = "CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH"


def _nvidia_smi(*arguments: str) -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(["nvidia-smi", *arguments], text=True, timeout=10)
    return ""


@cache
def in_the_container() -> GpuView:
    uuids = _nvidia_smi("--query-gpu=uuid", "--format=csv,noheader").split()
    return GpuView(uuids=tuple(uuids), slices=gpus.slices_in(_nvidia_smi("-L")) if uuids else ())


def sight() -> GpuView:
    """With the addresses of the current task, if there is one."""
    from pyspark import TaskContext

    task, text = TaskContext.get(), executor.environment().get(_VISIBLE)
    given = task.resources().get("gpu") if task else None
    listed = None if text is None else tuple(name for name in text.replace(",", " ").split() if name != "-1")
    return replace(in_the_container(), addresses=tuple(given.addresses) if given else None, listed=listed)


def keep_to_the_task(most: int) -> None:
    """Hides all GPUs but so many: those of the task, where Spark schedules them."""
    executor.remember_environment()
    os.environ[_VISIBLE] = ",".join(gpus.of_executor(sight())[:most])


def share_for_scoring(by_executor: Mapping[str, tuple[str, ...]] | None) -> None:
    """Keeps to the task's GPUs, or else the executor's, and leaves their memory to other tasks until it is needed."""
    executor.remember_environment()
    os.environ.setdefault(_GROWTH, "true")
    seen = sight()
    if seen.addresses is None and by_executor is not None:
        seen = replace(seen, addresses=by_executor.get(executor.current().id, ()))
        if not seen.addresses:
            log.warning(
                "This executor came after transform was called, so its GPUs are not known, and it scores without "
                "them. Set spark.task.resource.gpu.amount."
            )
    if seen.addresses is not None:
        others = [replace(seen, addresses=each) for each in (by_executor or {}).values()]
        os.environ[_VISIBLE] = ",".join(gpus.of_executor(seen, others))
