"""The engine for a Spark Connect session, whose client has no JVM and may be out of the executors' reach.

    client: the coordinator --- link ---> agent, beside Spark's driver <--- nodes and feeders
                                            '--> Spark's file systems

The agent lends the client what a classic driver has by itself: a port that executors can reach, and files.
"""
