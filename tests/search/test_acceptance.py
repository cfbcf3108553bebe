import numpy as np
import pytest

from planc.base.deadline import DeadlineExceeded
from planc.measure.agreement import Assessment
from planc.measure.estimate import Estimate
from planc.search.acceptance import Verdict, compute_required_samples, compute_upper_bound, run_test, select_candidate


def create_assess(losses, looks=None):
    def assess(sample_counts):
        for count in sample_counts:
            if looks is not None:
                looks.append(count)
            estimate = Estimate(losses[:count].mean(), losses[:count].std() / count**0.5, group_count=count)
            yield Assessment(estimate.to_agreement(count), 0, (estimate,))

    return assess


def test_the_bound_is_that_of_the_worst_score_and_covers_the_bias():
    scores = [Estimate(0.01, 0.001, group_count=10**6), Estimate(0.005, 0.003, 0.004, group_count=10**6)]
    assert compute_upper_bound(scores, 0.9) == pytest.approx(0.005 + 1.2816 * 0.005, rel=1e-4)
    assert compute_upper_bound(scores, 0.5) == pytest.approx(0.01)
    assert compute_upper_bound([], 0.9) == np.inf


def test_the_required_samples_grow_with_the_square_of_the_shortfall():
    estimate = Estimate(0.01, 0.02 / 1.2816, group_count=100)
    assert compute_required_samples([estimate], 0.02, 0.9) == pytest.approx(400, abs=1)
    assert compute_required_samples([estimate, Estimate(0.03, 0.001, group_count=100)], 0.02, 0.9) is None


@pytest.mark.parametrize(
    ("mean", "passed", "last_look"),
    [(0.5, False, 64), (0.0, True, 1000), (0.0185, True, 20_000), (0.02, False, 20_000)],
)
def test_scoring_stops_once_the_bound_decides(mean, passed, last_look):
    looks, losses = [], mean + np.resize([-0.1, 0.1], 20_000)
    assert run_test(create_assess(losses, looks), len(losses), 0.02, 0.9).passed == passed
    assert looks[-1] == last_look


def test_repeated_looks_keep_the_confidence():
    generator = np.random.default_rng(0)
    passes = [run_test(create_assess(generator.normal(0.0201, 0.1, 8000)), 8000, 0.02, 0.9).passed for _ in range(600)]
    assert 0.04 < np.mean(passes) <= 0.1


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, DeadlineExceeded])
def test_the_sequence_ends_at_the_first_failure_or_interruption(ending):
    def test(name):
        if name == "failing" and ending:
            raise ending
        return None if name == "broken" else Verdict(None, 0, name != "failing")

    candidates = iter(["mild", "broken", "faster", "failing", "fastest"])
    selection = select_candidate(candidates, test)
    assert [name for name, _ in selection.accepted] == ["mild", "faster"]
    assert list(candidates) == ["fastest"]
    assert isinstance(selection.interruption, ending) if ending else selection.rejected[0] == "failing"
