"""Steps that go wrong. Workers import them by name."""

import os
import signal
from pathlib import Path

from planc.sweep.steps import prune as real_prune


def prune(folder, threads, **arguments):
    if arguments["plan"]["criterion"] == "l1":
        os.kill(os.getpid(), signal.SIGKILL)
    return real_prune(folder, threads, **arguments)


def prune_elsewhere(folder, threads, **arguments):
    """Also insists that every path is the worker's own."""
    paths = [folder, *(value for value in arguments.values() if isinstance(value, Path))]
    assert all(path.is_relative_to(os.environ["TMPDIR"]) for path in paths), paths
    return prune(folder, threads, **arguments)


def process(folder, threads):
    return {"id": os.getpid()}
