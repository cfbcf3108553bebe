"""The frontier: the candidates that no other beats in both latency and drop."""

import math
from dataclasses import replace

from planc.base.errors import InputError
from planc.base.notes import note
from planc.base.status import update_status
from planc.formats.search import Search
from planc.passes.context import Context
from planc.search.acceptance import Verdict, select_candidate
from planc.search.config import CONFIG
from planc.search.session import SearchResult, SearchSession
from planc.search.space import Observations
from planc.search.strategy import create_frontier_goals
from planc.search.surrogate import estimate_proxy_loss
from planc.search.trials import Trial


def search_frontier(context: Context) -> tuple[dict[str, SearchResult], Search]:
    """Return the points by name, from the slowest to the fastest. Trials of earlier searches are candidates too."""
    if not context.has_enough_to_search:
        raise InputError(context.request.place, "has too few samples for a frontier", "Pass a few hundred.")

    def get_loss_range(observations: Observations) -> tuple[float, float]:
        drops = CONFIG.frontier_drops
        return estimate_proxy_loss(observations, drops[2]), estimate_proxy_loss(observations, drops[-3])

    def test(trial: Trial) -> Verdict | None:
        update_status(best=f"{1 / trial.latency:.2f}×")
        return session.test(trial, None)

    session = SearchSession(context, "frontier", "latency", get_loss_range)
    mildest = session.mildest, session.test_mildest()
    proposed = select_candidate(session.propose_candidates(create_frontier_goals(), mildest[0].latency, effort=2), test)
    if isinstance(proposed.interruption, KeyboardInterrupt) and not proposed.accepted:
        raise proposed.interruption
    session.interruption = proposed.interruption
    configs = {trial.config for trial, _ in proposed.accepted}
    earlier = [] if proposed.interruption else [t for t in session.list_earlier_winners() if t.config not in configs]
    tested = sorted([*proposed.accepted, *select_candidate(earlier, test).accepted], key=lambda each: -each[0].latency)
    # Removing dominated points selects on the test split, so each bound also covers all slower points.
    bound, bounded = 0.0, []
    for trial, verdict in tested:
        bound = max(bound, verdict.upper_bound)
        bounded.append((trial, replace(verdict, upper_bound=bound)))
    kept, least_drop = dict[str, tuple[Trial, Verdict]](), math.nextafter(CONFIG.max_frontier_drop, 1)
    for trial, verdict in reversed(bounded):
        if (drop := max(verdict.agreement.worst.drop or 0, 0)) < least_drop and trial.latency < mildest[0].latency:
            kept.setdefault(f"x{1 / trial.latency:05.2f}", (trial, verdict))
            least_drop = drop
    kept = dict(reversed((kept | {f"x{1 / mildest[0].latency:05.2f}": mildest}).items()))
    points = [session.create_point(name, *each) for name, each in kept.items()]
    record = session.create_record(points, None, None if proposed.interruption else session.measure_baseline())
    if proposed.interruption:
        note("The search was ended early, so faster points are missing. Run it again to resume.")
    results = {
        name: session.create_result(trial, verdict, record.model_copy(update={"chosen": name}))
        for name, (trial, verdict) in kept.items()
    }
    return results, record
