"""The latency of models that a runner has timed side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planc.runtime.base_runner import Rounds, Runner
from planc.runtime.loaded_model import Feeds, LoadedModel

MIN_ROUNDS = 10
MAX_SPREAD = 0.1
"""Measurements repeat if their interquartile range is at most this fraction of their median."""


@dataclass(frozen=True)
class Timing:
    """The time of one run: the median over the rounds, and the quartiles around it."""

    model: str
    median_ms: float
    low_ms: float
    high_ms: float
    share: float
    """The time relative to the first model: the median of the ratios within each round, so that drift cancels."""
    rounds: int
    steady: bool
    """Whether the time and the share repeated from round to round."""


def time_models(
    runner: Runner, models: Sequence[LoadedModel], feeds: Sequence[Feeds], seconds: float, min_rounds: int = MIN_ROUNDS
) -> list[Timing]:
    """`models` come from `runner.load_for_timing`."""
    return summarize_rounds(
        [model.place for model in models], runner.measure_latency(models, feeds, seconds, min_rounds)
    )


def summarize_rounds(names: Sequence[str], rounds: Rounds) -> list[Timing]:
    milliseconds = 1000 * np.array(rounds.seconds)
    round_count = len(milliseconds)
    if not rounds.is_cpu_time:  # Wall time includes waiting for a core, so the slower half of the rounds is dropped.
        milliseconds = milliseconds[np.argsort(np.log(milliseconds).sum(axis=1))[: (round_count + 1) // 2]]
    timings = []
    for name, times in zip(names, milliseconds.T, strict=True):
        median, low, high = np.percentile(times, [50, 25, 75]).tolist()
        ratios = times / milliseconds[:, 0]
        steady = repeats(times.tolist()) and repeats(ratios.tolist())
        timings.append(Timing(name, median, low, high, float(np.median(ratios)), round_count, steady))
    return timings


def repeats(figures: Sequence[float]) -> bool:
    low, median, high = np.percentile(figures, [25, 50, 75])
    return bool(high - low <= MAX_SPREAD * median)
