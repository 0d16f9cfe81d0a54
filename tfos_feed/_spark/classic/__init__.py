"""The engine for a session that has a SparkContext, and a JVM of its own."""
