"""Files on any file system that Spark can use."""
