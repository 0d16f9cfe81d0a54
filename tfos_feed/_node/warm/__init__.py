"""A warm interpreter has Keras imported, and forks a fresh worker for each node that asks.

    supervisor --socket--> interpreter -> warden -> worker -> whatever map_fun starts

The interpreter outlives its nodes, so these workers are no descendants of a node's keeper. The warden stands in for
the keeper: it relays the worker's exit code, and cleans up when the supervisor has gone.
"""
