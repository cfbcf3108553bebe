"""Kernels are traced back to layers. No test here looks at how long anything took."""

import numpy as np
import pytest

from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.measure.kernels import profile_kernels, rows_of_kernels, time_layers
from planc.runtime.runner import open_runner
from tests.reporting.subjects import gated
from tests.support import build, norm


def kernels_of(model, target=None):
    traced = trace_at(load(model).graph, None)
    kernels = profile_kernels(traced, open_runner(target)).kernels
    assert all(kernel.name for kernel in kernels)
    rows = rows_of_kernels(traced, kernels)
    return [(kernel.op_type, row and row.name) for kernel, row in zip(kernels, rows, strict=True)]


@pytest.mark.parametrize("target", [None, "openvino"])
def test_fused_convolutions_go_to_their_own_layers(target):
    found = kernels_of(gated(), target)
    assert sorted(layer for op, layer in found if "Conv" in op) == ["body", "left", "right", "stem"]
    assert not {"bn0", "bn1"} & {layer for _, layer in found}


def test_a_lone_batch_norm_keeps_its_time_and_an_output_keeps_its_layer():
    model = build(
        "(float[1,16,8,8] x) => (float[1,16,8,8] last)",
        f"""first = Conv(x, $w0[16,16,1,1])
        r = Relu(first)
        bn = BatchNormalization(r, {norm("n", 16)})
        swish = HardSwish(bn)
        last = Conv(swish, $w1[16,16,1,1])""",
    )
    layers = [layer for _, layer in kernels_of(model)]
    assert list(dict.fromkeys(layers)) == ["first", "bn", "last"]


def test_a_branching_model_counts_its_subgraph_once():
    model = build(
        "(float[1,8] x, bool flag) => (float[1,8] y)",
        """fc = MatMul(x, $w[8,8])
        y = If(flag) <then_branch = a () => (float[1,8] p) { p = Relu(fc) },
                      else_branch = b () => (float[1,8] q) { q = Neg(fc) }>""",
    )
    times = time_layers(trace_at(load(model).graph, None))
    assert set(times.kernels) == {"MatMul", "If"}
    assert times.layers == {"fc": pytest.approx(times.total)}


def rounded(name):
    """ONNX text that passes a tensor through uint8, as `NAME_8`."""
    return f"""{name}_q = QuantizeLinear({name}, $scale[], $zero[])
        {name}_8 = DequantizeLinear({name}_q, $scale[], $zero[])"""


def quantized(signature, body, **shapes):
    codes = {name: np.random.default_rng(0).integers(-63, 64, shape, np.int8) for name, shape in shapes.items()}
    return build(signature, body, scale=0.02, zero=np.uint8(128), middle=np.int8(0), **codes)


def test_an_int8_layer_pays_for_its_own_conversions():
    model = quantized(
        "(float[1,16,8,8] x) => (float[1,10] fc_8)",
        f"""first = Conv(x, $w0[16,16,1,1])
        bent = Sin(first)
        {rounded("bent")}
        w1 = DequantizeLinear($q1[16,16,1,1], $scale[], $middle[])
        second = Conv(bent_8, w1)
        {rounded("second")}
        again = Sin(second_8)
        third = Conv(again, $w2[4,16,1,1])
        flat = Flatten(third)
        last = Sin(flat)
        {rounded("last")}
        w3 = DequantizeLinear($q3[256,10], $scale[], $middle[])
        fc = Gemm(last_8, w3)
        {rounded("fc")}""",
        q1=(16, 16, 1, 1),
        q3=(256, 10),
    )
    assert [pair for pair in kernels_of(model) if pair[0].startswith(("Q", "Dequantize"))] == [
        ("QuantizeLinear", "second"),
        ("QLinearConv", "second"),
        ("DequantizeLinear", "second"),
        ("QuantizeLinear", "fc"),
        ("QGemm", "fc"),
        ("DequantizeLinear", "fc"),
    ]


def test_dynamically_quantized_products_go_to_their_own_layers():
    def product(name, source):
        return f"""{name} = MatMulInteger({source}_q, $w_{name}[8,8], {source}_zero, $middle[])
        {name}_cast = Cast<to=1>({name})
        {name}_scale = Mul({source}_step, $scale_{name}[])
        {name}_out = Mul({name}_cast, {name}_scale)"""

    model = quantized(
        "(float[1,4,8] x) => (float[1,4,8] alone_out)",
        f"""first = MatMul(x, $w[8,8])
        first_q, first_step, first_zero = DynamicQuantizeLinear(first)
        {product("query", "first")}
        {product("key", "first")}
        both = Max(query_out, key_out)
        both_q, both_step, both_zero = DynamicQuantizeLinear(both)
        {product("alone", "both")}""",
        **dict.fromkeys(["w_query", "w_key", "w_alone"], (8, 8)),
    )
    found = kernels_of(model)
    assert {layer for op, layer in found if op == "MatMulIntegerToFloat"} == {"query", "key"}
    assert dict(found)["DynamicQuantizeLinear"] in ("query", "key")
    assert dict(found)["DynamicQuantizeMatMul"] == "alone"
