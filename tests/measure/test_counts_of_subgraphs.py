"""An If costs its costliest branch, a loop its trips, and what is shared counts once."""

import pytest

import planc
from tests.subgraphs import branching, by_rate, calling, looping, nesting, scanning
from tests.support import build, prune, widths

UP, MIX, DOWN = 8 * 32, 32 * 32, 32 * 4


@pytest.mark.parametrize(
    ("model", "macs", "params"),
    [
        (branching(), UP + DOWN, 2 * (UP + DOWN)),
        (branching(other=""), UP + DOWN, UP + DOWN),
        (calling(), 2 * (UP + MIX + DOWN), UP + MIX + DOWN),
        (looping(), 2 * (UP + 3 * 2 * MIX + DOWN), UP + 2 * MIX + DOWN),
        (looping(go_on="Less(i, #5)"), 2 * (UP + 2 * MIX + DOWN), UP + 2 * MIX + DOWN),
        (scanning(), 2 * 5 * (UP + 2 * MIX + DOWN), UP + 2 * MIX + DOWN),
        (nesting(), UP + 6 * 2 * MIX + DOWN, UP + 3 * MIX + DOWN),
    ],
)
def test_layers_in_subgraphs_are_counted(model, macs, params):
    totals = planc.report(model).totals
    assert (totals.macs, totals.params) == (macs, params)


def test_a_branch_for_another_size_costs_what_it_can_run():
    assert planc.report(by_rate(), shapes={"x": (1, 8, 2)}).totals.macs == 2 * UP + 2 * MIX + DOWN


@pytest.mark.parametrize("model", [branching(), branching(other=""), looping(), nesting()])
def test_a_budget_holds_on_every_branch(model):
    result = prune(model, {"version": 1, "allocation": {"kind": "budget", "max_flops": 0.5}, "align": 1})
    assert 0.4 < result.after.flops / result.before.flops <= 0.5
    assert sum(widths(result).values()) < sum(widths(model).values())


def test_the_bias_of_a_shared_layer_counts_once():
    body = "a = Gemm(x, $w[8,8], $b[8])\nr = Relu(a)\nc = Gemm(r, w, b)\ny = Gemm(c, $v[8,8], b)"
    assert planc.report(build("(float[1,8] x) => (float[1,8] y)", body)).totals.params == 2 * (64 + 8)
