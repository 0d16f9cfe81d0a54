"""Spark, behind the `Engine` of `engine.py`."""
