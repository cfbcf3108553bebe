"""The greedy search behind budgets: always take the step that saves the most for the least harm."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from planc.base.arrays import Array
from planc.base.errors import CheckError
from planc.measure.widths import CostModel, Polynomial
from planc.passes.channels.allocation.alignment import Align, allowed_counts, fine_allowed_counts
from planc.passes.channels.allocation.ratios import Counts
from planc.passes.channels.criteria.ranking import Ranking, rounded
from planc.passes.context import Context

MAX_STEPS = 64


@dataclass(frozen=True)
class Limit:
    name: str
    cost: Polynomial
    most: float


class Descent:
    def __init__(self, costs: CostModel, ranking: Ranking, decided: Counts, align: Align, *, timed: bool) -> None:
        analysis = ranking.analysis
        self._costs, self._ranking, self._decided = costs, ranking, decided
        self._groups = [group for group in analysis.groups if group not in decided]
        self._allowed, self._harms = [], []
        for group in self._groups:
            allowed = [
                kept
                for kept in (allowed_counts if timed else fine_allowed_counts)(group, align)
                if kept >= ranking.least[group]
            ]
            picked = np.unique(np.linspace(0, len(allowed) - 1, min(len(allowed), MAX_STEPS)).round().astype(int))
            self._allowed.append(np.array(allowed)[picked][::-1])
            lost = np.concatenate([[0], np.cumsum(ranking.harm[ranking.order[group]][::-1])])
            self._harms.append(lost[group.size - self._allowed[-1]])
        units = np.concatenate(costs.axes) % (analysis.coupling.unit_count + 1)
        axes = np.repeat(np.arange(len(costs.axes)), [len(axis) for axis in costs.axes])
        shape = (analysis.coupling.unit_count + 1, len(costs.axes))
        self._uses = scipy.sparse.csr_array((np.ones(len(units)), (units, axes)), shape)
        """How many positions each unit has on each axis."""
        mean_uses = [
            scipy.sparse.csr_array(self._uses[group.units].sum(axis=0)[None] / group.size) for group in self._groups
        ]
        self._mean_uses = scipy.sparse.vstack(mean_uses, "csr") if mean_uses else scipy.sparse.csr_array((0, shape[1]))

    def full(self) -> Array:
        return self._costs.widths(self._ranking.mask(self._decided))

    def smallest(self) -> Counts:
        return self._counts([len(allowed) - 1 for allowed in self._allowed])

    def solve(self, limits: Sequence[Limit]) -> Counts:
        """The smallest model if the limits cannot be met."""
        levels, widths = [0] * len(self._groups), self.full()
        prices = np.array([self._price(index, 0) for index in range(len(levels))])
        while (broken := _broken(limits, widths)) and np.isfinite(prices).any():
            gradient = np.sum([limit.cost.gradient(widths) / limit.most for limit in broken], axis=0)
            savings: Array = self._mean_uses @ gradient
            ratios = rounded(np.divide(prices, savings, out=np.full(len(prices), np.inf), where=savings > 0))
            # Many groups take a step on one gradient, so that the search does not grow with their square.
            best = [
                index for index in np.argsort(ratios, kind="stable")[: 1 + len(levels) // 128] if ratios[index] < np.inf
            ]
            if not best:
                break
            for index in best:
                widths = widths - self._step(index, levels[index])
                levels[index] += 1
                prices[index] = self._price(index, levels[index])
        if not _broken(limits, widths):
            self._refill(levels, widths, limits)
        return self._counts(levels)

    def _refill(self, levels: list[int], widths: Array, limits: Sequence[Limit]) -> None:
        """The last step overshoots. Spend what is left where it undoes the most harm."""
        for _ in range(MAX_STEPS):
            gains = [
                harms[level] - harms[level - 1] if level else -1
                for harms, level in zip(self._harms, levels, strict=True)
            ]
            before = sum(levels)
            for index in np.argsort(-rounded(np.array(gains, float)), kind="stable")[: 4 * MAX_STEPS]:
                if levels[index] and not _broken(limits, wider := widths + self._step(index, levels[index] - 1)):
                    widths = wider
                    levels[index] -= 1
            if sum(levels) == before:
                return

    def _price(self, index: int, level: int) -> float:
        """The harm for each unit of going on. A dear step counts with the cheap ones behind it."""
        allowed, harms = self._allowed[index], self._harms[index]
        return float(
            ((harms[level + 1 :] - harms[level]) / (allowed[level] - allowed[level + 1 :])).min(initial=np.inf)
        )

    def _step(self, index: int, level: int) -> Array:
        """What each axis loses from this level to the next."""
        upper, lower = self._allowed[index][level : level + 2]
        lost: Array = self._uses[self._ranking.order[self._groups[index]][lower:upper]].sum(axis=0)
        return lost

    def _counts(self, levels: list[int]) -> Counts:
        return self._decided | {
            group: int(allowed[level])
            for group, allowed, level in zip(self._groups, self._allowed, levels, strict=True)
        }


def _broken(limits: Sequence[Limit], widths: Array) -> list[Limit]:
    return [limit for limit in limits if limit.cost(widths) > limit.most]


def unreachable(context: Context, name: str, smallest: str) -> CheckError:
    fix = 'Raise the limit, spare less in "layers", or set a smaller "align". `planc explain` shows what is fixed.'
    return CheckError(
        f"{context.request.place}: allocation.{name}", f"cannot be met: the smallest model has {smallest}", fix
    )
