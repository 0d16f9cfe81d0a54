"""TensorBoard beside the chief, and the feed's own scalars for it."""

import importlib.util
import os
import socket
import subprocess
import sys
import time

_START_SECONDS = 120
# The secret path comes on the standard input, as every user of the host can read a command line.
_MAIN = "import sys, tensorboard.main; sys.argv.append(input()); tensorboard.main.run_main()"


class TensorBoard:
    def __init__(self, reserved: socket.socket, path: str, log_dir: str, folder: str) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ImportError(
                "tensorboard=True needs TensorBoard on the executors: install tfos-feed with its "
                "'tensorboard' extra, or run `pip install tensorboard`"
            )
        host, self.port = reserved.getsockname()[:2]
        reserved.close()
        log_dir = log_dir.removeprefix("file://")
        # Without TensorFlow's file systems, only a local folder can be written to.
        own = os.path.join(folder, "scalars") if "://" in log_dir else os.path.join(log_dir, "tfos_feed")
        os.makedirs(own, exist_ok=True)
        self._events = os.path.join(own, f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}")
        where = (
            f"--logdir_spec=model:{log_dir},tfos_feed:{own}" if "://" in log_dir else f"--logdir={log_dir}"
        )
        process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                _MAIN,
                where,
                f"--host={host}",
                f"--port={self.port}",
                "--load_fast=false",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env={**os.environ, "TMPDIR": folder, "CUDA_VISIBLE_DEVICES": ""},
        )
        assert process.stdin
        with process.stdin:
            process.stdin.write(f"--path_prefix={path}\n".encode())
        self._wait_until_it_answers(process, host)

    def _wait_until_it_answers(self, process: "subprocess.Popen[bytes]", host: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            try:
                return socket.create_connection((host, self.port), 5).close()
            except OSError:
                time.sleep(0.1)
        raise OSError(f"TensorBoard did not come up on port {self.port}; see the executor log")

    def write(self, step: int, values: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        from tfos_feed._wire import tfrecord

        event = Event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        with open(self._events, "ab") as file:
            file.write(tfrecord.frame(event.SerializeToString()))
