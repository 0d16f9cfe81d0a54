"""Code that runs on the driver."""
