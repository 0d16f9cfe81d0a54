"""Spark ML's stages, and a Keras model on its way from a fit to its scores."""
