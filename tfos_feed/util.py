"""For TensorFlow in a plain Spark task, outside any cluster."""

from tfos_feed._core import options as _options
from tfos_feed._host import gpus as _gpus

__all__ = ["single_node_env"]


def single_node_env(num_gpus: int = 1) -> None:
    """Lets this process see at most `num_gpus` GPUs: those of its task, where Spark schedules them."""
    _gpus.keep_to_the_task(_options.whole("num_gpus", num_gpus, 0))
