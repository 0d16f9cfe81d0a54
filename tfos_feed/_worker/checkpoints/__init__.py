"""Checkpoints, as far as they need no TensorFlow."""
