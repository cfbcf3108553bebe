"""Rules that no larger pattern reaches. Each passes the channels through, or holds them for a stated reason."""

import numpy as np
import pytest

import planc
from tests.fused import build_fused
from tests.support import attribute, prune, widths


def around(middle, opset=21, **values):
    """`a` has 16 channels of 4 × 4, and `m` must have them too."""
    body = f"first = Conv(x, $w0[8,3,1,1])\na = Conv(first, $wa[16,8,1,1])\n{middle}\ny = Conv(m, $wy[4,16,1,1])"
    return build_fused("(float[2,3,4,4] x) => (float[A,4,H,W] y)", body, opset, **values)


@pytest.mark.parametrize(
    "middle",
    [
        "m = RoiAlign<output_height=2, output_width=2>(a, $boxes[3,4], #[0,1,1])",
        "m = GridSample(a, $grid[2,5,5,2])",
        "rows = Reshape(#[1,0,1], #[3,1])\nm = GatherND(a, rows)",
        "m = CumSum(a, #3)",
        "m = Trilu(a)",
        "i = ArgMax<axis=2>(a)\nf = Cast<to=1>(i)\nm = Add(a, f)",
        "m = LpNormalization<axis=3>(a)",
        "d, mask = Dropout(a, $ratio[], $training[])\nm = Relu(d)",
    ],
)
def test_channels_pass_through(middle):
    model = around(middle, boxes=np.array([0, 0, 3, 3]), ratio=0.5, training=np.True_)
    assert widths(prune(model)) == {"first": 4, "a": 8, "y": 4}


@pytest.mark.parametrize(
    ("middle", "why"),
    [
        (
            "g = Slice(a, #[0], #[2], #[3])\nr = Reshape(g, #[2,4,16,2])\nm = GridSample($map[2,16,4,4], r)",
            "GridSample",
        ),
        ("at = Reshape(#[0,5], #[1,2])\ng = GatherND(a, at)\nm = Add(a, g)", "GatherND picks from this axis"),
        ("m = CumSum(a, #1)", "CumSum mixes"),
        ("t = Transpose<perm=[0,2,3,1]>(a)\nu = Trilu(t)\nm = Transpose<perm=[0,3,1,2]>(u)", "Trilu mixes"),
        ("i = ArgMax<axis=1>(a)\nf = Cast<to=1>(i)\nm = Add(a, f)", "ArgMax returns positions"),
        ("m = LpNormalization<axis=1>(a)", "LpNormalization takes statistics"),
    ],
)
def test_channels_are_held(middle, why):
    model = around(middle)
    assert widths(prune(model)) == {"first": 4, "a": 16, "y": 4}
    assert why in planc.explain(model).fixed["a"][0].text


def test_a_normalised_axis_goes_under_prune_normalized():
    assert widths(prune(around("m = LpNormalization<axis=1>(a)"), prune_normalized=True))["a"] == 8


def test_group_normalization_with_a_scale_for_each_group_needs_no_stated_shapes():
    model = around("m = GroupNormalization<num_groups=4>(a, $s[4], $b[4])", opset=18)
    plan = {"version": 1, "allocation": {"kind": "uniform", "ratio": 0.5}}
    assert attribute(planc.apply(plan, model).model, "m", "num_groups") == 2


@pytest.mark.parametrize(
    ("middle", "heads"),
    [
        ("m = RotaryEmbedding<num_heads=4>(a, $cos[1,6,4], $sin[1,6,4])", 2),
        ("m = ms.RotaryEmbedding<num_heads=4>(a, #[0], $cos[6,4], $sin[6,4])", 2),
        ("m = ms.RotaryEmbedding(a, #[0], $cos[6,4], $sin[6,4])", None),
        (
            """r = Reshape(a, #[1,6,4,8])
            t = Transpose<perm=[0,2,1,3]>(r)
            e = RotaryEmbedding(t, $cos[1,6,4], $sin[1,6,4])
            u = Transpose<perm=[0,2,1,3]>(e)
            m = Reshape(u, #[1,6,32])""",
            None,
        ),
    ],
)
def test_rotary_embedding_loses_whole_heads(middle, heads):
    body = f"a = MatMul(x, $wa[8,32])\n{middle}\ny = MatMul(m, $wy[32,4])"
    model = build_fused("(float[1,6,8] x) => (float[1,6,4] y)", body)
    assert planc.explain(model).groups[0].step == 8
    result = prune(model)
    assert widths(result)["a"] == 16
    assert heads is None or attribute(result.model, "m", "num_heads") == heads
