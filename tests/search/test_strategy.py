"""The surrogate and the loop, on a synthetic space."""

from dataclasses import replace
from math import prod

import numpy as np
import pytest

from planc.search.space import POSITIONS, CandidateConfig, DropObservation, Sensitivities, find_masked_argmin
from planc.search.strategy import create_budget_goals, create_fastest_goals, propose_candidates
from planc.search.surrogate import compute_max_proxy_loss, estimate_proxy_loss, fit_surrogate
from planc.search.trials import Trial
from planc.techniques.option import Option


def create_axis(name, steps, loss):
    ratios = 0.9 ** np.arange(1, steps)
    return (Option(), *(Option(f"{name}{i}", None, loss * i**2, ratio, ratio) for i, ratio in enumerate(ratios, 1)))


SPACE = Sensitivities(
    (create_axis("s", 8, 0.02), (Option(),), create_axis("p", 6, 0.01), (Option(), Option("int8", None, 0.01, 0.5)))
)


def measure(config):
    """Structures lose twice what their probes said."""
    loss = sum(option.proxy_loss for option in config) + config.structure.proxy_loss
    return Trial(config, loss, *(prod(getattr(option, name) for option in config) for name in ("latency", "flops")))


def propose(goals, max_builds=5, cost_to_beat=1.0, get_trial=measure):
    trials = [measure(SPACE.mildest)]
    return list(propose_candidates(goals, lambda _: SPACE, get_trial, trials, max_builds, cost_to_beat)), trials


def test_the_argmin_is_taken_within_the_mask():
    values = np.array([[3.0, 1], [2, np.inf]])
    assert find_masked_argmin(values, values > 1) == (1, 0)
    assert find_masked_argmin(values, values > 3) is None


def test_configs_are_equal_by_their_keys():
    assert {CandidateConfig(Option("a", 1, 0.1))} == {CandidateConfig(Option("a", 2, 0.2))}


def test_without_trials_losses_add_and_costs_multiply():
    predictions = fit_surrogate(SPACE, []).predictions
    assert predictions["proxy_loss"][2, 0, 1, 1] == pytest.approx(0.08 + 0.01 + 0.01)
    assert predictions["latency"][2, 0, 1, 1] == pytest.approx(0.81 * 0.9 * 0.5)


def test_a_trial_corrects_its_own_axis_and_not_the_others():
    trial = measure(CandidateConfig(SPACE.options[0][3]))
    losses = fit_surrogate(SPACE, [trial]).predictions["proxy_loss"]
    assert losses[3, 0, 0, 0] == trial.proxy_loss
    assert losses[4, 0, 0, 0] == pytest.approx(2 * 0.32, rel=0.1)
    assert losses[0, 0, 2, 0] == pytest.approx(0.04)


def test_a_failed_trial_excludes_only_its_suspects():
    failed = Trial(CandidateConfig(positions=SPACE.options[POSITIONS][2]), failed_axes=(POSITIONS,))
    is_excluded = np.isinf(fit_surrogate(SPACE, [failed]).predictions["proxy_loss"])
    assert is_excluded[:, :, 2].all()
    assert is_excluded.mean() == pytest.approx(1 / 6)


def test_a_trial_of_an_earlier_search_adds_its_options():
    trial = Trial(CandidateConfig(Option("earlier", None, 0.1, 0.7)), 0.2, 0.6)
    surrogate = fit_surrogate(SPACE, [trial])
    assert [surrogate.get_config(index) for index in surrogate.trials] == [trial.config]


@pytest.mark.parametrize("power", [1, 0.5])
def test_the_drop_is_fitted_as_a_power_of_the_proxy_loss(power):
    observations = [DropObservation(loss, 0.1 * loss**power, 0, 100) for loss in (0.01, 0.1, 1)]
    assert estimate_proxy_loss(observations, 0.02) == pytest.approx(0.2 ** (1 / power))


def test_more_samples_and_less_confidence_allow_more_proxy_loss():
    observations = [DropObservation(0.4, 0.04, 0.014, 100)]
    few, many, median = (
        compute_max_proxy_loss(observations, 0.02, *each) for each in ((0.9, 100), (0.9, 9000), (0.5, 9))
    )
    # A drop d on n samples has the variance 0.49 d / n, and the proxy loss 10 d.
    assert [few, many, median] == pytest.approx([0.1071, 0.1871, 0.2], abs=1e-3)


def test_candidates_get_faster_and_come_close_to_the_optimum():
    candidates, _ = propose(create_fastest_goals(lambda _: 0.3, is_thorough=True))
    latencies = [trial.latency for trial in candidates]
    assert latencies == sorted(set(latencies), reverse=True)
    everything = [measure(fit_surrogate(SPACE, []).get_config(index)) for index in np.ndindex(8, 1, 6, 2)]
    found, best = (
        min(each.latency for each in trials if each.proxy_loss <= 0.3) for trials in (candidates, everything)
    )
    assert found <= best / 0.9 + 1e-9


def test_int8_heads_the_sequence_even_after_an_earlier_search():
    earlier = measure(CandidateConfig(SPACE.options[0][2], precision=SPACE.options[3][1]))
    goals, trials = create_fastest_goals(lambda _: 0.3, is_thorough=True), [measure(SPACE.mildest), earlier]
    assert next(propose_candidates(goals, lambda _: SPACE, measure, trials, 1, 1.0)).config.key == ("", "", "", "int8")


def test_refits_are_rationed():
    _, trials = propose(create_fastest_goals(lambda _: 0.3, is_thorough=True), max_builds=1)
    assert len({trial.config.structure for trial in trials}) == 2


def test_a_budget_gets_the_least_loss_within_its_limits():
    [best], _ = propose(create_budget_goals({"flops": 0.66}), cost_to_beat=np.inf)
    assert best.config.key == ("s1", "", "p3", "")
    assert propose(create_budget_goals({"flops": 0.01}), cost_to_beat=np.inf)[0] == []


def test_failures_end_neither_a_goal_nor_the_loop():
    def fail_on_int8(config):
        return replace(measure(config), failed_axes=(3,)) if config.precision.key else measure(config)

    candidates, _ = propose(create_fastest_goals(lambda _: 0.3, is_thorough=True), get_trial=fail_on_int8)
    assert candidates
    assert not any(trial.config.precision.key for trial in candidates)
