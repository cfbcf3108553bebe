"""What the fields of a plan mean."""

import numpy as np
import pytest

import planc
from tests.support import build, chain, kept, norm, operand, prune, run, uniform, widths


def plan(**fields):
    return {"version": 1, "align": 1, "recover": "none", **fields}


@pytest.mark.parametrize(
    ("width", "ratio", "left"), [(10, 0.9, 1), (64, 0.3, 44), (100, 0.29, 71), (20, 0.55, 9), (3, 0.99, 1)]
)
def test_kept_is_the_floor_in_exact_arithmetic(width, ratio, left):
    assert widths(prune(chain(width, 4), ratio))["c1"] == left


@pytest.mark.parametrize(
    ("width", "ratio", "align", "left"),
    [
        (64, 0.3, "auto", 48),
        (96, 0.3, "auto", 64),
        (24, 0.3, "auto", 16),
        (16, 0.5, "auto", 8),
        (64, 0.99, "auto", 8),
        (64, 0.3, 8, 40),
        (64, 0.3, 5, 45),
    ],
)
def test_alignment_takes_the_nearest_width(width, ratio, align, left):
    assert widths(prune(chain(width, 4), ratio, align=align))["c1"] == left


def test_layers_override_the_allocation_and_later_entries_win():
    layers = {"c[12]": 0.25, "c2": {"keep": 21}, "c3": 0}
    assert widths(prune(chain(64, 64, 64, 64, 4), layers=layers, align="auto")) == {
        "c1": 48,
        "c2": 21,
        "c3": 64,
        "c4": 32,
        "c5": 4,
    }
    assert widths(prune(chain(64, 64, 4), plan(layers={"c1": 0.25, "c*": 0.5}))) == {"c1": 32, "c2": 32, "c3": 4}


def test_coupled_names_that_disagree_are_an_error():
    body = "a = Conv(x, $wa[8,3,1,1])\nb = Conv(a, $wb[8,8,1,1])\ns = Add(a, b)\ny = Conv(s, $wy[4,8,1,1])"
    model = build("(float[1,3,4,4] x) => (float[1,4,4,4] y)", body)
    with pytest.raises(planc.InputError, match="coupled to 'a'"):
        planc.apply(plan(layers={"a": 0.5, "b": 0.25}), model)
    assert widths(prune(model, plan(layers={"a": 0.5, "b": {"keep": 4}})))["b"] == 4


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"layers": {"c2": 0.5}}, "an output of the model"),
        (uniform(0.05, align=16), '"align": 1'),
        ({"layers": {"c1": {"keep": 99}}}, "at most 32"),
    ],
)
def test_a_plan_that_removes_nothing_says_why(fields, why):
    with pytest.raises(planc.InputError, match=why):
        planc.apply({"version": 1, **fields}, chain(32, 4))


def test_each_criterion_ranks_by_its_own_measure():
    filters = np.zeros((4, 3, 3, 3))
    filters[0, 0, 0, 0], filters[1], filters[2], filters[3] = 3, 0.3, 0.01, 0.02
    columns = np.ones((4, 4, 3, 3)) * np.array([0.01, 0.01, 5, 0.01])[:, None, None]
    model = chain(4, 4, w1=filters, w2=columns)
    best = {name: kept(prune(model, 0.75, criterion=name), "c1") for name in ("weight", "l1", "magnitude")}
    assert best == {"weight": [0], "l1": [1], "magnitude": [2]}


def test_random_follows_its_seed():
    first, again, other = (kept(prune(chain(32, 4), criterion="random", seed=seed), "c1") for seed in (1, 1, 2))
    assert first == again != other


def scaled(first, second):
    body = f"""
        a = Conv(x, $wa[8,3,1,1])
        an = BatchNormalization(a, {norm("a", 8)})
        b = Conv(an, $wb[8,8,1,1])
        bn = BatchNormalization(b, {norm("b", 8)})
        y = Conv(bn, $wy[4,8,1,1])"""
    return build("(float[1,3,4,4] x) => (float[1,4,4,4] y)", body, a_scale=first, b_scale=second)


