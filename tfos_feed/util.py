"""For TensorFlow in a plain Spark task, outside any cluster."""

import os

from tfos_feed._core import options as _options
from tfos_feed._core import placement as _placement
from tfos_feed._wire import gpus as _gpus

__all__ = ["single_node_env"]


def single_node_env(num_gpus: int = 1) -> None:
    """Lets this process see at most `num_gpus` GPUs: those of its task, where Spark schedules them."""
    from pyspark import TaskContext

    _options.whole("num_gpus", num_gpus, 0)
    # Python workers are reused, and each task has to count from what the executor was given.
    original = os.environ.setdefault("TFOS_EXECUTOR_GPUS", ",".join(_gpus.host_gpus()))
    task = TaskContext.get()
    given = task.resources().get("gpu") if task else None
    gpus = _placement.visible(given.addresses, original) if given else original.split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[:num_gpus])
