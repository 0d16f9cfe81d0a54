"""The framework: the strategy and its collectives, tensors, and the dataset."""
