"""Under a budget, the last layers run only on the tokens that the output reads."""

import numpy as np
import pytest

import planc
from tests.support import build, prune, run, uniform, widths

TOKENS = {"x": (2, 16, 8)}
BLOCK = """
    e = MatMul(x, $we[8,16])
    mixed = Softmax<axis=1>(e)
    o = MatMul(mixed, $wo[16,16])
    s = Add(o, e)
    {norm}
    h = MatMul(n, $wh[16,64])
    biased = Add(h, $bh[64])
    g = Relu(biased)
    d = MatMul(g, $wd[64,16])
    r = Add(s, d)
    {pick}
    y = MatMul(picked, $wy[16,4])"""
NORM = "n = LayerNormalization(s, $scale[16], $shift[16])"
FIRST = "picked = Gather<axis=1>(r, #0)"


def model(pick=FIRST, norm=NORM, output="float[N,4] y", **options):
    return build(f"(float[N,T,8] x) => ({output})", BLOCK.format(norm=norm, pick=pick), **options)


def budget(**limits):
    return {"version": 1, "allocation": {"kind": "budget", **limits}}


@pytest.mark.parametrize(
    "original",
    [
        model(),
        model("picked = Gather<axis=-2>(r, #-1)"),
        model("picked = Gather<axis=1>(r, #[3,0])", output="float[N,2,4] y"),
        model("picked = Slice(r, #[-1], #[9999], #[1])", output="float[N,1,4] y"),
        model(
            "picked = Slice<starts=[0], ends=[1], axes=[1]>(r)",
            "mean = ReduceMean<axes=[-1]>(s)\nn = Sub(s, mean)",
            "float[N,1,4] y",
            opset=9,
        ),
    ],
)
def test_the_budget_is_met_without_changing_the_output(original):
    result = prune(original, budget(max_flops=0.5), TOKENS)
    assert result.after.flops < 0.2 * result.before.flops
    assert widths(result, TOKENS) == widths(original, TOKENS)
    other = {"x": (3, 7, 8)}
    np.testing.assert_allclose(run(result, other), run(original, other), atol=1e-5)
    assert planc.apply(result.lock, original).model == result.model


def test_a_mean_over_tokens_stops_it():
    original = model(norm="mean = ReduceMean(s, #[1])\nn = Sub(s, mean)")
    result = prune(original, budget(max_flops=0.5), TOKENS)
    assert {layer.name: layer.figures.macs for layer in planc.report(result.model, shapes=TOKENS).layers}["o"] == 8192


def test_tokens_that_are_an_output_too_are_all_computed():
    original = model(output="float[N,4] y, float[N,T,16] r")
    assert widths(prune(original, budget(max_flops=0.5), TOKENS), TOKENS)["h"] < 64


@pytest.mark.parametrize("plan", [uniform(0.5), budget(max_params=0.7)])
def test_other_plans_only_remove_channels(plan):
    result = prune(original := model(), plan, TOKENS)
    assert [node.op_type for node in result.model.graph.node] == [node.op_type for node in original.graph.node]
