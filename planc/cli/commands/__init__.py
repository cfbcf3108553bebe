"""One module per command: a one-line docstring, `add_arguments(parser)` and `run(arguments) -> int`.

Heavy imports stand inside `run`, so that `--help` and `validate` start at once.
"""
