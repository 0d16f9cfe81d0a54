"""What a supervisor and a warm interpreter say to each other, once both have proved the application's key."""

from dataclasses import dataclass

COMMAND = "from tfos_feed._node.warm.interpreter import main; main()"
NAME = "tfos_feed-warm"  # As `top` shows the interpreter. What it forks is "python" again.


@dataclass(frozen=True)
class Request:
    """Descriptors follow it: the three standard streams, the node's control connection, and TensorFlow's port."""

    seconds: float  # For which the interpreter may be idle afterwards.
    folder: str  # The node's.
    environment: dict[str, str]  # The variables that are the worker's own.


@dataclass(frozen=True)
class Forked:
    pid: int
    warden_pid: int
    tf_socket: int  # Its number in the worker, or -1.
