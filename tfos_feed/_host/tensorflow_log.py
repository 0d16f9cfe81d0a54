"""The lines that TensorFlow writes as it starts, whatever the program. Only those known to be harmless count."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from functools import cache

from tfos_feed._core.log import log
from tfos_feed._host import gpus

_ALWAYS = re.compile(
    r"WARNING: All log messages before absl::InitializeLog"
    r"|port\.cc:\d+\] oneDNN custom operations are on"
    r"|cpu_feature_guard\.cc:\d+\] This TensorFlow binary is optimized"
    r"|To enable the following instructions: .*rebuild TensorFlow"
    r"|Unable to register cu\w+ factory: Attempting to register factory"
    r"|computation placer already registered"
    r"|grpc_server_lib\.cc:\d+\] Started server with target"
    r"|coordination_service\.(cc|h):\d+\] (\S+ has connected to|Waiting for \d+/\d+ tasks|Example stragglers:)"
    r"|coordination_service\.cc:\d+\] (Initializing CoordinationService|Barrier\S+ has passed with status: OK)"
    r"|coordination_service_agent\.cc:\d+\] Coordination agent has successfully connected"
    r"|generator_dataset_op\.cc:\d+\] Memory patch applied"
)
_WITHOUT_A_GPU = re.compile(
    r"Could not find cuda drivers on your machine|failed call to cuInit|TF-TRT Warning: Could not find TensorRT"
)
# Further lines of one message.
_GOES_ON = re.compile(r"|=== Source Location Trace: ===|\S+\.(cc|h):\d+|/job:\w+/replica:\d+/task:\d+")


@cache
def _has_gpu() -> bool:
    return bool(gpus.sight().uuids) or os.path.exists("/dev/nvidiactl")


def is_noise(line: str, after_noise: bool) -> bool:
    if after_noise and _GOES_ON.fullmatch(line.strip()):
        return True
    return bool(_ALWAYS.search(line) or (_WITHOUT_A_GPU.search(line) and not _has_gpu()))


@contextlib.contextmanager
def without_noise() -> Iterator[None]:
    """For a Spark task, whose stderr is the executor's. All other lines follow when the block ends."""
    with tempfile.TemporaryFile("w+", errors="replace") as held, os.fdopen(os.dup(2), "w") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            hidden = False
            for line in held:
                if hidden := is_noise(line, hidden):
                    log.debug("%s", line.rstrip())
                else:
                    stderr.write(line)
