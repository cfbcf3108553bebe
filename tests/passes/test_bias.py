"""Constant channels: `magnitude` removes them first, and `bias` makes up for them."""

import numpy as np
import pytest

import planc
from tests.support import build, kept, norm, prune, run

MAPS = "(float[N,3,H,W] x) => (float[N,4,Y,X] y)"
EVERY_OTHER = np.array([1, 0] * 32)
FILTERS = np.random.default_rng(0).normal(size=(64, 3, 1, 1))
BIASES = np.random.default_rng(1).uniform(0.5, 1.5, 64)
DEAD = {"wa": FILTERS * EVERY_OTHER[:, None, None, None], "ba": BIASES * EVERY_OTHER}
CONSTANT = DEAD | {"ba": BIASES}


def model(rest, weights, **options):
    return build(MAPS, f"a = Conv(x, $wa[64,3,1,1], $ba[64])\n{rest}", **weights, **options)


def pruned(original, side=8, **fields):
    plan = {"version": 1, "layers": {"a": 0.5}, "align": 1, **fields}
    return prune(original, plan, {"x": (1, 3, side, side)})


def error(result, original, side=8):
    found, expected = (run(each, {"x": (1, 3, side, side)}) for each in (result, original))
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


READ = "y = Conv(h, $wy[4,64,1,1])"
GATE = "g = Conv(x, $wg[64,3,1,1])\ns = Sigmoid(g)\nh = Mul(a, s)"


@pytest.mark.parametrize(
    ("rest", "weights"),
    [
        ("h = Relu(a)", DEAD),
        ("h = Relu(a)", CONSTANT),
        ("h = Sigmoid(a)", DEAD),
        (GATE, DEAD),
        ("d = Conv<group=64>(a, $wd[64,1,3,3], $bd[64])\nh = Relu(d)", DEAD),
        (f"n = BatchNormalization(a, {norm('n', 64)})\nh = Relu(n)", {"n_scale": EVERY_OTHER}),
        (f"r = Relu(a)\nh = BatchNormalization(r, {norm('n', 64)})", {"n_scale": EVERY_OTHER}),
        ("h = Relu(a)", {"wy": FILTERS[:, 0] * EVERY_OTHER[:, None, None]}),
    ],
    ids=["zero", "constant", "sigmoid", "gated", "depthwise", "scale", "scale by itself", "unread"],
)
def test_magnitude_removes_dead_channels_before_any_live_one(rest, weights):
    original = model(f"{rest}\n{READ}", weights)
    result = pruned(original)
    assert kept(result, "a") == list(range(0, 64, 2))
    assert error(result, original) < 1e-5


def test_a_channel_that_a_sum_revives_is_not_dead():
    """The other term of the sum, and the columns that read it, are large just where `a` is dead."""
    large = 1 + 99 * (1 - EVERY_OTHER)
    weights = DEAD | {"wk": FILTERS * large[:, None, None, None], "wy": large[:, None, None]}
    result = pruned(model(f"k = Conv(x, $wk[64,3,1,1])\nh = Add(a, k)\n{READ}", weights))
    assert sum(index % 2 for index in kept(result, "a")) > 16


@pytest.mark.parametrize("side", [2, 8])
@pytest.mark.parametrize(
    ("padding", "opset"),
    [
        ("h = Pad(r, #[0,0,1,2,0,0,1,0])", 13),
        ("h = Pad<pads=[0,0,1,2,0,0,1,0]>(r)", 10),
        ("h = Pad(r, #[2,1,0,1], $zero[], #[-1,2])", 18),
        ("t = Transpose<perm=[0,2,3,1]>(r)\np = Pad(t, #[0,1,2,0,0,1,0,0])\nh = Transpose<perm=[0,3,1,2]>(p)", 13),
    ],
    ids=["input", "attribute", "axes", "channels last"],
)
def test_an_explicit_pad_is_recovered_as_a_convolutions_own(padding, opset, side):
    spelt = model(f"r = Relu(a)\n{padding}\ny = Conv(h, $wy[4,64,3,3])", CONSTANT | {"zero": 0.0}, opset=opset)
    own = model("r = Relu(a)\ny = Conv<pads=[1,2,1,0]>(r, $wy[4,64,3,3])", CONSTANT)
    result = pruned(spelt, side)
    assert error(result, pruned(own, side), side) < 1e-5
    assert error(result, spelt, side) < error(pruned(spelt, side, recover="none"), spelt, side)


def test_a_repeated_border_is_recovered_exactly():
    original = model('h = Pad<mode="edge">(a, #[0,0,1,1,0,0,1,1])\ny = Conv(h, $wy[4,64,3,3])', CONSTANT)
    assert error(pruned(original, 2), original, 2) < 1e-5


@pytest.mark.parametrize("opset", [10, 18])
@pytest.mark.parametrize(
    "upsampling",
    [
        "y = ConvTranspose<strides=[2,2]>(a, $wy[64,4,2,2])",
        "y = ConvTranspose<strides=[2,3], pads=[1,1,1,1], output_padding=[1,0]>(a, $wy[64,4,3,4], $by[4])",
    ],
)
def test_a_strided_transposed_convolution_is_recovered_exactly_at_any_size(upsampling, opset):
    original = model(upsampling, CONSTANT, opset=opset)
    result = pruned(original)
    assert max(error(result, original, side) for side in (3, 8)) < 1e-5
    assert planc.apply(result.lock, original).model == result.model


def test_that_holds_when_it_loses_outputs_too():
    rest = "u = ConvTranspose<strides=[2,2]>(a, $wu[64,64,2,2])\ny = Conv(u, $wy[4,64,1,1])"
    original = model(rest, CONSTANT | {"wy": EVERY_OTHER[:, None, None]})
    assert error(pruned(original, layers={"a": 0.5, "u": 0.5}), original) < 1e-5


def test_a_budget_is_not_spent_on_that():
    original = model("y = ConvTranspose<strides=[2,2]>(a, $wy[64,4,2,2])", CONSTANT)
    result = pruned(original, layers={}, allocation={"kind": "budget", "max_flops": 0.5})
    assert result.after.flops <= result.before.flops / 2
