"""DataFrames to and from TFRecord files."""
