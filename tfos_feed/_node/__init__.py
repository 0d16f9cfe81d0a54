"""Code that starts and supervises a node. It never imports TensorFlow."""
