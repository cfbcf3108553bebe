"""Each translated operator against ONNX Runtime, on a graph fixed at one sample and run on three."""
# ruff: noqa: E501

import re

import numpy as np
import onnx
import pytest

from planc.coupling.solver import RULES
from planc.runtime.session import Session
from tests.support import build

torch = pytest.importorskip("torch")
import planc.torch  # noqa: E402
from planc.training.bridge.operators import OPERATORS  # noqa: E402

WEIGHTS = {
    "w": (6, 4, 3, 3),
    "t": (4, 3, 3, 3),
    "c": (4,),
    "b": (6,),
    "m": (168, 6),
    "e": (7,),
    "kv": (1, 2, 5, 7),
    "grid": (1, 3, 5, 2),
    "cos": (9, 2),
    "sin": (9, 2),
    "mask": (6, 5),
}
INTS = "Constant<value_ints={}>()".format
FLOATS = "Constant<value_floats={}>()".format

GRAPHS = {
    "conv same": 'y = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, w, b)',
    "conv uneven pads": "y = Conv<pads=[0,1,2,0], dilations=[2,1]>(x, w)",
    "transposed": "y = ConvTranspose<strides=[2,2], pads=[1,0,1,1], output_padding=[1,0], group=2>(x, t, b)",
    "transposed same": 'y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, t)',
    "max pool": "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1]>(x)",
    "max pool ceil": "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)",
    "average pool": "y = AveragePool<kernel_shape=[3,3], pads=[0,1,2,1]>(x)",
    "baked batch": f"s = {INTS([1, -1])} f = Reshape(x, s) y = Gemm<alpha=0.5>(f, m, b)",
    "batch merged with channels": f"s = {INTS([4, 42])} f = Reshape(x, s) g = Softmax<axis=0>(f) z = Shape(x) y = Reshape(g, z)",
    "batch moved inwards": "u = Transpose<perm=[2,0,1,3]>(x) v = LayerNormalization(u, e, e) y = Transpose<perm=[1,0,2,3]>(v)",
    "token for one sample": f"s = {INTS([1, 4, 1, 7])} k = Expand(e, s) y = Concat<axis=2>(k, x)",
    "split": "p, q = Split<axis=1, num_outputs=2>(x) g = Gelu(q) y = Mul(p, g)",
    "backward slice": f"s = {INTS([-1])} z = {INTS([-100])} a = {INTS([3])} k = {INTS([-2])} y = Slice(x, s, z, a, k)",
    "gather": f"i = {INTS([-1, 0, 2])} y = Gather<axis=1>(x, i)",
    "reflect": f'p = {INTS([0, 0, 2, 1, 0, 0, 1, 3])} y = Pad<mode="reflect">(x, p)',
    "pad channels": f"p = {INTS([0, 1, 0, 0, 0, 2, 0, -1])} y = Pad(x, p)",
    "shuffle": 'u = DepthToSpace<blocksize=2, mode="CRD">(x) v = SpaceToDepth<blocksize=2>(u) y = DepthToSpace<blocksize=2>(v)',
    "nearest": f's = {FLOATS([1.0, 1.0, 2.0, 1.5])} y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", s)',
    "nearest doubled": f's = {FLOATS([1.0, 1.0, 2.0, 4.0])} y = Resize(x, "", s)',
    "linear doubled": f's = {INTS([1, 4, 12, 7])} y = Resize<mode="linear">(x, "", "", s)',
    "corners doubled": f's = {INTS([1, 4, 12, 14])} y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", "", s)',
    "joined along the batch": "u = Relu(x) v = Concat<axis=-4>(x, u) w2 = Add(v, x) p, q = Split<num_outputs=2>(w2) y = Mul(p, q)",
    "lower rank broadcast": f"a = {INTS([0, 1])} u = ReduceMean<keepdims=0>(x, a) y = Sub(x, u)",
    "linear": f's = {INTS([1, 4, 9, 5])} y = Resize<mode="linear">(x, "", "", s)',
    "cubic": f's = {INTS([1, 4, 9, 9])} y = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(x, "", "", s)',
    "instance norm": "y = InstanceNormalization(x, c, c)",
    "reduce": f"a = {INTS([2, -1])} u = ReduceMean<keepdims=0>(x, a) y = HardSigmoid(u)",
    "reduce all": "u = ReduceMax(x) y = Div(x, u)",
    "top k": f"k = {INTS([3])} r = Round(x) v, i = TopK(r, k) y = GatherElements<axis=-1>(x, i)",
}  # fmt: skip


