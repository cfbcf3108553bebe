"""The `budget` allocation: limits on FLOPs, parameters and latency."""

from collections.abc import Callable

from planc.base.notes import note
from planc.base.text import quantity, share
from planc.coupling.analysis import Analysis
from planc.formats.lock import Totals
from planc.formats.plan import Budget, absolute, exact
from planc.measure.counts import count, require_counted
from planc.measure.widths import CostModel
from planc.passes.channels.allocation.descent import Descent, Limit, unreachable
from planc.passes.channels.allocation.ratios import Counts
from planc.passes.channels.criteria.ranking import Ranking
from planc.passes.context import Context


def budget_counts(context: Context, analysis: Analysis, ranking: Ranking, budget: Budget, decided: Counts) -> Counts:
    original = countable_totals(context, budget)
    if context.splits and not ranking.measured:
        from planc.passes.channels.criteria.reconstruction import reconstruction_ranking

        ranking = reconstruction_ranking(context, analysis, {}, ranking)
    costs = CostModel(analysis.coupling)
    params = costs.params if context.recovery == "none" else costs.params_at_most()
    latency = None
    if budget.max_latency is not None:
        from planc.passes.channels.allocation.latency import LatencyBudget

        latency = LatencyBudget(context, costs, budget)
    descent = Descent(costs, ranking, decided, context.plan.align, timed=latency is not None)
    smallest = costs.widths(ranking.mask(descent.smallest()))
    limits = []
    for name, wish, cost, whole in (
        ("max_flops", budget.max_flops, costs.flops, original.flops),
        ("max_params", budget.max_params, params, original.params),
    ):
        if wish is None:
            continue
        most = float(absolute(wish) if isinstance(wish, str) else exact(wish) * whole)
        if (least := cost(smallest)) > most:
            raise unreachable(context, name, f"{quantity(least)}, {share(least, whole)} of the original")
        if most < whole:
            limits.append(Limit(name, cost, most))
    counts = latency.solve(descent, ranking, limits) if latency else descent.solve(limits)
    if all(kept == group.size for group, kept in counts.items()):
        note("The budget holds with every channel kept.")
    return counts


def compute_limits(context: Context, budget: Budget, get_milliseconds: Callable[[], float]) -> dict[str, float]:
    """Return each limit as a ratio to the original, whose latency `get_milliseconds` returns."""
    from planc.passes.channels.allocation.latency import SAFE

    totals, limits = countable_totals(context, budget), {}
    for name in ("flops", "params"):
        if (limit := getattr(budget, f"max_{name}")) is not None:
            limits[name] = float(absolute(limit) / (getattr(totals, name) or 1)) if isinstance(limit, str) else limit
    if (limit := budget.max_latency) is not None:
        limits["latency"] = SAFE**2 * (float(absolute(limit)) / get_milliseconds() if isinstance(limit, str) else limit)
    return limits


def countable_totals(context: Context, budget: Budget) -> Totals:
    account, place = count(context.original), f"{context.request.place}: allocation"
    if budget.max_flops is not None:
        require_counted(account, "flops", f"{place}.max_flops")
    if budget.max_params is not None:
        require_counted(account, "params", f"{place}.max_params")
    return account.totals
