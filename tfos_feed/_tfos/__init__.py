"""What only TensorFlowOnSpark's programs use."""