SCALES = "s = Constant<value=float[4] {1, 1, 2, 1.5}>()"
OLD_GRAPHS = {
    "attributes": (7, "p = Pad<pads=[0,0,1,1,0,0,1,1], value=2.0>(x) q = Clip<max=1.0>(p) y = Slice<starts=[1], ends=[-1], axes=[2]>(q)"),
    "flat softmax": (9, "y = Softmax<axis=2>(x)"),
    "upsample": (7, 'y = Upsample<scales=[1.0, 1.0, 2.0, 3.0], mode="linear">(x)'),
    "first resize": (10, f"{SCALES} y = Resize(x, s)"),
}  # fmt: skip
REGIONS = (
    "r = Constant<value=float[3,4] {0.5, 1, 6, 4.2, -3, 2, 2, 9, 3, 3, 3.2, 3.1}>() i = Constant<value_ints=[0,0,0]>()"
)
POSITIONS = "p = Constant<value=int64[1,6] {0, 1, 2, 8, 4, 3}>()"
FLAT = f"s = {INTS([1, 6, 28])} f = Reshape(x, s)"
RARER_GRAPHS = {
    "grouped attention": (23, "y = Attention<scale=0.3, softcap=2.0>(x, kv, kv, mask)"),
    "attention with a boolean mask": (23, "z = Constant<value_float=-0.8>() m2 = Greater(mask, z) y = Attention(x, kv, kv, m2)"),
    "causal attention in three axes": (23, f"{FLAT} y = Attention<is_causal=1, q_num_heads=2, kv_num_heads=2>(f, f, f)"),
    "attention with a cache": (23, 'p, q = Split<axis=1, num_outputs=2>(x) y, pk, pv = Attention<is_causal=1>(x, p, q, "", kv, kv)'),
    "attention weights": (23, 'out, pk, pv, y = Attention<is_causal=1, qk_matmul_output_mode=3>(x, kv, kv, "", kv, kv)'),
    "rotary": (23, f"{POSITIONS} y = RotaryEmbedding<rotary_embedding_dim=4>(x, cos, sin, p)"),
    "rotary interleaved": (23, f"{POSITIONS} {FLAT} y = RotaryEmbedding<interleaved=1, num_heads=7>(f, cos, sin, p)"),
    "grid sample": (20, 'y = GridSample<padding_mode="border">(x, grid)'),
    "old grid sample": (16, 'y = GridSample<mode="bicubic", align_corners=1>(x, grid)'),
    "regions": (16, f"{REGIONS} y = RoiAlign<output_height=2, output_width=3>(x, r, i)"),
    "old regions": (10, 'r = Constant<value=float[1,4] {1, 2, 9, 7}>() i = Constant<value=int64[1] {0}>() y = RoiAlign<mode="max", sampling_ratio=2, spatial_scale=0.5, output_width=2>(x, r, i)'),
    "local response": (13, "y = LRN<size=3, alpha=0.5, bias=2.0>(x)"),
    "lp pools": (18, "u = LpPool<kernel_shape=[2,3], pads=[0,1,1,1], p=3>(x) v = GlobalLpPool(x) y = Add(u, v)"),
    "sequence": (18, f"z = {INTS([1, 3])} s = SplitToSequence<axis=1>(x, z) i = Constant<value_int=-1>() y = SequenceAt(s, i)"),
    "quantized": (18, "s = Abs(c) z = Constant<value=int8[4] {0, 125, -126, 3}>() q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"),
    "rare activations": (18, "p = Celu<alpha=2.0>(x) q = Shrink<bias=0.1>(x) r = ThresholdedRelu(x) h = Hardmax<axis=1>(x) y = Mean(p, q, r, h)"),
    "fused activations": (18, "p = com.microsoft.BiasGelu(x, e) q = com.microsoft.FastGelu(p, e) y = com.microsoft.QuickGelu(q)"),
    "least": (18, "i = ArgMin<axis=1>(x) y = GatherElements<axis=1>(x, i)"),
}  # fmt: skip
CASES = {name: (20, body) for name, body in GRAPHS.items()} | OLD_GRAPHS | RARER_GRAPHS


