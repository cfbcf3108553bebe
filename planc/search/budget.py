"""A budget that several techniques may meet: the least proxy loss within every limit."""

import math
from dataclasses import replace

from planc.base.deadline import DeadlineExceeded
from planc.base.notes import note
from planc.base.text import quantity, share
from planc.formats.plan import Budget
from planc.measure.counts import count
from planc.passes import int8
from planc.passes.channels.allocation.budget import compute_limits
from planc.passes.channels.allocation.descent import unreachable
from planc.passes.context import Context
from planc.passes.pipeline import run
from planc.search.session import SearchResult, SearchSession
from planc.search.space import Observations
from planc.search.strategy import create_budget_goals
from planc.search.surrogate import estimate_proxy_loss


def search_budget(context: Context, budget: Budget) -> SearchResult:
    def get_loss_range(observations: Observations) -> tuple[float, float]:
        """The budget must be met whatever it costs, so no cut is too deep to probe."""
        return estimate_proxy_loss(observations, min(context.plan.drop_limit or 1, 0.02)), math.inf

    cost = "latency" if budget.max_latency else "flops" if budget.max_flops else "params"
    session = SearchSession(context, repr(budget), cost, get_loss_range)

    def format_cost(name: str, ratio: float) -> str:
        if name == "latency":
            return f"a latency of {ratio * session.builder.original_milliseconds:.3g} ms, {ratio:.1%} of the original"
        total = getattr(count(context.original).totals, name)
        return f"{quantity(ratio * total)}, {share(ratio * total, total)} of the original"

    limits = compute_limits(context, budget, lambda: session.builder.original_milliseconds)
    try:
        best = next(session.propose_candidates(create_budget_goals(limits), math.inf), None)
    except (DeadlineExceeded, KeyboardInterrupt) as interruption:
        session.interruption = interruption
        trials = session.fit_surrogate().trials.values()
        within = (each for each in trials if all(getattr(each, name) <= limit for name, limit in limits.items()))
        if (best := min(within, key=lambda trial: trial.proxy_loss, default=None)) is None:
            raise
    if best is None:
        smallest = {name: float(session.fit_surrogate().predictions[name].min()) for name in limits}
        name = max(limits, key=lambda name: smallest[name] / limits[name])
        raise unreachable(context, f"max_{name}", format_cost(name, smallest[name]))
    if session.builder.profile and budget.max_latency:
        note(f"By the profile, the result has {format_cost('latency', best.latency)}.")
    result = session.create_result(best, None, None)
    # int8 changes no count, so without a limit on latency it is not part of the search, and decides for itself.
    return result if budget.max_latency else replace(result, state=run(context, result.state, None, [int8]))
