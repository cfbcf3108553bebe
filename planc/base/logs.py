"""Writing the records of the `planc` logger to standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from planc.base.text import printable

_DEBUG_FORMATTER = logging.Formatter("%(asctime)s.%(msecs)03d DEBUG %(name)s: %(message)s", "%H:%M:%S")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, and escapes control characters, which names in a model may contain."""

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage() if record.levelno > logging.DEBUG else _DEBUG_FORMATTER.format(record)
        print(printable(text, keep_newlines=True), file=sys.stderr)


_HANDLER = _StderrHandler()


@contextmanager
def log_to_stderr(level: int) -> Iterator[None]:
    """Write records of `level` and above to standard error during the block. Blocks may nest."""
    logger = logging.getLogger("planc")
    previous_level, is_nested = logger.level, _HANDLER in logger.handlers
    logger.setLevel(level)
    logger.addHandler(_HANDLER)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        if not is_nested:
            logger.removeHandler(_HANDLER)


def log_verbosely(verbose: bool) -> AbstractContextManager[None]:
    """Implement the `verbose` keyword of the Python API. False leaves the caller's logging configuration unchanged."""
    return log_to_stderr(logging.DEBUG) if verbose else nullcontext()
