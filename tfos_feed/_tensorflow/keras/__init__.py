"""Keras under our strategy: the step, callbacks and `adapt`. Every patch of Keras is in `patches.py`."""
