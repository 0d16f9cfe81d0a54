"""An exception as a failure record, with a hint where we know a likely cure."""

import contextlib
import pickle
import re
import resource
import sys
import traceback

from tfos_feed._core import failures
from tfos_feed._core.failures import Failure
from tfos_feed.errors import DataError

ESTIMATOR_IS_GONE = (
    "TensorFlow has removed tf.estimator and its cluster servers. Build a Keras model under "
    "ctx.strategy().scope(), and call fit with feed.dataset()."
)
USE_OUTPUT_DIR = (
    "Write to the local folder of `with ctx.output_dir(uri) as folder:`, which goes to any of Spark's file systems "
    "when the block ends, and read through ctx.input_path(uri). To survive a crash, use ctx.checkpoint_callback()."
)


def stock_strategy_exists(has_ours: bool) -> bool:
    """Whether the program has made TensorFlow's own multi-worker strategy. A process can have only one."""
    eager = sys.modules.get("tensorflow.python.eager.context")
    return bool(eager and getattr(eager.context_safe(), "_collective_leader", None)) and not has_ours


def for_exception(node: str, error: BaseException, has_our_strategy: bool = False) -> Failure:
    trace = "".join(traceback.format_exception(error))
    if isinstance(error, DataError):
        return failures.of_data(error, f"(In {node}.)", node, trace)
    text = "\n".join([f"{type(error).__name__}: {_message(error)}", *_hints(error, trace, has_our_strategy)])
    classes = tuple(f"{kind.__module__}.{kind.__qualname__}" for kind in type(error).__mro__)
    return Failure("raised", text, node, trace, classes, _pickled(error))


def for_loading(node: str, error: BaseException) -> Failure:
    raised = for_exception(node, error)
    text = (
        f"{node} cannot load map_fun or tf_args: {raised.text}\nA module that they use has to be installed on "
        f"the executors, or be shipped with --py-files or sc.addPyFile.\n\n{raised.traceback}"
    )
    return Failure("startup", text, node, pickled=raised.pickled)


def _message(error: BaseException) -> str:
    with contextlib.suppress(Exception):
        return str(error)
    return "(its text cannot be shown)"


def _pickled(error: BaseException) -> bytes | None:
    from pyspark import cloudpickle

    with contextlib.suppress(Exception):
        data: bytes = cloudpickle.dumps(error)
        # Many exceptions with an __init__ of their own pickle, and then fail or change when they are loaded.
        if str(pickle.loads(data)) == str(error):
            return data
    return None


def _hints(error: BaseException, trace: str, has_our_strategy: bool) -> list[str]:
    hints = []
    if (
        isinstance(error, AttributeError | ImportError)
        and "tensorflow" in trace
        and "estimator" in str(error)
    ):
        hints.append(ESTIMATOR_IS_GONE)
    if "/keras/src/" in trace and stock_strategy_exists(has_our_strategy):
        hints.append(
            "Keras 3 cannot fit under TensorFlow's own MultiWorkerMirroredStrategy. Use ctx.strategy() in its "
            "place, or Keras 2 with tf_keras and TF_USE_LEGACY_KERAS=1."
        )
    if re.search(r"File system scheme '.*' not implemented", _message(error)):
        hints.append(f"TensorFlow cannot open that file system. {USE_OUTPUT_DIR}")
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        hints.append(failures.describe_memory_limit(limit))
    return hints
