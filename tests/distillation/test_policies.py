import math
from types import SimpleNamespace

import pytest

from planc.distillation.objectives import order_candidates
from planc.distillation.policies import Cut, TimeBudget, Train, choose_within_costs, choose_within_loss
from planc.distillation.stage import Candidate, Stage
from planc.passes.distill.schedule import Schedule, TrainingState

TIME = TimeBudget(remaining=800, per_stage=100, cut_overhead=10)


def create_candidate(latency, proxy_loss):
    return Candidate(None, SimpleNamespace(proxy_loss=proxy_loss), {"latency": latency}, None)


def create_stage(proxy_loss, *, latency=0.5, ratio=0.6, parent_index=None, round_count=1, improvement=2):
    training = TrainingState(None, proxy_loss, 1000, 100, improvement=improvement)
    candidates = (create_candidate(latency, proxy_loss),) if proxy_loss < math.inf else ()
    return Stage(None, training, parent_index, ratio, {}, round_count, candidates, has_failed=not candidates)


def get_risk(candidate):
    return candidate.proxy_loss


def choose(*stages, time=TIME):
    return choose_within_loss(stages, time, get_risk=get_risk, untrained_ratio=1)


def test_more_slack_gives_a_deeper_cut():
    deep, mild = choose(create_stage(0.2)), choose(create_stage(0.75))
    assert (deep.parent_index, mild.parent_index) == (0, 0)
    assert deep.ratios["latency"] < mild.ratios["latency"] < 1


def test_a_stage_near_the_limit_is_cut_only_once_another_has_a_margin():
    assert isinstance(choose(create_stage(0.95)), Train)
    assert isinstance(choose(create_stage(0.5), create_stage(0.95, parent_index=0)), Cut)


def test_a_stage_just_past_the_limit_trains_on():
    assert isinstance(choose(create_stage(1.2)), Train)


@pytest.mark.parametrize(
    "last",
    [{"proxy_loss": 9}, {"proxy_loss": math.inf}, {"proxy_loss": 1.2, "round_count": 2, "improvement": 1.01}],
    ids=["hopeless", "diverged", "overfitting"],
)
def test_a_stage_that_cannot_pass_gives_way_to_a_milder_cut_of_its_parent(last):
    action = choose(create_stage(0.5), create_stage(**last, ratio=0.64, parent_index=0))
    assert (action.parent_index, action.ratios["latency"]) == (0, pytest.approx(0.8))


def test_the_last_seconds_go_to_training_and_not_to_a_cut():
    assert choose(create_stage(0.5), time=TimeBudget(40, 100, 10)) == Train(0, 40)


def test_a_budget_is_reached_in_equal_ratios_or_at_once_when_time_is_short():
    limits = {"latency": 0.25}
    assert choose_within_costs([], TIME, limits).ratios["latency"] == pytest.approx(0.5, abs=0.01)
    assert choose_within_costs([], TimeBudget(150, 100, 10), limits).ratios["latency"] < 0.25
    assert isinstance(choose_within_costs([create_stage(1, latency=0.26)], TIME, limits), Cut)
    assert choose_within_costs([create_stage(1, latency=0.24)], TIME, limits) == Train(0, TIME.remaining)


def test_the_test_sequence_runs_from_mild_to_fast_without_dominated_candidates():
    pairs = [(0.9, 0.1), (0.6, 0.2), (0.5, 0.4), (0.45, 0.9), (0.4, 0.8), (0.3, 1.5), (0.2, math.inf)]
    sequence = order_candidates([create_candidate(*pair) for pair in pairs], 0.7, get_risk, safe_risk=0.5)
    assert [candidate.latency for candidate in sequence] == [0.5, 0.4, 0.3]


def test_a_resumed_schedule_continues_its_progress():
    rest = Schedule(100, 50).advance(40, 5)
    assert (rest.max_steps, rest.seconds) == pytest.approx((60, 30))
    assert [rest.compute_progress(steps, 0) for steps in (0, 30, 60)] == pytest.approx([0.4, 0.7, 1])
