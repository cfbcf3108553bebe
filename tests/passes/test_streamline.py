"""Exact rewrites for the runtime's fast kernels."""

import pytest

from planc.graph.load import load
from planc.graph.save import to_proto
from planc.graph.trace import trace_at
from planc.passes.streamline import streamline
from tests.support import build, norm, operators_of, pictures, relative_error

FIRST = "a = Conv(x, $wa[8,3,1,1], $ba[8])\n"


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("y = ReduceMean(a, #[2,3])", {"GlobalAveragePool": 1}),
        ("y = ReduceMean<keepdims=0>(a, #[-1,-2])", {"GlobalAveragePool": 1, "Flatten": 1}),
        ("y = ReduceMean(a, #[1])", {"ReduceMean": 1}),
        ("y = HardSwish(a)", {"HardSigmoid": 1, "Mul": 1}),
        (
            "s = Add(a, $three[])\nc = Clip(s, $zero[], $six[])\nm = Mul(a, c)\nh = Div(m, $six[])\n"
            "y = Conv(h, $wy[4,8,1,1])",
            {"HardSigmoid": 1, "Mul": 1, "Conv": 2},
        ),
        ("s = Add(a, $three[])\nc = Clip(s, $zero[], $three[])\ny = Mul(a, c)", {"Add": 1, "Clip": 1, "Mul": 1}),
        (f"m = Mul($g[8,1,1], a)\ns = Sub($c[1], m)\ny = BatchNormalization(s, {norm('n', 8)})", {}),
        ("y = Mul(a, $g[16])", {"Mul": 1}),
        (
            "r = Relu(a)\nm = Mul(r, $g[1])\ns = Add(m, $c[8,1,1])\ny = Conv<group=2>(s, $wy[4,4,3,3])",
            {"Relu": 1, "Conv": 2},
        ),
        (
            "r = Relu(a)\nm = Mul(r, $g[1])\ns = Add(m, $c[1])\ny = Conv<group=8, pads=[1,1,1,1]>(s, $wy[8,1,3,3])",
            {"Relu": 1, "Add": 1, "Conv": 2},
        ),
        (
            "r = Relu(a)\nm = Div(r, $six[])\ny = ConvTranspose<strides=[2,2]>(m, $wy[8,4,2,2])",
            {"Relu": 1, "ConvTranspose": 1},
        ),
        ("p = Pad(a, #[0,0,0,1,0,0,2,1])\ny = Conv<pads=[1,0,0,0]>(p, $wy[4,8,3,3])", {"Conv": 2}),
        ('p = Pad<mode="edge">(a, #[0,0,1,1,0,0,1,1])\ny = Conv(p, $wy[4,8,3,3])', {"Conv": 2, "Pad": 1}),
    ],
)
def test_the_result_is_simpler_and_computes_the_same(body, left):
    model = build("(float[N,3,16,16] x) => (float y)", FIRST + body, three=3.0, zero=0.0, six=6.0, wa=2.0)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    graph = streamline(trace_at(load(model).graph, None)).graph
    result = to_proto(graph.proto, graph.store)
    assert operators_of(result) == {"Conv": 1, **left}
    assert relative_error(result, model, pictures(2)) < 1e-5
