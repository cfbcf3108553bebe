"""The `distribution` allocation: ratios that follow a shape over depth, at the FLOPs of a uniform ratio.

A shape sets each group's odds, removed to kept, up to one factor, which is solved for. Unlike a ratio, odds cannot
overshoot, so a shape holds at any GPR.
"""

from bisect import bisect_left
from itertools import combinations

import numpy as np

from planc.base.errors import CheckError
from planc.base.notes import gathering, note
from planc.coupling.analysis import Analysis
from planc.coupling.groups import Group
from planc.formats.plan import Distribution
from planc.measure.widths import CostModel
from planc.passes.channels.allocation.alignment import allowed_counts, nearest_allowed
from planc.passes.channels.allocation.ratios import Counts, uniform_counts
from planc.passes.context import Context

# The paper's hand-tuned rates differ about threefold within a distribution.
SHAPES = {
    "PD1": [(0.0, 1.0), (1.0, 1.0)],
    "PD2": [(0.0, 1.0), (1.0, 3.0)],
    "PD3": [(0.0, 3.0), (1.0, 1.0)],
    "PD4": [(0.0, 1.0), (0.5, 3.0), (1.0, 1.0)],
    "PD5": [(0.0, 3.0), (0.5, 1.0), (1.0, 3.0)],
}
# Misses, as shares of the original FLOPs: where the search stops, what earns a note, and what is refused.
CLOSE, NOTEWORTHY, TOO_FAR = 0.0002, 0.001, 0.02
LOG_FACTOR_RANGE, BISECTIONS = 40.0, 40


def distribution_counts(context: Context, analysis: Analysis, distribution: Distribution, decided: Counts) -> Counts:
    points = SHAPES[distribution.pd] if isinstance(distribution.pd, str) else distribution.pd
    uniform = uniform_counts(context, analysis, distribution.gpr, decided)
    if len({height for _, height in points}) == 1 or not analysis.groups:
        return uniform
    solver = _Solver(context, analysis, points, decided)
    counts = solver.solve(uniform)
    ours, theirs = solver.share(counts), solver.share(uniform)
    if abs(ours - theirs) > TOO_FAR:
        cause = f"cannot keep the {theirs:.1%} of the FLOPs that PD1 leaves: the nearest it gets is {ours:.1%}"
        raise CheckError(
            f"{context.request.place}: allocation.pd",
            cause,
            _way_out(context, analysis, solver, distribution.gpr, decided),
        )
    if abs(ours - theirs) > NOTEWORTHY:
        note(f"The distribution leaves {ours:.1%} of the FLOPs and PD1 {theirs:.1%}: no widths come closer.")
    return counts


class _Solver:
    def __init__(
        self, context: Context, analysis: Analysis, points: list[tuple[float, float]], decided: Counts
    ) -> None:
        self.context, self.analysis, self.cost = context, analysis, CostModel(analysis.coupling)
        self.whole = max(self.cost.flops(self.cost.widths(analysis.coupling.keep_all())), 1)
        depths, heights = np.transpose(points)
        self.heights = {
            group: float(np.interp(depth, depths, heights))
            for group, depth in _depths(analysis).items()
            if group not in decided
        }

    def share(self, counts: Counts) -> float:
        keep = self.analysis.coupling.keep_all()
        for group, count in counts.items():
            keep[group.units[count:]] = False
        return self.cost.flops(self.cost.widths(keep)) / self.whole

    def solve(self, uniform: Counts) -> Counts:
        target, low, high = self.share(uniform), -LOG_FACTOR_RANGE, LOG_FACTOR_RANGE
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self.share(uniform | self._rounded(middle)) > target else (low, middle)
        counts = uniform | self._rounded(high)
        neighbours = {group: self._allowed_around(group, wanted) for group, wanted in self._ideal(high).items()}
        while abs(miss := self.share(counts) - target) > CLOSE:
            closer = self._closer(counts, neighbours, miss)
            if abs(self.share(closer) - target) >= abs(miss):
                break
            counts = closer
        return counts

    def _ideal(self, log_factor: float) -> dict[Group, float]:
        return {group: group.size / (1 + np.exp(log_factor) * height) for group, height in self.heights.items()}

    def _rounded(self, log_factor: float) -> Counts:
        return {
            group: nearest_allowed(group, units, self.context.plan.align)
            for group, units in self._ideal(log_factor).items()
        }

    def _allowed_around(self, group: Group, wanted: float) -> list[int]:
        allowed = allowed_counts(group, self.context.plan.align)
        above = bisect_left(allowed, wanted)
        return allowed[max(0, above - (wanted < group.size)) : above + 1]

    def _closer(self, counts: Counts, neighbours: dict[Group, list[int]], miss: float) -> Counts:
        """Round one or two groups the other way, whichever best cancels the miss."""
        now = self.share(counts)
        moves = [{group: kept} for group, allowed in neighbours.items() for kept in allowed if kept != counts[group]]
        singles = [(move, self.share(counts | move) - now) for move in moves]
        doubles = [(first | second, a + b) for (first, a), (second, b) in combinations(singles, 2)]
        best = [min(options, key=lambda option: abs(miss + option[1]))[0] for options in (singles, doubles) if options]
        return min((counts | move for move in best), key=lambda new: abs(miss + self.share(new) - now), default=counts)


def _depths(analysis: Analysis) -> dict[Group, float]:
    """From 0 to 1, by the mean position of a group's layers. A dense head has no depth, unless it is all there is."""
    layers, traced = analysis.coupling.layers, analysis.coupling.traced
    position = {layer: index for index, layer in enumerate(layers)}
    body_end = max((position[layer] for layer in layers if traced.rank(layer.node.output) > 2), default=-1)
    body = [
        group for group in analysis.groups if min(map(position.__getitem__, group.layers)) <= body_end
    ] or analysis.groups
    means = np.array([np.mean([position[layer] for layer in group.layers]) for group in body])
    return dict(zip(body, ((means - means.min()) / (np.ptp(means) or 1)).tolist(), strict=True))


def _way_out(context: Context, analysis: Analysis, solver: _Solver, gpr: float, decided: Counts) -> str:
    other = 'spare fewer layers, or set "align": 1'
    for percent in sorted(range(1, 100), key=lambda percent: abs(percent - 100 * gpr)):
        with gathering():  # The notes of these trials are not the plan's.
            uniform = uniform_counts(context, analysis, percent / 100, decided)
        if abs(solver.share(solver.solve(uniform)) - solver.share(uniform)) <= NOTEWORTHY and solver.share(uniform) < 1:
            return f'The nearest "gpr" that this shape can keep is {percent / 100:g}. Or {other}.'
    return f"Use a flatter shape, {other}."
