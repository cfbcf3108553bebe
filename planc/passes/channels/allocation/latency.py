"""`max_latency`: from a device's profile, or measured here and corrected until it holds."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from planc.base.errors import InputError
from planc.base.notes import note
from planc.base.progress import progress
from planc.coupling.rewrite import rewrite
from planc.coupling.solver import Coupling
from planc.formats.documents import read_document
from planc.formats.plan import Budget, absolute
from planc.formats.profile import Measurement, Profile
from planc.graph.trace import Traced
from planc.measure.latency import LatencyBenchmark, WorkKinds
from planc.measure.widths import CostModel
from planc.passes.channels.allocation.alignment import Align, nearest_allowed
from planc.passes.channels.allocation.descent import Descent, Limit, unreachable
from planc.passes.channels.allocation.ratios import Counts
from planc.passes.channels.criteria.ranking import Ranking
from planc.passes.context import Context

PRUNINGS = 14
CORRECTIONS = 6
GOOD_ENOUGH, AIM, SAFE = 0.945, 0.975, 0.9875
"""Shares of the budget. The aim is a little under it, because the final model's time will differ a little."""
REPEATS = 3


class LatencyBudget:
    def __init__(self, context: Context, costs: CostModel, budget: Budget) -> None:
        assert budget.max_latency is not None
        if context.plan.mode == "zero":
            cause = '"mode": "zero" keeps every shape, so it saves no time'
            raise InputError(f"{context.request.place}: max_latency", cause, "Remove one of the two.")
        self._context, self._costs, self._kinds = context, costs, WorkKinds(costs)
        self._profile = None if budget.profile is None else read_profile(context, budget.profile)
        self._clock = self._profile or LatencyBenchmark(context.original, context.runner)
        wish = budget.max_latency
        self._most = float(absolute(wish)) / self._clock.milliseconds if isinstance(wish, str) else wish
        # A time in milliseconds that the original only just meets might not be met when it is confirmed.
        self._holds = self._most >= (1 / AIM if isinstance(wish, str) and not self._profile else 1)

    def solve(self, descent: Descent, ranking: Ranking, others: Sequence[Limit]) -> Counts:
        if self._holds:
            return descent.solve(others)
        if isinstance(self._clock, LatencyBenchmark):
            counts, share = self._measured(descent, ranking, others, self._clock)
        else:
            cost = self._kinds.priced(self._clock.measurements)
            counts = descent.solve([*others, Limit("max_latency", cost, AIM * self._most)])
            share = cost(self._costs.widths(ranking.mask(counts)))
        time = f"{share * self._clock.milliseconds:.3g} ms, {share:.1%} of the original"
        if share > self._most:
            raise unreachable(self._context, "max_latency", f"a latency of {time}")
        if self._profile:
            note(f"Latency by the profile: {time}.")
        return counts

    def _measured(
        self, descent: Descent, ranking: Ranking, others: Sequence[Limit], benchmark: LatencyBenchmark
    ) -> tuple[Counts, float]:
        """The largest model that was measured within the budget; else the fastest one."""
        context, coupling = self._context, self._costs.coupling

        def measure(counts: Counts) -> float:
            """The slowest reading, so that the more they scatter, the more is kept in hand."""
            return max(one.share for one in benchmark.readings(rewrite(coupling, ranking.mask(counts)), REPEATS))

        table = [measure_whole(self._kinds, coupling, context.original, benchmark, REPEATS)]
        cost = self._kinds.priced(
            table + measure_prunings(self._kinds, ranking, context.plan.align, benchmark, PRUNINGS)
        )
        tried: list[tuple[Counts, float]] = []
        target = AIM * self._most
        targets: dict[bool, float] = {}  # The last that was within the budget, and the last that was not.
        # The smallest model is a last resort, so the search goes on for longer while nothing is within the budget.
        while len(tried) < CORRECTIONS * (1 if True in targets else 2):
            counts = descent.solve([*others, Limit("max_latency", cost, target)])
            share = next((share for earlier, share in tried if earlier == counts), None) or measure(counts)
            tried.append((counts, share))
            if GOOD_ENOUGH * self._most <= share <= SAFE * self._most:
                break
            targets[share <= SAFE * self._most] = target
            # Time can follow the prediction only weakly, so the steps grow until the budget is between two targets.
            target = fmean(targets.values()) if len(targets) == 2 else target * (AIM * self._most / share) ** len(tried)
        if all(share > SAFE * self._most for _, share in tried):
            tried.append((descent.smallest(), measure(descent.smallest())))
        within = [trial for trial in tried if trial[1] <= SAFE * self._most]
        return max(within, key=lambda trial: trial[1]) if within else min(tried, key=lambda trial: trial[1])


def measure_whole(
    kinds: WorkKinds, coupling: Coupling, original: Traced, benchmark: LatencyBenchmark, repeats: int = 1
) -> Measurement:
    """The model with every channel. It is faster than the original if it has lost branches or unread tokens."""
    keep = coupling.keep_all()
    share = 1.0 if coupling.traced is original else round(benchmark.measure_ratio(rewrite(coupling, keep), repeats), 4)
    return Measurement(share=share, work=kinds.amounts(keep))


def measure_prunings(
    kinds: WorkKinds, ranking: Ranking, align: Align, benchmark: LatencyBenchmark, count: int
) -> list[Measurement]:
    """Prunings that differ in depth, in slope from the first layer to the last, and from group to group."""
    coupling, groups = ranking.analysis.coupling, ranking.analysis.groups
    generator = np.random.RandomState(0)
    measurements = []
    for level in progress(np.linspace(0.9, 0.25, count) if groups else [], "timing"):
        tilt, wave = generator.uniform(-0.5, 0.5), generator.uniform(-0.2, 0.2)
        depth = np.linspace(-0.5, 0.5, len(groups))
        shares = np.clip(
            level + tilt * depth + wave * np.cos(2 * np.pi * depth) + generator.normal(0, 0.15, len(groups)), 0.1, 1
        )
        keep = ranking.mask(
            {
                group: nearest_allowed(group, share * group.size, align)
                for group, share in zip(groups, shares, strict=True)
            }
        )
        measurements.append(
            Measurement(share=round(benchmark.measure_ratio(rewrite(coupling, keep)), 4), work=kinds.amounts(keep))
        )
    return measurements


def read_profile(context: Context, stated: str) -> Profile:
    path = context.request.beside(stated)
    profile = read_document(Profile, path)
    again = "Run `planc profile` on the device with this model and size."
    if context.model_sha256 and profile.model_sha256 != context.model_sha256.result():
        raise InputError(path, f"is the profile of another model than {context.original.graph.place}", again)
    sizes = {name: list(shape) for name, shape in context.original.sizes.items()}
    if profile.shapes != sizes:
        raise InputError(
            path,
            f"was measured at the input size {profile.shapes}, not {sizes}",
            f"Pass that with --shape. Or: {again}",
        )
    return profile
