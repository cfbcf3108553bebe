"""A layer counts the same however it is written, and what cannot be counted is never silent."""

import numpy as np
import pytest

import planc
from planc.base.errors import InputError
from tests.fused import build_fused, case
from tests.support import build, run

CODES, BYTES, SUMS = np.int8(3), np.uint8(3), np.int32(3)
STORED = {"fc.weight_quantized": CODES, "fc.bias_quantized": SUMS, "z": CODES, "u": BYTES, "zs": SUMS, "packed": BYTES}
VECTORS, MAPS = "(float[5,32] x) => (float y)", "(float[1,4,6,6] x) => (float y)"
MATRIX, KERNEL = "$fc.weight_quantized[32,16]", "$fc.weight_quantized[16,4,3,3]"
QUANTIZED = "q = QuantizeLinear(x, $s[], $u[])\n"
DYNAMIC = "q, scale, zero = DynamicQuantizeLinear(x)\n"
RESCALED = "\nreal = Cast<to=1>(p)\nboth = Mul(scale, $ws[{}])\nr = Mul(real, both)\n"


def rows(signature, body):
    report = planc.report(build_fused(signature, body, 21, **STORED))
    assert not report.traced.observed
    return [(layer.name, layer.figures.width, layer.figures.params, layer.figures.macs) for layer in report.layers]


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, $fc.weight[32,16])\ny = Add(p, $b[16])",
        "p = MatMul(x, $fc.weight[32,16])\ny = ms.BiasGelu(p, $b[16])",
        'y = ms.FusedGemm<activation="Relu", transB=1>(x, $fc.weight[16,32], $b[16])',
        f"{DYNAMIC}p = MatMulInteger(q, {MATRIX}, zero){RESCALED.format(16)}y = Add($b[16], r)",
        f"""w = DequantizeLinear({MATRIX}, $ws[16])
        p = MatMul(x, w)
        q = QuantizeLinear(p, $s[], $u[])
        r = DequantizeLinear(q, s, u)
        b = DequantizeLinear<axis=0>($fc.bias_quantized[16], $bs[16])
        y = Add(r, b)""",
        f'y = ms.DynamicQuantizeMatMul(x, {MATRIX}, $ws[16], "", $b[16])',
        f'{DYNAMIC}y = ms.MatMulIntegerToFloat(q, {MATRIX}, scale, $ws[16], zero, "", $b[16])',
        f"{QUANTIZED}y = ms.QGemm(q, s, u, {MATRIX}, s, $z[], $fc.bias_quantized[16])",
        f"""{QUANTIZED}p = QLinearMatMul(q, s, u, {MATRIX}, s, $z[], s, u)
        a = ms.QLinearAdd(p, s, u, $packed[16], s, u, s, u)
        y = DequantizeLinear(a, s, u)""",
        'y = ms.MatMulNBits<K=32, N=16, bits=4, block_size=16>(x, $packed[16,2,8], $ws[32], "", "", $fc.bias[16])',
    ],
)
def test_a_linear_layer(body):
    assert rows(VECTORS, body) == [("fc", 16, 32 * 16 + 16, 5 * 32 * 16)]


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv(x, $fc.weight[16,4,3,3], $b[16])",
        'y = ms.FusedConv<activation="Relu">(x, $fc.weight[16,4,3,3], $b[16])',
        f"""w = DequantizeLinear<axis=0>({KERNEL}, $ws[16])
        b = DequantizeLinear<axis=0>($fc.bias_quantized[16], $bs[16])
        y = Conv(x, w, b)""",
        f"{DYNAMIC}p = ConvInteger(q, {KERNEL}, zero){RESCALED.format('16,1,1')}y = Add(r, $b[16,1,1])",
        f"{QUANTIZED}p = QLinearConv(q, s, u, {KERNEL}, s, $z[], s, u, $zs[16])\ny = DequantizeLinear(p, s, u)",
    ],
)
def test_a_convolution(body):
    assert rows(MAPS, body) == [("fc", 16, 16 * 36 + 16, 16 * 16 * 36)]


