"""Decisions as pure code: no socket, thread, clock or Spark."""
