"""Helpers for `map_fun`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfos_feed._worker import context as _context
from tfos_feed._worker.feed import DataFeed

if TYPE_CHECKING:
    from tfos_feed._worker.context import Context

__all__ = ["DataFeed", "hdfs_path", "release_port"]


def hdfs_path(ctx: Context, path: str) -> str:
    """`path` as a full URI on the default file system. Reach it with `ctx.input_path` or `ctx.output_dir`."""
    return _context.absolute_path(ctx.defaultFS, ctx.working_dir, path)


def release_port(ctx: Context) -> None:
    """Frees the port that was kept for TensorFlow by `TFCluster.run(..., release_port=False)`."""
    ctx.release_port()
