"""The threads in the driver that run one attempt at a cluster."""
