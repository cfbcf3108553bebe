"""Skipping optional work that fails."""

import logging
from collections.abc import Callable

from planc.base.errors import RunnerError

_logger = logging.getLogger(__name__)


def call_or_log[Value](description: str, compute: Callable[[], Value]) -> Value | None:
    """Return None if `compute` fails. The original has run by then, so the fault is planc's, and the search goes on.

    A failure of the runner or of the file system is raised, since every other candidate would meet it too.
    """
    try:
        return compute()
    except Exception as error:
        if isinstance(error, RunnerError | OSError) or isinstance(error.__cause__, OSError):
            raise
        _logger.debug("Dropped %s: %s", description, error, exc_info=True)
        return None
