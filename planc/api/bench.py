"""Measured latency of several models, side by side."""

from collections.abc import Mapping, Sequence

import onnx

from planc.base.errors import InputError
from planc.base.files import StrPath
from planc.measure.timing import Timing, time_models
from planc.runtime.feeds import InputSizes, random_feeds
from planc.runtime.runner import open_runner

MAX_SECONDS = 3600


def bench(
    *models: StrPath | onnx.ModelProto,
    shapes: InputSizes | None = None,
    seconds: float = 3.0,
    threads: int = 1,
    providers: Sequence[str] | None = None,
    provider_options: Mapping[str, object] | None = None,
    target: str | None = None,
    runner: str | None = None,
) -> list[Timing]:
    """Time models on seeded inputs, for about `seconds` in all. `runner` starts Python on the device."""
    if not models:
        raise InputError("bench", "has no model to time", "Pass one or more.")
    if not 0 <= seconds <= MAX_SECONDS:
        raise InputError("--seconds", f"{seconds:g} is out of range", f"Use 0 to {MAX_SECONDS}.")
    with open_runner(target, providers, threads, runner, provider_options) as active_runner:
        loaded_models = [active_runner.load_for_timing(model) for model in models]
        feeds = [random_feeds(model.inputs, shapes or {}) for model in loaded_models]
        return time_models(active_runner, loaded_models, feeds, seconds)
