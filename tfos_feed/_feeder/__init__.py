"""Code that runs in Spark tasks, on any executor."""
