"""Train and score TensorFlow models on data that lives in Spark."""

from tfos_feed._version import VERSION as __version__
from tfos_feed.errors import (
    ClusterError,
    DataError,
    FeedTimeoutError,
    StartupError,
    WorkerDiedError,
    WorkerError,
)

__all__ = [
    "ClusterError",
    "DataError",
    "FeedTimeoutError",
    "StartupError",
    "WorkerDiedError",
    "WorkerError",
    "__version__",
]
