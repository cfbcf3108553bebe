"""Blocks go whole, and the refit makes up for them."""

import numpy as np
import pytest

import planc
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.passes.depth.blocks import find_blocks
from tests.support import build, chain, pictures, relative_error, replay, widths

MAPS = "(float[N,3,16,16] x) => (float[N,4,16,16] y)"


def residual(**values):
    lines = ["s0 = Conv(x, $w0[8,3,1,1], $b0[8])"]
    for index in (1, 2):
        lines += [
            f"up{index} = Conv(s{index - 1}, $wu{index}[16,8,1,1], $bu{index}[16])",
            f"r{index} = Relu(up{index})",
            f"down{index} = Conv(r{index}, $wd{index}[8,16,1,1], $bd{index}[8])",
            f"s{index} = Add(s{index - 1}, down{index})",
        ]
    return build(MAPS, "\n".join([*lines, "y = Conv(s2, $wy[4,8,1,1], $by[4])"]), **values)


def blocks(model):
    return list(find_blocks(trace_at(load(model).graph, None)))


def test_without_its_branch_a_block_is_the_original_with_that_branch_at_zero():
    result = replay(residual(), data=pictures(8), depth=["down2"])
    assert list(widths(result)) == ["s0", "up1", "down1", "y"]
    assert relative_error(result, residual(wd2=0.0, bd2=0.0), pictures(4)) < 1e-6


@pytest.mark.parametrize("block", ["down1", "down2"])
def test_the_refit_makes_up_for_a_removed_branch(block):
    model, data, unseen = residual(), pictures(128), pictures(16, seed=1)
    plain, refitted = (replay(model, data, depth=[block], recover=recover) for recover in ("none", "refit"))
    assert relative_error(refitted, model, unseen) < 0.5 * relative_error(plain, model, unseen)


def test_a_layer_whose_activation_never_cuts_leaves_its_work_to_the_next():
    body = """
        a = Conv(x, $wa[8,3,1,1])
        b = Conv(a, $wb[12,8,1,1], $bb[12])
        r = Relu(b)
        y = Conv(r, $wy[4,12,1,1], $by[4])"""
    model = build(MAPS, body, bb=50.0)
    result = replay(model, pictures(64), depth=["b"], recover="refit")
    assert list(widths(result)) == ["a", "y"]
    assert relative_error(result, model, pictures(8, seed=1)) < 0.01


def test_sublayers_of_a_transformer_go_and_its_cache_stays():
    body = """
        n = LayerNormalization(x, $g[8])
        q = MatMul(n, $wq[8,8])
        v = MatMul(n, $wv[8,8])
        present = Identity(v)
        k = Transpose<perm=[0,2,1]>(v)
        s = MatMul(q, k)
        p = Softmax(s)
        m = MatMul(p, v)
        o = MatMul(m, $wo[8,8])
        h = Add(x, o)
        up = MatMul(h, $w1[8,32])
        r = Relu(up)
        down = MatMul(r, $w2[32,8])
        y = Add(down, h)"""
    model = build("(float[N,5,8] x) => (float[N,5,8] y, float[N,5,8] present)", body)
    assert blocks(model) == ["o", "down"]
    data = {"x": np.random.default_rng(0).normal(size=(8, 5, 8)).astype(np.float32)}
    assert list(widths(replay(model, data, depth=["o"]))) == ["v", "up", "down"]


def test_a_sum_of_two_inputs_is_no_block():
    body = "a = Conv(x, $wa[3,3,1,1])\ny = Add(a, z)"
    assert blocks(build("(float[1,3,4,4] x, float[1,3,4,4] z) => (float[1,3,4,4] y)", body)) == []


@pytest.mark.parametrize(("names", "cause"), [(["c9"], "no block"), (["c1", "c2"], "stands in")])
def test_an_edited_lock_is_refused(names, cause):
    with pytest.raises(planc.InputError, match=cause):
        replay(chain(8, 8, 4), pictures(8, (8, 8)), depth=names)
