"""`transform`: planned on the driver, and run in Spark tasks with no cluster."""
