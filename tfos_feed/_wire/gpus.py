"""The GPUs that this process could use, found without TensorFlow."""

import contextlib
import os
import shutil
import subprocess


def host_gpus() -> tuple[str, ...]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
            listed = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
    return tuple(gpu for gpu in (listed or "").replace(",", " ").split() if gpu != "-1")
