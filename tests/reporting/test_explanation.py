"""Whatever stays has a reason, and the reason is true."""

import numpy as np
import pytest

import planc
from planc.base.errors import InputError
from tests.support import build, uniform

VECTORS = "(float[1,8] x) => (float[1,4] y)"


def reasons(model):
    return {name: " ".join(map(str, why)) for name, why in planc.explain(model).fixed.items()}


def test_a_layer_behind_an_unknown_operator_is_not_blamed():
    body = "a = Conv(x, $wa[8,3,1,1])\nodd = custom.Odd(a)\nr = Relu(odd)\ny = Conv(r, $wy[4,8,1,1])"
    found = reasons(build("(float[1,3,4,4] x) => (float[1,4,4,4] y)", body))
    assert found["a"] == "odd: custom.Odd has no pruning rule"
    assert "follows custom.Odd 'odd'" in found["y"]


def test_weights_outside_layers_are_listed():
    body = """
        a = MatMul(x, $wa[8,16])
        placed = Add(a, $places[1,5,16])
        n = LayerNormalization(placed, $g[16])
        y = custom.Dense(n, $big[16,64])"""
    found = reasons(build("(float[1,5,8] x) => (float[1,5,64] y)", body))
    assert found.keys() == {"a", "placed", "y"}
    assert "takes statistics" in found["placed"]
    assert "custom.Dense has no pruning rule" in found["y"]


@pytest.mark.parametrize(
    ("signature", "body", "cause", "quantized"),
    [
        (VECTORS, "y = MatMul(x, $w[8,4])", "an output of the model", False),
        ("(float[1,8] x) => (float[1,8] y)", "y = Relu(x)", "no layer with constant weights", False),
        (VECTORS, "y = custom.Dense(x, $w[8,4])", "outside custom.Dense", False),
        ("(float[1,8] x, float[8,4] w) => (float[1,4] y)", "y = MatMul(x, w)", "weight 'w' at run time", False),
        (
            "(float[1,8] x) => (float[1,8] y)",
            "a = MatMul(x, $w[8,8])\ng = Gather<axis=1>(a, #[1,2,3,4,5,6,7,0])\ns = Add(a, g)\ny = MatMul(s, $v[8,8])",
            "can only go all together",
            False,
        ),
        (
            "(float[1,8] x) => (int32[1,4] y)",
            "q, s, z = DynamicQuantizeLinear(x)\ny = MatMulInteger(q, $codes[8,4], z)",
            "MatMulInteger is quantized",
            True,
        ),
    ],
)
def test_nothing_to_prune_has_a_cause(signature, body, cause, quantized):
    model = build(signature, body, codes=np.int8(1))
    explanation = planc.explain(model)
    assert explanation.prunable_flops == 0
    assert cause in " ".join(explanation.text().split())
    with pytest.raises(InputError, match=cause) as raised:
        planc.apply(uniform(0.5), model, verify=False)
    assert ("float model" in raised.value.fix) == quantized


def test_the_other_means_list_what_they_could_cut():
    body = """
        a = Conv(x, $wa[8,3,1,1])
        b = Conv(a, $wb[8,8,1,1])
        r = Relu(b)
        c = Conv(r, $wc[8,8,1,1])
        s = Add(a, c)
        y = GlobalAveragePool(s)"""
    explanation = planc.explain(build("(float[1,3,28,28] x) => (float[1,8,1,1] y)", body))
    assert explanation.other_cuts == {"depth": ["c"], "positions": ["x"], "int8": ["a", "b", "c"]}
    assert 'With "positions" in "use", the maps that can shrink, and the tokens:\n  x' in explanation.text()
