"""The process that stands in for a client on the host of Spark's driver. Only `calls.py` is used by the client too."""
