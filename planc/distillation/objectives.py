"""`fastest`, `frontier` and budgets with distillation. The search without training runs first, as the fallback."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from planc.base.deadline import suspend_deadline
from planc.base.failures import call_or_log
from planc.base.notes import note
from planc.base.status import update_status
from planc.distillation.chain import Chain
from planc.distillation.config import CONFIG
from planc.distillation.policies import choose_within_costs, choose_within_loss
from planc.distillation.proposals import estimate_uncut_latency
from planc.distillation.stage import Candidate, Stage
from planc.formats.plan import Budget
from planc.formats.search import Point, Search
from planc.passes import int8
from planc.passes.channels.allocation.budget import compute_limits
from planc.passes.context import CompilationState, Context
from planc.passes.distill import rounding
from planc.passes.distill.config import CONFIG as TRAINING_CONFIG
from planc.passes.distill.rounds import get_available_seconds, get_trainer, measure_loss
from planc.passes.pipeline import run
from planc.search.acceptance import Selection, Verdict, run_test, select_candidate
from planc.search.config import CONFIG as SEARCH_CONFIG
from planc.search.session import SearchResult, SearchSession
from planc.search.space import CandidateConfig
from planc.search.surrogate import compute_max_proxy_loss
from planc.search.trials import Trial
from planc.techniques.option import MIN_SAVING

EXPECTED_TEST_SAMPLES, EXPECTED_TEST_COUNT = 4000, 3
"""For the time that is kept for the acceptance tests."""


def extend_results(context: Context, results: Iterator[SearchResult]) -> Iterator[SearchResult]:
    """Yield the chain's results, from the best to the worst, and then `results`, which had no training."""
    untrained, allocation = next(results), context.plan.allocation
    if _can_distill(untrained.session):
        if isinstance(allocation, Budget):
            yield from _distill_budget(untrained, allocation)
        else:
            yield from _distill_fastest(untrained)
    yield untrained
    yield from results


def _can_distill(session: SearchSession) -> bool:
    context = session.context
    if session.interruption or not context.has_enough_to_search:
        return False
    return get_trainer(context) is not None


def _distill_fastest(untrained: SearchResult) -> Iterator[SearchResult]:
    session, record = untrained.session, untrained.record
    assert record is not None
    latency = next(1 / point.speedup for point in record.points if point.name == record.chosen)
    selection = _grow_and_test(session, session.context.plan.drop_limit, latency, session.context.plan.drop_limit)
    tested = [*selection.accepted, *filter(None, [selection.rejected])]
    points = [_create_point(session, f"distilled{number}", *each) for number, each in enumerate(tested, 1)]
    record = record.model_copy(update={"points": [*record.points, *points]})
    if selection.rejected:
        agreement, bound = selection.rejected[1].agreement, selection.rejected[1].upper_bound
        figures = f"{points[-1].speedup:.2f}× missed max_drop, with a drop of at most {agreement.format_drop(bound)}"
        note(f"A distilled model of {figures}. More samples or a longer --time-limit may confirm it.")
    elif not selection.accepted:
        note("Distillation confirmed no faster model. A longer --time-limit may.")
    for point, (candidate, verdict) in reversed(list(zip(points, selection.accepted, strict=False))):
        chosen = record.model_copy(update={"chosen": point.name})
        yield SearchResult(_create_state(candidate), verdict, chosen, [], session)
    yield replace(untrained, record=record)


def extend_frontier(results: dict[str, SearchResult], record: Search) -> tuple[dict[str, SearchResult], Search]:
    """Add the chain's candidates to a frontier, and remove the points that others then beat."""
    session = next(iter(results.values())).session
    if not _can_distill(session):
        return results, record
    points, results, bound = {point.name: point for point in record.points}, dict(results), 0.0
    mildest = record.points[0]
    latency = min(
        1 / point.speedup
        for point in record.points
        if point is mildest or (point.drop or 0) <= SEARCH_CONFIG.frontier_drops[2]
    )
    for candidate, verdict in _grow_and_test(session, SEARCH_CONFIG.frontier_drops[-3], latency, None).accepted:
        verdict = replace(verdict, upper_bound=(bound := max(bound, verdict.upper_bound)))
        point = _create_point(session, f"x{1 / candidate.latency:05.2f}", candidate, verdict)
        if point.name not in points or (point.drop or 0) < (points[point.name].drop or 0):
            points[point.name], results[point.name] = (
                point,
                SearchResult(_create_state(candidate), verdict, None, [], session),
            )
    kept, least_drop = list[Point](), math.nextafter(SEARCH_CONFIG.max_frontier_drop, 1)
    for point in sorted(points.values(), key=lambda each: -each.speedup):
        if (drop := max(point.drop or 0, 0)) < least_drop or point is mildest:
            kept, least_drop = [point, *kept], drop
    record = record.model_copy(update={"points": kept})
    return {
        each.name: replace(results[each.name], record=record.model_copy(update={"chosen": each.name})) for each in kept
    }, record


