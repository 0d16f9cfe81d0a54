"""Keras and `tf.distribute` in a worker."""
