"""Stripes to batches."""
