"""From the keywords that `apply`, `frontier` and `check` share to the options of a run."""

from collections.abc import Callable
from typing import Any

from planc.base.deadline import parse_duration
from planc.formats.options import RunOptions

Function = str | Callable[..., Any]
"""A function, or "FILE.py:FUNCTION"."""


def create_options(
    metric: Function | None,
    decode: Function | None,
    runner: str | None,
    device: str | None,
    time_limit: str | float | None = None,
    cache: bool = True,
) -> RunOptions:
    seconds = None if time_limit is None else parse_duration(time_limit)
    return RunOptions(_load(metric, "--metric"), _load(decode, "--decode"), runner, device, seconds, cache)


def _load(function: Function | None, option_name: str) -> Callable[..., Any] | None:
    if function is None:
        return None
    from planc.measure.agreement import load_function

    return load_function(function, option_name)
