import pytest

from planc.base.errors import InputError
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.passes.activations import find_activations
from tests.support import build, operators_of, replay

SMOOTH = {
    "SiLU": "g = Sigmoid(c)\na = Mul(c, g)",
    "hard swish": "a = HardSwish(c)",
    "GELU": "d = Div(c, $root[])\ne = Erf(d)\nf = Add(e, $one[])\ng = Mul(c, f)\na = Mul(g, $half[])",
    "Mish": "a = Mish(c)",
}


def build_model(activation):
    body = f"c = Conv(x, $w[4,3,1,1])\n{activation}\ny = Conv(a, $v[2,4,1,1])"
    return build("(float[1,3,4,4] x) => (float[1,2,4,4] y)", body, root=2**0.5, one=1.0, half=0.5)


@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_activation_becomes_one_relu(name):
    assert operators_of(replay(build_model(SMOOTH[name]), activations=["c"])) == {"Conv": 2, "Relu": 1}


@pytest.mark.parametrize("activation", ["Relu", "Sigmoid", "Tanh", "Elu", "LeakyRelu<alpha=0.1>", "Identity"])
def test_other_activations_stay(activation):
    assert not find_activations(trace_at(load(build_model(f"a = {activation}(c)")).graph, None))


def test_an_edited_lock_names_the_layer():
    with pytest.raises(InputError, match="'y' is not a layer with a smooth activation"):
        replay(build_model(SMOOTH["SiLU"]), activations=["y"])
