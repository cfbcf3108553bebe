"""The `global` allocation: one threshold over the scores of all groups."""

from math import floor

import numpy as np

from planc.base.notes import note
from planc.coupling.analysis import Analysis
from planc.formats.plan import exact
from planc.passes.channels.allocation.alignment import nearest_allowed
from planc.passes.channels.allocation.ratios import Counts
from planc.passes.channels.criteria.ranking import Ranking
from planc.passes.context import Context


def global_counts(
    context: Context, analysis: Analysis, ranking: Ranking, ratio: float, decided: Counts
) -> tuple[Counts, float | None]:
    """The counts; and the threshold, where that is a |γ|."""
    threshold = None
    groups = [
        group for group in analysis.groups if group not in decided and not np.isnan(ranking.across[group.units]).any()
    ]
    if not groups:
        return decided, None
    sizes = [group.size for group in groups]
    scores = np.concatenate([ranking.across[ranking.order[group]] for group in groups])
    owner = np.repeat(np.arange(len(groups)), sizes)
    channels = np.repeat([group.unit_width for group in groups], sizes)
    total = int(channels.sum())
    # The best unit of each group is never a candidate, so no layer empties. Ties take a like share from each group.
    place = np.concatenate([np.arange(size) / size for size in sizes])
    candidates = np.lexsort((-place, scores))
    candidates = candidates[place[candidates] > 0]
    removed = candidates[np.cumsum(channels[candidates]) <= total - floor(total * (1 - exact(ratio)))]
    if context.criterion == "bn_scale":
        threshold = float(scores[removed].max(initial=0))
        ceiling = min(ranking.across[group.units].max() for group in groups)
        limit = channels[scores < ceiling].sum() / total
        beyond = " Past it, each layer still keeps its strongest channel." if ratio > limit else ""
        note(
            f"The global threshold is |γ| = {threshold:.4g}. Its limit is {ceiling:.4g}, the smallest of the"
            f" layers' largest scales, which allows a ratio of at most {floor(limit * 1000) / 1000:g}.{beyond}"
        )
    lost = np.bincount(owner[removed], minlength=len(groups)).tolist()
    return decided | {
        group: nearest_allowed(group, group.size - count, context.plan.align)
        for group, count in zip(groups, lost, strict=True)
    }, threshold
