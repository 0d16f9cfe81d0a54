"""The stages on the driver: their params, their fit, and how they are saved."""