def test_layers_of_one_module_are_numbered_alike_whichever_are_quantized():
    first = (
        "p = MatMul(x, $wa[32,16])",
        f"p = ms.DynamicQuantizeMatMul(x, {MATRIX.replace('fc.weight_quantized', 'z')}, $s[])",
    )
    for line in first:
        model = build_fused(VECTORS, f"{line}\ny = MatMul(p, $wb[16,4])", **STORED)
        for node in model.graph.node:
            node.name = f"/block/{node.name}"
        assert [(row.name, row.figures.width) for row in planc.report(model).layers] == [("block", 16), ("block#2", 4)]


@pytest.mark.parametrize(
    ("name", "row", "params", "macs"),
    [
        ("Attention", "o", 16 * 96 + 96, 6 * 16 * 96 + 2 * 6 * 6 * 32),
        ("Attention with narrow keys", "o", 8 * 64 + 64, 6 * 8 * 64 + 6 * 6 * (16 + 32)),
        ("MultiHeadAttention", "o", 96, 2 * 6 * 6 * 32),
        ("GroupQueryAttention", "o", 0, 2 * 6 * 6 * 32),
        ("packed GroupQueryAttention", "o", 0, 2 * 6 * 6 * 32),
    ],
)
def test_fused_attention(name, row, params, macs):
    figures = next(layer.figures for layer in planc.report(case(name)).layers if layer.name == row)
    assert (figures.params, figures.macs) == (params, macs)


@pytest.mark.parametrize(
    ("body", "params"),
    [
        ("e = Gather($packed[100,32], ids)\nf = DequantizeLinear(e, $s[], $u[])", 3200),
        ("f = ms.GatherBlockQuantized<block_size=16>($packed[100,16], ids, $s[100,2])", 3200),
        ("e = Gather($words[100,32], ids)\np = Gather($places[40,32], #[0,1,2,3,4])\nf = Add(e, p)", 3200 + 1280),
        ("e = Gather($words[100,32], ids)\np = Slice($places[40,32], #[0], #[5])\nf = Add(e, p)", 3200 + 1280),
        ("e = Gather($words[100,32], ids)\nf = Add(e, $places[1,5,32])", 3200 + 160),
        ("e = Gather($words[100,32], ids)\nt = Transpose(words)\ng = MatMul(e, t)\nf = MatMul(g, words)", 3200),
        ('f, m = ms.EmbedLayerNormalization(ids, "", $words[100,32], $places[40,32], "", $g[32], $b[32])', 4544),
    ],
)
def test_tables_count_whole_and_once(body, params):
    model = build_fused("(int32[1,5] ids) => (float y)", f"{body}\ny = MatMul(f, $w[32,4])", 21, **STORED)
    assert planc.report(model).totals.params == params + 32 * 4


@pytest.mark.parametrize(
    ("weight", "params"),
    [
        ("w = ConstantOfShape<value=float[1] {0.5}>(#[32,16])", 512),
        ("w = MatMul($a[32,2], $b[2,16])", 64 + 32),
        ("low = MatMul($a[32,2], $b[2,16])\nscaled = Mul(low, $alpha[])\nw = Add($base[32,16], scaled)", 512 + 96),
        ("n = ReduceL2($v[32,16], #[0])\nd = Div(v, n)\nw = Mul(d, $g[16])", 512 + 16),
    ],
)
def test_a_computed_weight_counts_as_what_it_is_made_of(weight, params):
    assert rows(VECTORS, f"{weight}\ny = MatMul(x, w)") == [("y", 16, params, 5 * 32 * 16)]


def test_a_shared_layer_counts_once_and_a_vector_that_other_layers_share_each_time():
    body = "a = Conv(x, $w[4,4,1,1], $b[4])\ncopy = Identity(w)\nc = Conv(a, copy, b)\ny = Conv(c, $v[4,4,1,1], b)"
    assert [params for _, _, params, _ in rows(MAPS, body)] == [20, 0, 20]


