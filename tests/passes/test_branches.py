"""Gated sums of branches, and fusing for deployment."""

import numpy as np
import pytest

import planc
from tests.support import build, norm, prune, run, widths

MAPS = "(float[N,3,8,8] x) => (float[N,4,H,W] y)"
LOGITS = np.array([0.1, 1.2, -0.5])
GATES = {"Softmax": np.exp(LOGITS) / np.exp(LOGITS).sum(), "Sigmoid": 1 / (1 + np.exp(-LOGITS))}


def module(gate="Softmax", activation="Relu", gates=None):
    """With `gates`, they are folded to constants."""
    picks = [f"g{at} = Gather(g, #{at})" if gates is None else f"g{at} = Identity($k{at}[])" for at in range(3)]
    act = "{0} = Relu({0}n)" if activation == "Relu" else "{0}s = Sigmoid({0}n)\n{0} = Mul({0}n, {0}s)"
    branches = [
        (
            f"b{at}c = Conv({source}, $mb.b{at}.weight[16,16,1,1])\n"
            f"b{at}n = BatchNormalization(b{at}c, {norm(f'b{at}', 16)})\n"
        )
        + act.format(f"b{at}")
        for at, source in enumerate(["stem", "pooled", "stem"])
    ]
    body = f"""
        stem = Conv(x, $ws[16,3,1,1])
        pooled = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(stem)
        g = {gate}($logits[3])
        {chr(10).join(picks + branches)}
        t0 = Mul(b0, g0)
        t1 = Mul(g1, b1)
        t2 = Mul(b2, g2)
        start = Add(t0, $zero[])
        partial = Add(start, t1)
        total = Add(partial, t2)
        y = Conv(total, $wy[4,16,1,1])"""
    values = {f"k{at}": value for at, value in enumerate([] if gates is None else gates)}
    model = build(MAPS, body, logits=LOGITS, zero=0.0, **values)
    return model if gates is None else _without_unused_gates(model)


def _without_unused_gates(model):
    model.graph.node.remove(next(node for node in model.graph.node if node.name == "g"))
    return model


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(("activation", "multiplications"), [("Relu", 0), ("SiLU", 2)])
@pytest.mark.parametrize(("wish", "index"), [("auto", 1), ("b3", 2)])
def test_one_branch_stays_with_its_gate(gate, folded, activation, multiplications, wish, index):
    result = prune(module(gate, activation, GATES[gate] if folded else None), {"version": 1, "branches": {"mb": wish}})
    assert result.lock.branches == {"mb": f"b{index + 1}"}
    assert list(widths(result)) == ["stem", f"mb.b{index}", "y"]
    assert [node.op_type for node in result.model.graph.node].count("Mul") == multiplications
    np.testing.assert_allclose(run(result), run(module(gate, activation, GATES[gate] * np.eye(3)[index])), atol=1e-5)


def test_branches_go_only_when_asked_and_with_channels_in_one_apply():
    assert len(widths(prune(module()))) == 5
    assert widths(prune(module(), branches={"*": "auto"})) == {"stem": 8, "mb.b1": 8, "y": 4}
    starter = planc.init(module(), ratio=0.5)
    assert "mb (b1 to b3, largest gate b2)" in starter.description
    assert not starter.branches
    edited = starter.model_copy(update={"branches": {"mb": "auto"}})
    assert widths(prune(module(), edited)) == {"stem": 8, "mb.b1": 8, "y": 4}


def test_a_tie_keeps_the_first_and_a_missing_branch_is_an_error():
    assert planc.apply({"version": 1, "branches": {"*": "auto"}}, module(gates=[0.2, 0.4, 0.4])).lock.branches == {
        "mb": "b2"
    }
    with pytest.raises(planc.InputError, match="b1 to b3"):
        planc.apply({"version": 1, "branches": {"mb": "b4"}}, module())


@pytest.mark.parametrize(
    "middle",
    [
        "t = Mul(b, $k[])\nm = Add(a, t)",
        "c = Conv(x, $wc[8,3,1,1])\nt = Mul(b, $k[])\nu = Mul(c, $l[])\ns = Add(t, u)\nm = Mul(s, a)",
        (
            "w = Relu($raw[2])\nall = ReduceSum(w)\ng = Div(w, all)\ng0 = Gather(g, #0)\n"
            "g1 = Gather(g, #1)\nt = Mul(a, g0)\nu = Mul(b, g1)\nm = Add(t, u)"
        ),
    ],
    ids=["residual", "two levels", "normalised fusion"],
)
def test_residual_sums_and_feature_fusions_are_not_modules(middle):
    model = build(
        MAPS, f"a = Conv(x, $wa[8,3,1,1])\nb = Conv(a, $wb[8,8,1,1])\n{middle}\ny = Conv(m, $wy[4,8,1,1])", raw=1.0
    )
    assert planc.explain(model).gates == {}


@pytest.mark.parametrize(("stride", "groups", "identity"), [(1, 1, True), (2, 1, False), (1, 4, True)])
def test_fuse_leaves_one_convolution(stride, groups, identity):
    shared = f"strides=[{stride},{stride}], group={groups}"
    body = f"""
        a = ConvTranspose(x, $wa[3,8,2,2])
        an = BatchNormalization(a, {norm("a", 8)})
        point = Conv<{shared}>(an, $wp[8,{8 // groups},1,1])
        pn = BatchNormalization(point, {norm("p", 8)})
        dense = Conv<{shared}, pads=[1,1,1,1]>(an, $wd[8,{8 // groups},3,3], $bd[8])
        dn = BatchNormalization(dense, {norm("d", 8)})
        s = Add(pn, dn)
        {f"i = BatchNormalization(an, {norm('i', 8)}){chr(10)}m = Add(i, s)" if identity else "m = Relu(s)"}
        y = Conv(m, $wy[4,8,1,1])"""
    model = build(MAPS, body)
    result = prune(model, {"version": 1, "fuse": True})
    assert [node.name for node in result.model.graph.node if node.op_type != "Relu"] == ["a", "dense", "y"]
    np.testing.assert_allclose(run(result), run(model), atol=1e-5)
