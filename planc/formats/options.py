"""The settings of one run that a plan must not hold: code, commands, devices and time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RunOptions:
    metric: Callable[..., float] | None = None
    """The function that --metric names."""
    decode: Callable[..., Any] | None = None
    """The function that --decode names."""
    runner: str | None = None
    """The command that starts Python on the device."""
    device: str | None = None
    """The PyTorch device for distillation. Default: a GPU where there is one."""
    time_limit: float | None = None
    """In seconds of wall time."""
    cache: bool = True
