"""Scores turned into an order of removal, the same on every machine."""

from collections.abc import Mapping

import numpy as np

from planc.base.arrays import Array
from planc.coupling.analysis import Analysis
from planc.coupling.groups import Group
from planc.coupling.solver import FIXED

SIGNIFICANT_BITS = 20
"""Scores that agree this far are ties, and ties keep the earlier channel."""


class Ranking:
    """`harm` estimates what removing each unit costs, once all below it in its group are gone.

    `across` compares units of different groups, and is NaN where a criterion has no opinion.
    """

    def __init__(
        self, analysis: Analysis, scores: Array, *, harm: Array | None = None, across: Array | None = None
    ) -> None:
        self.analysis, self.scores = analysis, rounded(scores)
        protected = _last_of_their_axes(analysis, self.scores)
        self.order = {
            group: group.units[np.lexsort((-self.scores[group.units], ~protected[group.units]))]
            for group in analysis.groups
        }
        """The units of each group, the best first."""
        self.least = {group: max(1, int(protected[group.units].sum())) for group in analysis.groups}
        """Fewer units than this would leave a tensor without channels."""
        self.harm = np.zeros(len(scores)) if harm is None else harm
        self.across = np.zeros(len(scores))
        for group, order in self.order.items():
            if harm is None:
                # Each unit's share of the energy that is left when its turn comes (LAMP: Lee et al., 2021).
                energy = self.scores[order] ** 2
                self.harm[order] = energy / np.maximum(np.cumsum(energy), np.finfo(float).tiny)
                self.across[order] = self.harm[order] * group.size
                self.harm[order] *= max(1, len(group.consumers))  # Each of them misses it.
            else:
                self.across[order] = harm[order] / group.unit_width
        self.across = rounded(self.across if across is None else across)
        self.measured = harm is not None

    def mask(self, counts: Mapping[Group, int]) -> Array:
        """Keep the best `counts[group]` units. Groups that are left out stay whole."""
        keep = self.analysis.coupling.keep_all()
        for group, count in counts.items():
            keep[self.order[group][max(count, self.least[group]) :]] = False
        return keep


def rounded(scores: Array) -> Array:
    mantissa, exponent = np.frexp(scores)
    result: Array = np.ldexp(np.round(mantissa * 2**SIGNIFICANT_BITS), exponent - SIGNIFICANT_BITS)
    return result


def _last_of_their_axes(analysis: Analysis, scores: Array) -> Array:
    """The best unit of each axis that holds only part of a group, and so could be emptied."""
    protected = np.zeros(len(scores), bool)
    group_of = np.zeros(len(scores), np.int64)
    sizes = np.array([group.size for group in analysis.groups])
    for index, group in enumerate(analysis.groups):
        group_of[group.units] = index
    for axis in analysis.coupling.distinct_axes():
        units = axis if (axis[1:] > axis[:-1]).all() else np.unique(axis)
        groups, counts = np.unique(group_of[units], return_counts=True)
        if units[0] != FIXED and (counts < sizes[groups]).all():
            protected[units[np.argmax(scores[units])]] = True
    return protected
