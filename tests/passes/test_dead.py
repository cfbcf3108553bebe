"""A layer whose output is constant leaves, with all that only fed it, and the answer stays."""

import numpy as np
import onnx
import pytest

import planc
from planc.runtime.feeds import random_feeds
from planc.runtime.session import Session
from tests.subgraphs import skipping
from tests.support import build, norm, pictures, uniform, widths

DEPTH = {"version": 1, "use": ["depth"]}
SIZE = {"x": (1, 3, 16, 16)}
STEM = "s = Conv<pads=[1,1,1,1]>(x, $ws[16,3,3,3], $bs[16])\nstem = Relu(s)\n"
STAGE = f"""d = Conv<pads=[1,1,1,1], strides=[2,2]>(stem, $wd[32,16,3,3])
    r = Relu(d)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(r)
    e = Conv<pads=[1,1,1,1]>(p, $we[16,32,3,3])
    n = BatchNormalization(e, {norm("n", 16)})
    g = Sigmoid(n)
    dead = Mul(n, g)
"""


def network(body, outputs="float[N,4,?,?] y", **values):
    return build(f"(float[N,3,H,W] x) => ({outputs})", STEM + body, **values)


def removed(model, plan=DEPTH, sizes=((1, 3, 16, 16), (2, 3, 32, 24))):
    result = planc.apply(plan, model, shapes=SIZE)
    onnx.checker.check_model(result.model, full_check=True)
    old, new = Session(model), Session(result.model)
    for size in sizes:
        feeds = random_feeds(old.inputs, {"x": size}, seed=7)
        for expected, found in zip(old.run(feeds), new.run(feeds), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3, strict=True)
    assert planc.apply(result.lock, model).model == result.model
    return result


def layers(result):
    return [node.name for node in result.model.graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]


@pytest.mark.parametrize("values", [{"n_scale": 0}, {"n_scale": 1e-6}, {"we": 0}, {"we": 1e-9}])
def test_a_dead_stage_goes_whole_and_its_constant_follows_any_size(values):
    model = network(STAGE + "y = Conv(stem, $wy[4,16,1,1])", "float[N,4,?,?] y, float[N,16,?,?] dead", **values)
    result = removed(model, sizes=[(1, 3, 16, 16), (3, 3, 21, 9), (1, 3, 18, 35)])
    assert layers(result) == ["s", "y"]
    assert result.lock.dead == ["n"]
    assert result.difference is not None
    assert result.after.macs == 16 * 16 * 16 * (27 + 4)


UP = 'up = Resize<mode="nearest">(dead, , $scales[4])\n'


@pytest.mark.parametrize(
    ("tail", "input_width", "expands"),
    [
        ("j = Concat<axis=1>(up, stem)\ny = Conv(j, $wy[4,32,1,1])", 16, False),
        ("j = Concat<axis=1>(stem, up)\ny = Conv<pads=[1,1,1,1]>(j, $wy[4,32,3,3], $by[4])", 32, True),
        ("j = Add(stem, up)\ny = Conv(j, $wy[4,16,1,1])", 16, False),
        ("k = Conv(up, $wk[16,16,1,1], $bk[16])\nj = Mul(k, stem)\ny = Conv(j, $wy[4,16,1,1])", 16, False),
    ],
)
def test_a_constant_joins_a_bias_or_is_broadcast_where_that_is_exact(tail, input_width, expands):
    result = removed(network(STAGE + UP + tail, n_scale=0, scales=[1.0, 1, 4, 4]))
    assert layers(result) == ["s", "y"]
    assert any(tensor.dims[:2] == [4, input_width] for tensor in result.model.graph.initializer)
    assert any(node.op_type == "Expand" for node in result.model.graph.node) == expands


def test_a_padded_layer_behind_a_constant_stays_for_its_border():
    body = STAGE + "y = Conv<pads=[1,1,1,1]>(dead, $wy[4,16,3,3])"
    assert layers(removed(network(body, "float[N,4,?,?] y, float[N,16,?,?] stem", n_scale=0))) == ["s", "y"]


def test_small_scales_that_a_later_layer_magnifies_stay():
    body = f"""a = Conv(stem, $wa[16,16,1,1])
    m = BatchNormalization(a, {norm("m", 16)})
    b = Conv(m, $wb[16,16,1,1])
    c = Conv(stem, $wc[16,16,1,1])
    t = Sum(stem, b, c)
    y = Conv(t, $wy[4,16,1,1])"""
    result = removed(network(body, m_scale=1e-4, m_shift=0, wb=1e3, wc=1e-9))
    assert layers(result) == ["s", "a", "b", "y"]


def test_small_weights_for_large_inputs_stay():
    model = network("a = Conv(stem, $wa[16,16,1,1], $ba[16])\ny = Conv(a, $wy[4,16,1,1])", wa=1e-7)
    assert planc.apply(DEPTH, model, shapes=SIZE).model == model


def test_one_live_channel_keeps_a_layer_and_nothing_goes_without_depth():
    body = STAGE + "y = Conv(dead, $wy[4,16,1,1])"
    for plan, scales in ((DEPTH, [0.0] * 15 + [0.5]), ({"version": 1}, 0)):
        assert planc.apply(plan, model := network(body, n_scale=scales), shapes=SIZE).model == model


@pytest.mark.parametrize(
    ("allocation", "width"), [({"kind": "uniform", "ratio": 0.5}, 8), ({"kind": "budget", "max_flops": 0.9}, 16)]
)
def test_dead_layers_leave_under_any_allocation(allocation, width):
    body = STAGE + UP + "j = Concat<axis=1>(up, stem)\ny = Conv(j, $wy[4,32,1,1])"
    plan = uniform(0.5, use=["channels", "depth"], allocation=allocation)
    result = planc.apply(plan, network(body, n_scale=0, scales=[1.0, 1, 4, 4]), shapes=SIZE)
    assert widths(result, SIZE) == {"s": width, "y": 4}


def test_a_dead_layer_in_a_branch_leaves():
    model = skipping()
    next(tensor for tensor in model.graph.initializer if tensor.name == "mix").raw_data = bytes(4 * 32 * 32)
    result = planc.apply(DEPTH, model)
    assert (result.lock.dead, result.after.params) == (["p"], 8 * 32 + 32 * 4)


@pytest.mark.parametrize("plan", [DEPTH, {"version": 1, "use": ["int8"]}])
def test_a_layer_that_no_output_needs_is_removed(plan):
    body = STEM + "auxiliary = Conv(stem, $wa[4,16,1,1])\ny = Conv<pads=[1,1,1,1]>(stem, $wy[4,16,3,3])"
    model, data = build("(float[N,3,16,16] x) => (float[N,4,16,16] y)", body), pictures(48)
    result = planc.apply(plan | {"task": "regression"}, model, data=data)
    assert result.lock.dead == ["auxiliary"]
    assert result.before.macs - result.after.macs == 16 * 16 * 16 * 4
    assert planc.apply(result.lock, model, data=data).model == result.model