def assert_runs_without_reading_values(module, expected, body):
    """Tensors on the meta device have no values, so a run fails wherever a GPU would have to synchronize."""
    if not any(OPERATORS[op].decides for op in re.findall(r"= ([\w.]+)", body) if op in OPERATORS):
        y = module.to("meta")(torch.empty(3, 4, 6, 7, device="meta"))
        assert y.is_meta and y.shape == expected.shape


@pytest.mark.parametrize(("opset", "body"), CASES.values(), ids=CASES)
def test_matches_onnx_runtime_at_another_batch_size(opset, body, tmp_path, device):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]> g (float[1,4,6,7] x) => (y) {{{body}}}'
    )
    for name, shape in WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(onnx.shape_inference.infer_shapes(model), tmp_path / "m.onnx")
    x = random.standard_normal((3, 4, 6, 7), np.float32)
    module = planc.torch.load(tmp_path / "m.onnx").to(device)

    [expected] = Session(tmp_path / "m.onnx", threads=1).run_samples({"x": x})

    inputs = torch.from_numpy(x).to(device).requires_grad_()
    found = module(inputs)
    found.square().sum().backward()

    np.testing.assert_allclose(found.detach().cpu(), expected, atol=1e-4)
    np.testing.assert_allclose(module(inputs[:1]).detach().cpu(), expected[: len(expected) // 3], atol=1e-4)
    assert inputs.grad.isfinite().all() and inputs.grad.any()
    assert_runs_without_reading_values(module, found, body)


SEQUENCE = "s = Reshape(x, #[1,6,28])  t = Transpose<perm=[1,0,2]>(s)"
BATCH_FIRST = "y = Transpose<perm=[2,0,1,3]>(out)"
LENGTH = "Constant<value=int32[1] {{{}}}>()".format
FUSED_GRAPHS = {
    "lstm": f'{SEQUENCE} n = {LENGTH(4)} out = LSTM<hidden_size=3, direction="bidirectional">(t, $w[2,12,28], $r[2,12,3], $b[2,24], n, $h[2,1,3], $c[2,1,3], $p[2,9]) {BATCH_FIRST}',
    "lstm states": f"{SEQUENCE} out, h, c = LSTM<hidden_size=3>(t, $w[1,12,28], $r[1,12,3]) y = Add(h, c)",
    "gru": f'{SEQUENCE} out = GRU<hidden_size=3, direction="reverse">(t, $w[1,9,28], $r[1,9,3], $b[1,18]) {BATCH_FIRST}',
    "gru as PyTorch has it": f"{SEQUENCE} out = GRU<hidden_size=3, linear_before_reset=1>(t, $w[1,9,28], $r[1,9,3], $b[1,18]) {BATCH_FIRST}",
    "rnn": f'{SEQUENCE} out = RNN<hidden_size=3, activations=["Relu"]>(t, $w[1,3,28], $r[1,3,3], $b[1,6]) {BATCH_FIRST}',
    "branches": "m = ReduceMean<keepdims=0>(x) z = Constant<value_float=0.03>() on = Greater(m, z) y = If(on) <then_branch = a () => (float[1,4,6,2] p) { k = Constant<value_float=2.0>() u = MatMul(x, $w[7,2]) p = Mul(u, k) }, else_branch = b () => (float[1,4,6,2] p) { k = Constant<value_float=3.0>() u = MatMul(x, $v[7,2]) p = Div(u, k) }>",
    "loop": 'last, each = Loop(#3, "", x) <body = a (int64 i, bool go, float[1,4,6,7] s) => (bool on, float[1,4,6,7] next, float[1,4,6,7] seen) { on = Identity(go) u = MatMul(s, $w[7,7]) next = Tanh(u) seen = Relu(u) }> sum = ReduceSum<keepdims=0>(each, #[0]) y = Add(last, sum)',
    "scan": "start = ReduceMax<keepdims=0>(x, #[2]) last, y = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[2], scan_input_directions=[1], scan_output_axes=[1], body = a (float[1,4,7] s, float[1,4,7] row) => (float[1,4,7] next, float[1,4,7] seen) { u = MatMul(s, $w[7,7]) next = Add(u, row) seen = Tanh(next) }>",
    "deformed": "o = Conv<pads=[1,0,1,0], strides=[2,1]>(x, $wo[24,4,3,2]) m = Conv<pads=[1,0,1,0], strides=[2,1]>(x, $wm[12,4,3,2]) y = DeformConv<pads=[1,0,1,0], strides=[2,1], group=2, offset_group=2>(x, $w[6,2,3,2], o, $b[6], m)",
    "convolution": 'y = com.microsoft.FusedConv<activation="LeakyRelu", activation_params=[0.3], pads=[1,1,1,1]>(x, $w[4,4,3,3], $b[4], x)',
    "gemm": 'f = Flatten(x) y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(f, $w[5,168], $b[5])',
    "product": "y = com.microsoft.FusedMatMul<alpha=0.5, transA=1>(x, $w[6,3])",
    "skip": f'{SEQUENCE} r = Relu(s) n, "", "", sum = com.microsoft.SkipLayerNormalization(s, r, $g[28], $h[28], $b[28]) y = com.microsoft.SkipSimplifiedLayerNormalization(n, sum, $k[28])',
    "embedding": f'{SEQUENCE} i = Constant<value=int32[1,6] {{0,1,1,0,1,0}}>() e, n = com.microsoft.EmbedLayerNormalization(i, i, $words[5,28], $places[9,28], $kinds[2,28], $g[28], $h[28], i) y = Mul(e, s)',
    "rotary": f"{SEQUENCE} q = MatMul(s, $w[28,8]) y = com.microsoft.RotaryEmbedding(q, #[2], $cos[9,2], $sin[9,2])",
    "attention": f"{SEQUENCE} n = {LENGTH(4)} y = com.microsoft.Attention<num_heads=2, qkv_hidden_sizes=[8,8,4]>(s, $w[28,20], $b[20], n)",
    "causal attention": f'{SEQUENCE} y, kept = com.microsoft.Attention<num_heads=2, unidirectional=1, scale=0.2>(s, $w[28,24], $b[24], "", $past[2,1,2,3,4])',
    "multi-head": f"{SEQUENCE} m = Constant<value=int32[1,6] {{1,1,0,1,1,0}}>() y = com.microsoft.MultiHeadAttention<num_heads=2>(s, s, s, $b[84], m)",
    "grouped": f'{SEQUENCE} q = MatMul(s, $w[28,64]) n = {LENGTH(5)} all = {LENGTH(6)} y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1, local_window_size=3>(q, "", "", "", "", n, all, $cos[9,8], $sin[9,8])',
}  # fmt: skip


@pytest.mark.parametrize("body", FUSED_GRAPHS.values(), ids=FUSED_GRAPHS)
def test_a_fused_operator_matches_and_all_its_weights_learn(body, tmp_path, device):
    model = build("(float[1,4,6,7] x) => (y)", body, opset=19)
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(model, tmp_path / "m.onnx")
    x = np.random.default_rng(0).standard_normal((3, 4, 6, 7), np.float32)
    module = planc.torch.load(tmp_path / "m.onnx").to(device)

    found = module(torch.from_numpy(x).to(device))
    found.square().sum().backward()

    np.testing.assert_allclose(found.detach().cpu(), Session(tmp_path / "m.onnx").run_samples({"x": x})[0], atol=1e-4)
    weights = set(re.findall(r"\$(\w+)", body)) - {"cos", "sin", "past"} - ({"h", "c"} if "LSTM" in body else set())
    assert {name for name, weight in module.named_parameters() if weight.grad.any()} == weights
    assert_runs_without_reading_values(module, found, body)


def test_whatever_has_a_pruning_rule_is_translated():
    """The rules for quantized operators only refuse, and those of planc's own domain stand for If, Loop and Scan."""
    real = {op for op in RULES if op.rpartition(".")[0] in ("", "com.microsoft") and RULES[op].__name__ != "quantized"}
    assert not real - OPERATORS.keys()
