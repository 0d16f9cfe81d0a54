"""Spark tasks that need no cluster."""