@pytest.mark.parametrize(
    ("last", "limits", "named"),
    [
        ("custom.Dense(b, $big[32,64])", ("max_flops", "max_params"), "custom.Dense"),
        ("custom.FlashAttention(b, b, b)", ("max_flops",), "custom.FlashAttention"),
        ('Einsum<equation="ab,cb,db->acd">(b, b, b)', ("max_flops",), "Einsum"),
        ("custom.Activation(b, $slope[])", (), ""),
    ],
)
def test_a_budget_on_a_count_that_misses_a_layer_is_refused(last, limits, named):
    model = build(VECTORS, f"a = MatMul(x, $wa[32,64])\nb = MatMul(a, $wb[64,32])\ny = {last}")
    for limit in ("max_flops", "max_params"):
        plan = {"version": 1, "allocation": {"kind": "budget", limit: 0.6}}
        if limit in limits:
            with pytest.raises(InputError, match=f"{limit}.*{named} ×1"):
                planc.apply(plan, model, verify=False)
        else:
            result = planc.apply(plan, model, verify=False)
            assert result.after.macs <= 0.6 * result.before.macs


def test_learned_positions_may_be_a_map():
    assert planc.report(build(MAPS, "a = Conv(x, $w[8,4,1,1])\ny = Add(a, $places[1,8,6,6])")).totals.params == 32 + 288


def test_layers_that_run_on_learned_queries_count_once_and_sines_and_zeros_never():
    body = """
        waves = Sin($places[5,32])
        start = Add($zeros[1,5,32], $queries[1,5,32])
        product = MatMul(start, $w[32,32])
        state = Add(product, $b[32])
        keys = Add(x, waves)
        turned = Transpose<perm=[0,2,1]>(keys)
        scores = MatMul(state, turned)
        mixed = MatMul(scores, x)
        y = Add(mixed, state)"""
    totals = planc.report(build("(float[1,5,32] x) => (float[1,5,32] y)", body, zeros=0.0)).totals
    assert (totals.params, totals.macs) == (5 * 32 + 32 * 32 + 32, 5 * 32 * 32 + 2 * 5 * 5 * 32)


@pytest.mark.parametrize(
    ("weight_count", "body"),
    [
        (16 * 4 * 9, "s = Reshape(style, #[1,4,1,1])\nk = Mul($w[16,4,3,3], s)\ny = Conv(x, k)"),
        (
            16 * 4 * 9,
            """s = Reshape(style, #[1,1,4,1,1])
            equalized = Mul($w[1,16,4,3,3], $gain[])
            modulated = Mul(equalized, s)
            norm = ReduceL2(modulated, #[2,3,4])
            demodulated = Div(modulated, norm)
            swapped = Transpose<perm=[0,2,1,3,4]>(demodulated)
            k = Reshape(swapped, #[4,16,3,3])
            y = ConvTranspose(x, k)""",
        ),
        (6 * 4, "k = Mul($w[6,4], style)\ny = MatMul(x, k)"),
        (0, "rotated = Mul(x, $cosines[6,6])\ny = MatMul(rotated, x)"),
    ],
)
def test_a_weight_that_an_input_modulates_counts_for_its_layer(weight_count, body):
    report = planc.report(build("(float[1,4,6,6] x, float[1,4] style) => (float y)", body))
    assert [layer.figures.params for layer in report.layers] == [weight_count]


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_a_ceil_mode_window_that_starts_in_the_padding_is_not_counted(op):
    body = f"p = {op}<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)\ny = Conv(p, $w[1,1,1,1])"
    model = build("(float[1,1,5,5] x) => (float[1,1,H,W] y)", body, opset=18)
    assert planc.report(model).totals.macs == run(model).size == 9


@pytest.mark.parametrize(
    "body",
    [
        'p = Resize(x, "", $scales[4])',
        'p = ConvTranspose<auto_pad="SAME_LOWER", strides=[1,2], output_padding=[0,1]>(x, $t[1,1,3,3])',
    ],
)
def test_sizes_are_those_of_the_runtime_where_onnx_infers_others(body):
    signature = "(float[1,1,10,10] x) => (float[1,1,H,W] y)"
    model = build(signature, f"{body}\ny = Conv(p, $w[1,1,1,1])", scales=[1, 1, 1.3, 0.7])
    assert planc.report(model).layers[-1].figures.macs == run(model).size
