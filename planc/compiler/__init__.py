"""The driver: it runs the passes, proves them, and puts the result in place."""
