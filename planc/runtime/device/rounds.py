"""Running models in alternation, and recording their durations.

Load only ever adds time. So the clock stops while the thread waits for a core, and a turn counts by its faster runs.
The models alternate, so that what remains, such as another process on the same physical core, slows all alike.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from planc.runtime.device.model import TimeableModel

WARM_UP_RUNS = 2
"""The first run allocates, and the second fixes the memory layout."""
TURN_SECONDS, MAX_RUNS_PER_TURN = 0.02, 6
"""A fast model runs several times per turn: its first runs find the caches filled by the previous model."""
QUANTILE = 0.25
"""Of a turn's runs. Not the minimum: on a shared core, a fast model has an undisturbed run more often."""
MAX_CLOCK_TICK_SECONDS = 1e-4


def measure_rounds(
    models: Sequence[TimeableModel], feeds: Sequence[Mapping[str, Any]], seconds: float, min_rounds: int
) -> tuple[list[list[float]], bool]:
    """Return each model's seconds per run in each round, and whether those are CPU time rather than wall time."""
    # CPU time says nothing of a GPU, nor of threads that wait for each other.
    is_cpu_time = all(model.runs_on_calling_thread for model in models) and _is_precise(time.thread_time)
    clock = time.thread_time if is_cpu_time else time.perf_counter
    calls = [model.create_timed_call(model_feeds) for model, model_feeds in zip(models, feeds)]
    slowest = max(_time_turn(call, WARM_UP_RUNS, clock) for call in calls)
    run_count = max(1, min(int(TURN_SECONDS / slowest), MAX_RUNS_PER_TURN))  # The same for all, so none is warmer.
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < min_rounds or time.perf_counter() < deadline:
        durations = [0.0] * len(calls)
        for position in range(len(calls)):
            index = (position - len(rounds)) % len(calls)
            durations[index] = _time_turn(calls[index], run_count, clock)
        rounds.append(durations)
    return rounds, is_cpu_time


def _time_turn(call: Callable[[], object], run_count: int, clock: Callable[[], float]) -> float:
    durations = []
    for _ in range(run_count):
        start = clock()
        call()
        durations.append(clock() - start)
    # Zero only says that the clock did not tick.
    return sorted(durations)[int(QUANTILE * (run_count - 1))] or max(*durations, MAX_CLOCK_TICK_SECONDS)


@lru_cache(maxsize=1)
def _is_precise(clock: Callable[[], float]) -> bool:
    """Windows and some sandboxes count CPU time in ticks of 10 ms or more, whatever resolution they report."""
    ticks = []
    for _ in range(3):
        start = clock()
        while (now := clock()) == start:
            pass
        ticks.append(now - start)
    return min(ticks) < MAX_CLOCK_TICK_SECONDS
