"""A Keras model on its way from a fit to its scores. Workers, scoring tasks and the driver all use it."""
