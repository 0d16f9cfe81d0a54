"""Batches as plain values, to compare with what was sent."""

from decimal import Decimal

import numpy as np


def unbatch(batch):
    """A batch as plain Python rows."""
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in zip(*map(unbatch, batch.values()), strict=True)]
    if isinstance(batch, tuple):
        return list(zip(*map(unbatch, batch), strict=True))
    if hasattr(batch, "to_list"):  # A ragged tensor.
        return batch.to_list()
    if hasattr(batch, "dense_shape"):
        import tensorflow as tf

        batch = tf.sparse.to_dense(batch)
    batch = batch.toarray() if hasattr(batch, "toarray") else np.asarray(batch)
    return [
        unbatch(row) if isinstance(row, np.ndarray) else row
        for row in (batch.tolist() if batch.dtype != object else batch)
    ]


def same(a, b):
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Decimal) and isinstance(b, float):
        return a == Decimal(repr(b))
    return a == b or (a != a and b != b)
