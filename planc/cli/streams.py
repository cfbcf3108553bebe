"""Standard streams whose reader may leave, or whose disk may fill."""

import io
import os
import sys
from typing import Any

from planc.base.files import write_error


class _Stream(io.TextIOWrapper):
    """A reader that has what it wanted, such as `head`, does not stop the command or change its exit status."""

    def write(self, text: str) -> int:
        try:
            super().write(text)
            self.flush()
        except OSError as error:
            # Keep the flush at exit from failing again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if self is sys.stdout and not isinstance(error, BrokenPipeError):
                raise write_error("standard output", error) from error
        return len(text)


def guard_streams() -> None:
    sys.stdout, sys.stderr = _guarded(sys.stdout), _guarded(sys.stderr)


def _guarded(stream: Any) -> _Stream:
    """A stream that was closed before planc started is None."""
    if stream is None:
        return _Stream(io.FileIO(os.devnull, "w"), errors="backslashreplace")
    return _Stream(stream.buffer, stream.encoding, "backslashreplace")
