"""A cooperative time limit. Long loops call `check_deadline`, which `progress` and `in_parallel` do for them."""

import math
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from planc.base.errors import InputError

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class DeadlineExceeded(BaseException):
    """Not an `Exception`, so that handlers for failed candidates let it through, as they do `KeyboardInterrupt`."""


def limit_time(seconds: float) -> AbstractContextManager[None]:
    """Make `check_deadline` raise once `seconds` have passed. An earlier enclosing deadline still applies."""
    return _set_deadline(min(_deadline.get(), time.monotonic() + seconds))


def suspend_deadline() -> AbstractContextManager[None]:
    """For work without which there would be no result."""
    return _set_deadline(math.inf)


@contextmanager
def _set_deadline(deadline: float) -> Iterator[None]:
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def get_remaining_seconds() -> float:
    return _deadline.get() - time.monotonic()


def check_deadline() -> None:
    if get_remaining_seconds() <= 0:
        raise DeadlineExceeded


def parse_duration(duration: str | float) -> float:
    """Return the seconds of a number, or of a string such as "90s", "20m", "2h" or "1h30m"."""
    text = str(duration).lower().replace(" ", "")
    terms = re.findall(r"(\d+(?:\.\d+)?)(min|[smh]|$)", text)
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in terms)
    if "".join(map("".join, terms)) != text or seconds <= 0:
        raise InputError("--time-limit", f"{duration!r} is not a positive duration", "Write it as 90s, 20m or 2h.")
    return seconds