def test_a_global_threshold_on_scales_empties_no_layer_and_reports_its_limit():
    model = scaled(np.arange(1, 9) * -0.01, np.arange(1, 9) * 1.0)
    result = prune(model, plan(criterion="bn_scale", allocation={"kind": "global", "ratio": 0.75}))
    assert (kept(result, "a"), kept(result, "b")) == ([7], [5, 6, 7])
    assert "at most 0.437" in result.text()


def test_bn_scale_on_a_folded_graph_says_how_to_export():
    with pytest.raises(planc.InputError, match="do_constant_folding=False"):
        planc.apply(uniform(0.5, criterion="bn_scale"), chain(8, 4))


def test_a_global_ranking_compares_like_with_like():
    generator = np.random.default_rng(0)
    model = chain(32, 32, 4, w1=generator.normal(0, 100, (32, 3, 3, 3)), w2=generator.normal(0, 1e-3, (32, 32, 3, 3)))
    found = widths(prune(model, plan(criterion="weight", allocation={"kind": "global", "ratio": 0.5})))
    assert found["c1"] + found["c2"] == 32
    assert min(found["c1"], found["c2"]) >= 12


def test_zeroing_gives_the_outputs_of_removal_and_saves_nothing():
    model = chain(16, 16, 4)
    zeroed, removed = prune(model, mode="zero"), prune(model)
    assert zeroed.after == zeroed.before
    assert np.flatnonzero(operand(zeroed.model, "c1", 1).any(axis=(1, 2, 3))).tolist() == kept(removed, "c1")
    np.testing.assert_allclose(run(zeroed), run(removed), atol=1e-5)


@pytest.mark.parametrize(
    ("limits", "flops", "params"),
    [
        ({"max_flops": 0.5}, 0.5, 1),
        ({"max_params": 0.3}, 1, 0.3),
        ({"max_flops": 0.6, "max_params": "20k"}, 0.6, 20_000 / 78_000),
    ],
)
def test_a_budget_is_met_closely(limits, flops, params):
    result = prune(chain(64, 64, 64, 4), plan(allocation={"kind": "budget", **limits}))
    used = result.after.flops / result.before.flops / flops, result.after.params / result.before.params / params
    assert 0.95 < max(used) <= 1.002


def test_a_budget_is_aligned_and_honours_layers():
    fields = plan(allocation={"kind": "budget", "max_flops": 0.5}, layers={"c1": 0}, align="auto")
    found = widths(prune(chain(64, 64, 64, 4), fields))
    assert found["c1"] == 64
    assert found["c2"] % 8 == found["c3"] % 8 == 0


def test_an_impossible_budget_names_the_smallest_model():
    with pytest.raises(planc.CheckError, match="smallest model has 78, "):
        planc.apply(plan(allocation={"kind": "budget", "max_params": "10"}), chain(64, 64, 4))


@pytest.mark.parametrize("from_scales", [False, True])
def test_the_starter_plan_applies_as_it_is(from_scales):
    model = scaled(np.linspace(0.01, 0.5, 8), np.linspace(0.4, 1, 8))
    starter = planc.init(model, ratio=0.5, from_scales=from_scales)
    assert list(starter.layers) == ["a", "b"]
    found = widths(prune(model, starter))
    assert (found["a"], found["b"]) == ((4, 8) if from_scales else (4, 4))


def test_magnitude_spares_a_weak_filter_that_its_bias_keeps_always_on():
    filters = np.ones((4, 3, 3, 3)) * np.array([0.01, 0.1, 0.1, 0.1])[:, None, None, None]
    assert kept(prune(chain(4, 4, w1=filters, b1=[3, 0, 0, 0], w2=1.0), 0.75), "c1") == [0]


def test_a_whole_number_may_have_a_decimal_point(tmp_path):
    (tmp_path / "plan.json").write_text('{"version": 1.0, "layers": {"c1": {"keep": 6.0}, "c2": 0.0}}')
    assert widths(planc.apply(tmp_path / "plan.json", chain(16, 16, 4))) == {"c1": 6, "c2": 16, "c3": 4}


def test_a_pair_that_lacks_a_value_is_a_clear_error():
    with pytest.raises(planc.InputError, match=r"allocation\.pd\.1: has too few values"):
        planc.apply(
            {"version": 1, "allocation": {"kind": "distribution", "gpr": 0.3, "pd": [[0, 1], [1]]}}, chain(8, 4)
        )
