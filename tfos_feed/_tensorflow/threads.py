"""The size of TensorFlow's pool of threads, were it to start now."""

import os

import tensorflow as tf

from tfos_feed._host import libc


def for_an_op() -> int:
    asked = tf.config.threading.get_intra_op_parallelism_threads()
    sizes = asked, int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0), libc.cores()
    return next(size for size in sizes if size > 0)
