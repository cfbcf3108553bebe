import pytest

from planc.formats.sweep import Roles
from planc.sweep.analysis import Study
from planc.sweep.grid import Point
from planc.sweep.results import Trial, policies
from planc.sweep.tables import analyses


def trials(method, shape, validation, *tests, contender=None):
    settings = {"allocation.gpr": "0.5"} | ({} if contender else {"criterion": method, "allocation.pd": shape})
    return [
        Trial(
            Point(settings, seed, {}, contender, "0.5"),
            scores={"pruned": {"validation": {"accuracy": validation / 100}, "test": {"accuracy": test / 100}}},
        )
        for seed, test in enumerate(tests)
    ]


def study(*groups):
    return Study(policies([trial for group in groups for trial in group], "accuracy"), Roles(), ["pruned"])


GRID = (
    trials("weight", "PD1", 90, 79, 80, 81),
    trials("weight", "PD2", 85, 80, 81, 82),
    trials("random", "PD1", 70, 69, 70, 71),
    trials("random", "PD2", 60, 59, 60, 61),
)


def test_the_three_analyses():
    pairs, distributions, methods = (table.rows for table in analyses(study(*GRID)))

    # Validation chooses weight PD1, although PD2 is ahead on the test split.
    assert pairs[0][:6] == ("0.5", "weight PD1", "random PD2", *map(pytest.approx, (80, 60, 21)))
    assert [(row[1], round(row[3]), row[5]) for row in distributions] == [("weight", 1, "no"), ("random", 10, "yes")]
    assert [(row[1], row[2], round(row[3])) for row in methods] == [("PD1", "weight", 10), ("PD2", "weight", 21)]


def test_noise_of_two_policies_is_the_t_tests_margin():
    weight, _ = study(*GRID).spreads("pruned", "allocation.pd")

    assert weight.noise == pytest.approx(2.776 * (2 / 3) ** 0.5, abs=1e-3)


def test_one_seed_claims_nothing():
    [pairs, _] = analyses(study(trials("weight", "PD1", 90, 90), trials("random", "PD1", 10, 10)))

    assert pairs.rows[0][-2:] == (None, "unknown")


def test_a_contender_can_win_but_stays_out_of_the_spreads():
    found = study(*GRID, trials("", "", 95, 99, contender="own"))

    assert found.winners()["0.5"].point.contender == "own"
    assert found.pairs("pruned")[0].spread == pytest.approx(21)
