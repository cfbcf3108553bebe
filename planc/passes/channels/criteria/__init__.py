"""Criteria: a score for each unit. Within a group, the lowest scores go first."""

from collections.abc import Mapping

from planc.base.arrays import Array
from planc.coupling.analysis import Analysis
from planc.coupling.groups import Group
from planc.passes.channels.criteria.bn_scale import bn_scale_scores
from planc.passes.channels.criteria.ranking import Ranking
from planc.passes.channels.criteria.weights import filter_scores, magnitude_scores, random_scores
from planc.passes.context import Context


def rank(
    context: Context, analysis: Analysis, counts: Mapping[Group, int] | None, narrowed: Mapping[str, Array | None]
) -> Ranking:
    """`counts` are the units that each group will keep, where the plan alone tells."""
    match context.criterion:
        case "magnitude":
            return Ranking(analysis, magnitude_scores(analysis))
        case "weight":
            return Ranking(analysis, filter_scores(analysis, 2))
        case "l1":
            return Ranking(analysis, filter_scores(analysis, 1))
        case "random":
            return Ranking(analysis, scores := random_scores(analysis, context.plan.seed), across=scores)
        case "bn_scale":
            scores, scales = bn_scale_scores(context, analysis)
            return Ranking(analysis, scores, across=scales)
        case "reconstruction":
            from planc.passes.channels.criteria.reconstruction import reconstruction_ranking

            return reconstruction_ranking(context, analysis, narrowed)
        case "senpis_faster" | "senpis":
            from planc.passes.channels.criteria.senpis import senpis_ranking

            return senpis_ranking(context, analysis, counts)


def measured_ranking(context: Context, analysis: Analysis, narrowed: Mapping[str, Array | None]) -> Ranking:
    """In the order of the plan's criterion. With samples, its harm is measured, whatever the criterion."""
    ranking = rank(context, analysis, None, narrowed)
    if ranking.measured or not context.splits:
        return ranking
    from planc.passes.channels.criteria.reconstruction import reconstruction_ranking

    return reconstruction_ranking(context, analysis, narrowed, ranking)