def _grow_and_test(
    session: SearchSession, goal_drop: float | None, latency_to_beat: float, max_drop: float | None
) -> Selection[Candidate]:
    """Grow the chain until its drop is about `goal_drop`, and test its candidates against `max_drop`."""
    context, builder = session.context, session.builder
    assert context.splits is not None
    test_size, observations = context.splits.test.group_count, session.fit_surrogate().observations

    def get_max_loss(stages: Sequence[Stage], is_quantized: bool = False) -> float:
        """Rounding and training errors of equal proxy loss cause unequal drops, so each precision has its own limit."""
        alike = [each for stage in stages for each in stage.candidates if bool(each.choices.int8) == is_quantized]
        pooled = [each.observation for each in alike if each.observation] or observations
        if goal_drop is None:
            return math.inf
        return compute_max_proxy_loss(pooled, goal_drop, context.plan.confidence, test_size)

    def get_risk(candidate: Candidate) -> float:
        max_loss = get_max_loss(chain.stages, bool(candidate.choices.int8))
        return candidate.proxy_loss / max(min(max_loss, 1e30), 1e-30)

    def test_candidate(candidate: Candidate) -> Verdict | None:
        update_status("testing a distilled candidate")
        assess = partial(context.evaluators.test.assess_incrementally, candidate.training.model.graph)
        arguments = assess, len(context.evaluators.test), max_drop, context.plan.confidence, builder.flops
        return call_or_log("a tested candidate", partial(run_test, *arguments))

    chain = Chain(builder, f"{goal_drop} {context.plan.confidence}", "latency", get_max_loss)
    untrained_ratio = min(latency_to_beat / session.mildest.latency / estimate_uncut_latency(builder), 1)
    sample_seconds = (
        builder.original_milliseconds / 1000 * (1 + EXPECTED_TEST_COUNT * latency_to_beat * CONFIG.first_ratio)
    )
    test_seconds = 2 * sample_seconds * min(len(context.splits.test), EXPECTED_TEST_SAMPLES) + 1
    seconds = get_available_seconds()
    chain.grow(
        lambda stages, time: choose_within_loss(stages, time, get_risk, untrained_ratio),
        seconds - min(test_seconds, CONFIG.max_test_fraction * seconds),
    )
    _explain_interruption(context, chain)
    safe_risk = 0 if max_drop is None else CONFIG.safe_risk**3
    return select_candidate(order_candidates(chain.candidates, latency_to_beat, get_risk, safe_risk), test_candidate)


def order_candidates(
    candidates: Sequence[Candidate], latency_to_beat: float, get_risk: Callable[[Candidate], float], safe_risk: float
) -> list[Candidate]:
    """Return the test sequence, from mild to fast. It starts at the fastest candidate within `safe_risk`."""
    sequence: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda each: each.latency):
        is_milder = not sequence or CONFIG.min_loss_ratio * get_risk(candidate) < get_risk(sequence[0])
        is_faster = candidate.latency < (1 - MIN_SAVING) * latency_to_beat
        if is_milder and is_faster and math.isfinite(candidate.proxy_loss):
            sequence.insert(0, candidate)
            if get_risk(candidate) <= safe_risk:
                break
    return sequence


def _distill_budget(untrained: SearchResult, budget: Budget) -> Iterator[SearchResult]:
    session, context = untrained.session, untrained.session.context
    limits = compute_limits(context, budget, lambda: session.builder.original_milliseconds)
    untrained_loss = measure_loss(context, untrained.state.model)
    cost = next(name for name in ("latency", "flops", "params") if name in limits)
    quantizes_later = "int8" in context.plan.means and cost != "latency"
    chain = Chain(
        session.builder,
        repr(budget),
        cost,
        lambda stages: min([untrained_loss, *(each.training.proxy_loss for each in stages[-1:])]),
    )
    fraction = TRAINING_CONFIG.float_time_fraction if quantizes_later else 1
    chain.grow(partial(choose_within_costs, limits=limits), fraction * get_available_seconds())
    _explain_interruption(context, chain)
    within = [each for each in chain.candidates if all(each.costs[name] <= limit for name, limit in limits.items())]
    better = sorted((each for each in within if each.proxy_loss < untrained_loss), key=lambda each: each.proxy_loss)
    if not better:
        note("Distillation found no better model within the budget. A longer --time-limit may.")
    for candidate in better:
        state = _create_state(candidate)
        if quantizes_later:
            with suspend_deadline():
                state = run(context, state, None, [int8])
            state = state if chain.was_interrupted else run(context, state, None, [rounding])
        yield SearchResult(state, None, None, [], session)


def _explain_interruption(context: Context, chain: Chain) -> None:
    if chain.was_interrupted:
        note("Ctrl-C ended distillation early." + " Run it again to resume." * bool(context.cache.directory))


def _create_state(candidate: Candidate) -> CompilationState:
    """The driver takes the channels and the proofs from the lock's preview."""
    return CompilationState(candidate.training.model, candidate.choices)


def _create_point(session: SearchSession, name: str, candidate: Candidate, verdict: Verdict) -> Point:
    trial = Trial(CandidateConfig(), latency=candidate.latency, cuts="; ".join(candidate.choices.cuts()))
    return session.create_point(name, trial, verdict)
