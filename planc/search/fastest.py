"""`fastest`: the least latency whose drop is within `max_drop`, with the plan's confidence."""

import math
from collections.abc import Iterator

from planc.base.deadline import DeadlineExceeded
from planc.base.errors import CheckError
from planc.base.status import update_status
from planc.passes.context import Context
from planc.search.acceptance import Selection, Verdict, compute_required_samples, select_candidate
from planc.search.config import CONFIG
from planc.search.session import SearchResult, SearchSession
from planc.search.space import PRECISION, Observations
from planc.search.strategy import create_fastest_goals
from planc.search.surrogate import compute_max_proxy_loss
from planc.search.trials import Trial
from planc.techniques.option import MIN_SAVING

UNCUT = "so the result computes what the original does"


def search_fastest(context: Context) -> Iterator[SearchResult]:
    """Yield the confirmed results from the fastest to the mildest. The next is only for a result that fails later."""
    max_drop, confidence = context.plan.drop_limit, context.plan.confidence
    sample_count = context.splits.test.group_count if context.splits else 0

    def get_max_loss(observations: Observations) -> float:
        return compute_max_proxy_loss(observations, max_drop, confidence, sample_count)

    def test(trial: Trial) -> Verdict | None:
        if (verdict := session.test(trial, max_drop)) and verdict.passed:
            session.builder.pin(trial.config)
            update_status(best=f"{1 / trial.latency:.2f}× confirmed")
        return verdict

    objective = f"fastest {max_drop} {confidence}"
    session = SearchSession(context, objective, "latency", lambda observations: (get_max_loss(observations),) * 2)
    mildest = session.mildest, session.test_mildest()
    if max_drop is not None and (mildest[1].agreement.worst.drop or 0) > max_drop:
        fix = 'Nothing was written. Ask for less in "branches" and "layers", or raise "max_drop".'
        raise CheckError(f"{context.request.place}: max_drop", f"is {max_drop:g}. {mildest[1].agreement.text()}", fix)
    goals = create_fastest_goals(get_max_loss, is_thorough=session.max_builds > 2) * context.has_enough_to_search
    selection = select_candidate(session.propose_candidates(goals, session.mildest.latency), test)
    if isinstance(selection.interruption, KeyboardInterrupt) and not selection.accepted:
        raise selection.interruption
    session.interruption = selection.interruption
    baseline = None if selection.interruption else session.measure_baseline()
    confirmed = [mildest, *selection.accepted]
    tested = [*confirmed, *filter(None, [selection.rejected])]
    points = [session.create_point(f"trial{index}" if index else "float", *each) for index, each in enumerate(tested)]
    notes, config = list(_explain_result(session, selection, sample_count)), confirmed[-1][0].config
    could_cut = context.plan.means != {"int8"} and context.has_enough_to_search and not selection.interruption
    if could_cut and context.plan.recover != "distill" and not any(config.key[:PRECISION]):
        notes.append('No channel, block or pixel could go without training. With "recover": "distill", they may.')
    for index in reversed(range(len(confirmed))):
        record = session.create_record(points, points[index].name, baseline)
        yield session.create_result(*confirmed[index], record, notes)


def _explain_result(session: SearchSession, selection: Selection[Trial], sample_count: int) -> Iterator[str]:
    context, trials = session.context, session.fit_surrogate().trials.values()
    max_drop, confidence = context.plan.drop_limit, context.plan.confidence
    if selection.interruption:
        cause = "The time limit ended" if isinstance(selection.interruption, DeadlineExceeded) else "Ctrl-C ended"
        outcome = "with the best model so far" if selection.accepted else f"before any cut was confirmed, {UNCUT}"
        yield f"{cause} the search {outcome}." + " Run it again to resume." * bool(context.cache.directory)
        return
    least_latency = min(each.latency for each in trials)
    if context.has_enough_to_search and least_latency >= (1 - MIN_SAVING) * session.mildest.latency:
        yield f"No cut was both faster and expected to stay within max_drop, {UNCUT}."
        return
    if not selection.accepted:
        yield f"No faster model was confirmed within max_drop at confidence={confidence:g}, {UNCUT}."
    if not (max_drop and sample_count):
        return
    rejected = selection.rejected
    required = rejected and compute_required_samples(rejected[1].assessment.estimates, max_drop, confidence)
    if rejected and required and sample_count < required <= 100 * sample_count:
        gain = f"About {required / sample_count:.1f} times the samples would confirm {1 / rejected[0].latency:.2f}×"
        yield f"{gain}: it needs {required:,} independent test samples; got {sample_count:,}."
    elif not selection.accepted and sample_count < (required := math.ceil(CONFIG.samples_per_drop / max_drop)):
        yield f"max_drop={max_drop:g} needs about {required:,} independent test samples; got {sample_count:,}."
