"""Models with layers that are not plain: fused by ONNX Runtime, recurrent, or held in a table or an Einsum."""

import numpy as np
from onnx import TensorProto

from tests.support import build

TOKENS = "(float[N,6,8] x) => (float[N,4] y)"
MAPS = "(float[N,3,6,6] x) => (float[N,4] y)"
IDS = "(int32[N,6] x) => (float[N,4] y)"
_TO_SEQUENCE = "a = MatMul(x, $wa[8,16])\nt = Transpose<perm=[1,0,2]>(a)\n"
_QKV = "q = MatMul(x, $wq[8,32])\nk = MatMul(x, $wk[8,{0}])\nv = MatMul(x, $wv[8,{0}])\n"
_LENGTHS = """
    last = Cast<to=6>(#5)
    batch = Shape<end=1>(x)
    lengths = Expand(last, batch)
    total = Cast<to=6>(#6)
"""
_READ_TOKENS = "\np = ReduceMean<keepdims=0>(o, #[1])\ny = MatMul(p, $wy[32,4])"
_READ_MAPS = "\np = ReduceMean<keepdims=0>(o, #[2,3])\ny = MatMul(p, $wy[32,4])"

# Each has a signature, a body, and the widths of its layers once they are halved.
CASES = {
    "FusedConv": (
        MAPS,
        """a = ms.FusedConv<activation="Relu">(x, $wa[32,3,1,1], $ba[32])
        b = ms.FusedConv<activation="Clip", activation_params=[0.0,6.0], group=2>(a, $wb[16,16,1,1])
        o = ms.FusedConv<activation="Relu", pads=[1,1,1,1]>(b, $wo[32,16,3,3], $bo[32], a)"""
        + _READ_MAPS,
        {"a": 16, "b": 8, "o": 16},
    ),
    "FusedGemm alone": (
        "(float[N,8] x) => (float[N,4] y)",
        """a = ms.FusedGemm<activation="Relu", transB=1>(x, $wa[32,8], $ba[32])
        y = ms.FusedGemm<activation="Tanh">(a, $wy[32,4])""",
        {"a": 16},
    ),
    "FusedMatMul": (
        TOKENS,
        """q = ms.FusedMatMul<transB=1, alpha=0.5>(x, $wq[16,8])
        k = MatMul(x, $wk[8,16])
        s = ms.FusedMatMul<transB=1, alpha=0.25>(q, k)
        v = MatMul(x, $wv[8,32])
        o = ms.FusedMatMul<transA=1>(s, v)"""
        + _READ_TOKENS,
        {"q": 8, "k": 8, "v": 16},
    ),
    "fused GELUs": (
        TOKENS,
        """a = MatMul(x, $wa[8,16])
        g = ms.BiasGelu(a, $ba[16])
        b = MatMul(g, $wb[16,32])
        f = ms.FastGelu(b, $bb[32])
        o = ms.QuickGelu(f)"""
        + _READ_TOKENS,
        {"a": 8, "b": 16},
    ),
    "Attention": (
        TOKENS,
        "a = MatMul(x, $wa[8,16])\no = ms.Attention<num_heads=4>(a, $wo[16,96], $bo[96])" + _READ_TOKENS,
        {"a": 8, "o": 16},
    ),
    "Attention with narrow keys": (
        TOKENS,
        'o = ms.Attention<num_heads=4, qkv_hidden_sizes=[16,16,32]>(x, $wo[8,64], $bo[64], "", "", $bias[1,4,6,6])'
        + _READ_TOKENS,
        {"o": 16},
    ),
    "MultiHeadAttention": (
        TOKENS,
        _QKV.format(32) + "o = ms.MultiHeadAttention<num_heads=4>(q, k, v, $bo[96])" + _READ_TOKENS,
        {"q": 16, "k": 16, "v": 16},
    ),
    "GroupQueryAttention": (
        TOKENS,
        _QKV.format(16)
        + _LENGTHS
        + 'o, ks, vs = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, v, "", "", lengths, total)'
        + _READ_TOKENS,
        {"q": 16, "k": 8, "v": 8},
    ),
    "packed GroupQueryAttention": (
        TOKENS,
        "q = MatMul(x, $wq[8,64])"
        + _LENGTHS
        + 'o, ks, vs = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, "", "", "", "", lengths, total)'
        + _READ_TOKENS,
        {"q": 32},
    ),
    "one key and value head": (
        TOKENS,
        _QKV.format(8) + "o = Attention<q_num_heads=4, kv_num_heads=1>(q, k, v)" + _READ_TOKENS,
        {"q": 16, "k": 8, "v": 8},
    ),
    "LSTM": (
        TOKENS,
        _TO_SEQUENCE
        + """l, h, c = LSTM<hidden_size=16, direction="bidirectional">(
            t, $lw[2,64,16], $lr[2,64,16], $lb[2,128], "", "", "", $lp[2,48])
        u = Transpose<perm=[2,0,1,3]>(l)
        o = Reshape(u, #[0,0,-1])"""
        + _READ_TOKENS,
        {"a": 8, "l": 8},
    ),
    "GRU": (
        TOKENS,
        _TO_SEQUENCE
        + """batch = Shape<end=1>(x)
        sizes = Concat<axis=0>(#[1], batch, #[32])
        start = ConstantOfShape(sizes)
        l = GRU<hidden_size=32, linear_before_reset=1>(t, $lw[1,96,16], $lr[1,96,32], $lb[1,192], "", start)
        p = ReduceMean<keepdims=0>(l, #[0,1])
        y = MatMul(p, $wy[32,4])""",
        {"a": 8, "l": 16},
    ),
    "RNN": (
        TOKENS,
        _TO_SEQUENCE
        + """l, h = RNN<hidden_size=32>(t, $lw[1,32,16], $lr[1,32,32])
        p = Squeeze(h, #[0])
        y = MatMul(p, $wy[32,4])""",
        {"a": 8, "l": 16},
    ),
    "embedding": (IDS, "o = Gather($table[50,32], x)" + _READ_TOKENS, {"o": 16}),
    "Einsum": (
        TOKENS,
        """a = Einsum<equation="btd,dhk->bthk">(x, $wa[8,4,4])
        r = Tanh(a)
        o = Einsum<equation="hkd,bthk->btd">($wo[4,4,32], r)"""
        + _READ_TOKENS,
        {"a": 2, "o": 16},
    ),
    "DeformConv": (
        MAPS,
        """a = Conv(x, $wa[16,3,1,1])
        offsets = Conv(a, $wf[36,16,1,1])
        o = DeformConv<pads=[1,1,1,1], offset_group=2>(a, $wo[32,16,3,3], offsets, $bo[32])"""
        + _READ_MAPS,
        {"a": 8, "offsets": 36, "o": 16},
    ),
}


def build_fused(signature, body, opset=23, **values):
    """As `build`, with `ms.` for the domain of ONNX Runtime's own operators."""
    model = build(signature, body.replace("ms.", "com.microsoft."), opset, **values)
    if all(entry.domain != "com.microsoft" for entry in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
    return model


def case(name, **values):
    return build_fused(*CASES[name][:2], **values)


def labelled_samples(model, count=24):
    tensor, generator = model.graph.input[0].type.tensor_type, np.random.default_rng(0)
    shape = (count, *(size.dim_value for size in tensor.shape.dim[1:]))
    ids = tensor.elem_type == TensorProto.INT32
    values = generator.integers(0, 50, shape, np.int32) if ids else generator.normal(size=shape).astype(np.float32)
    return {"x": values, "labels": np.arange(count) % 4}
