"""Allocations: how many units each group keeps."""

from planc.coupling.analysis import Analysis
from planc.formats.plan import Budget, Distribution, Global, Uniform
from planc.passes.channels.allocation.ratios import Counts, layer_counts, uniform_counts
from planc.passes.channels.allocation.threshold import global_counts
from planc.passes.channels.criteria.ranking import Ranking
from planc.passes.context import Context


def planned_counts(context: Context, analysis: Analysis) -> Counts | None:
    """The counts, if they follow from the plan without any scores."""
    match context.plan.allocation:
        case None:
            return layer_counts(context, analysis)
        case Uniform(ratio=ratio):
            return uniform_counts(context, analysis, ratio, layer_counts(context, analysis))
        case Distribution() as distribution:
            from planc.passes.channels.allocation.distribution import distribution_counts

            return distribution_counts(context, analysis, distribution, layer_counts(context, analysis))
    return None


def ranked_counts(context: Context, analysis: Analysis, ranking: Ranking) -> tuple[Counts, float | None]:
    """The counts of an allocation that weighs groups against each other, and its threshold if it has one."""
    allocation = context.plan.allocation
    if isinstance(allocation, Global):
        return global_counts(context, analysis, ranking, allocation.ratio, layer_counts(context, analysis))
    assert isinstance(allocation, Budget)
    from planc.passes.channels.allocation.budget import budget_counts

    return budget_counts(context, analysis, ranking, allocation, layer_counts(context, analysis)), None
