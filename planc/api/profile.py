"""`planc profile`: a model's latency table, measured on the device that will run it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from planc.base.files import StrPath, write_text
from planc.base.outputs import PROFILE, claim
from planc.coupling.analysis import analyse
from planc.formats.profile import Profile
from planc.graph.load import ModelLike, load
from planc.graph.trace import Traced, trace_at
from planc.measure.latency import LatencyBenchmark, WorkKinds
from planc.measure.widths import CostModel
from planc.passes.channels.allocation.latency import measure_prunings, measure_whole
from planc.passes.channels.criteria.ranking import Ranking
from planc.passes.fuse import fuse
from planc.passes.int8.pricing import measure_prices
from planc.passes.readout import hoist_readouts
from planc.passes.streamline import streamline
from planc.runtime.runner import Runner, open_runner

PRUNINGS = 40


def profile(
    model: ModelLike,
    output: StrPath | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int = 1,
    provider: str | None = None,
    provider_options: Mapping[str, object] | None = None,
    target: str | None = None,
    runner: str | None = None,
    prunings: int = PRUNINGS,
) -> Profile:
    """Time `prunings` different prunings of the model against the whole. `runner` starts Python on the device."""
    loaded = load(model)
    if output is not None:
        claim(Path(output), PROFILE, *loaded.files)
    traced = trace_at(loaded.graph, shapes)
    with open_runner(target, [provider] if provider else None, threads, runner, provider_options) as active_runner:
        result = _measure_profile(traced, loaded.sha256(), active_runner, prunings)
    if output is not None:
        write_text(Path(output), result.text())
    return result


def _measure_profile(traced: Traced, model_sha256: str, runner: Runner, pruning_count: int) -> Profile:
    analysis = analyse(hoist_readouts(traced))
    kinds, benchmark = WorkKinds(CostModel(analysis.coupling)), LatencyBenchmark(traced, runner)
    ranking = Ranking(analysis, np.ones(analysis.coupling.unit_count))
    whole = measure_whole(kinds, analysis.coupling, traced, benchmark)
    prices = measure_prices(streamline(fuse(analysis.coupling.traced)), benchmark, int8=True)
    return Profile(
        format="planc-profile",
        version=1,
        model_sha256=model_sha256,
        shapes={name: list(shape) for name, shape in traced.sizes.items()},
        device=f"{runner.device.system} {runner.device.machine}",
        target=runner.target.name,
        provider=runner.provider,
        threads=runner.threads,
        milliseconds=float(f"{benchmark.milliseconds:.4g}"),
        measurements=[whole, *measure_prunings(kinds, ranking, "auto", benchmark, pruning_count)],
        layers={key: [round(time, 5), round(prices.integers.get(key, time), 5)] for key, time in prices.floats.items()},
    )
