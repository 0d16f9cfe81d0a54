"""All that talks to Spark's JVM about jobs and settings."""
