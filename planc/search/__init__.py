"""The search over channels, depth, positions and int8. It is a client of the passes: see docs/fastest.md."""
