"""Quantized models follow their originals, on the runtime's integer kernels and on every processor."""

import platform
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest

import planc
from planc.runtime.session import Session
from tests.support import build, operand, operators_of, pictures, relative_error, replay

PICTURES = "(float[N,3,16,16] x) => (float[N,C,H,W] y)"
FIRST = "a = Conv<pads=[1,1,1,1]>(x, $wa[16,3,3,3], $ba[16])\n"
LAST = "\ny = Conv(m, $wy[8,16,1,1], $by[8])"
MLP = "up = MatMul(x, $w1[32,64])\nb = Add(up, $b1[64])\nr = Relu(b)\ny = MatMul(r, $w2[64,32])"
INT8_PLAN = {"version": 1, "use": ["int8"], "task": "regression"}


def quantized(model, data=None, **section):
    return replay(
        model,
        pictures(64) if data is None else data,
        int8={"scheme": "onnxruntime-x86", "activations": "dynamic", **section},
    )


def kernels(result, folder):
    Session(result.model, profile_in=folder).native.end_profiling()
    return Counter(node.op_type for node in onnx.load(folder / "kernels.onnx", load_external_data=False).graph.node)


def tokens(count, seed=0, outlier=1):
    values = np.random.default_rng(seed).normal(size=(count, 12, 32)).astype(np.float32)
    values[..., 3] *= outlier
    return {"x": values}


@pytest.mark.parametrize(
    "between",
    [
        "m = Relu(a)",
        "m = Clip(a, $zero[], $one[])",
        "m = LeakyRelu(a)",
        "s = Sigmoid(a)\nm = Mul(a, s)",
        "g = HardSigmoid<alpha=0.16666667>(a)\nm = Mul(a, g)",
        "r = Relu(a)\nd = Conv<group=16, pads=[1,1,1,1]>(r, $wd[16,1,3,3])\ns = Add(a, d)\nm = Relu(s)",
        "r = Relu(a)\nm = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)",
        "p = GlobalAveragePool(a)\nc = Conv(p, $wc[16,16,1,1], $bc[16])\ng = HardSigmoid(c)\nm = Mul(g, a)",
        "p, q = Split<axis=1, num_outputs=2>(a)\nc = Conv(q, $wc[8,8,1,1])\nm = Concat<axis=1>(p, c)",
        'r = Relu(a)\ns = Add(r, $shift[16,1,1])\nm = Resize<mode="nearest">(s, "", $scales[4])',
    ],
)
def test_what_lies_between_convolutions_runs_on_integers_too(between, tmp_path):
    model = build(PICTURES, FIRST + between + LAST, zero=0.0, one=1.0, scales=[1, 1, 2, 2])
    result = quantized(model)
    assert relative_error(result, model, pictures(8, seed=1)) < 0.05
    found = kernels(result, tmp_path)
    assert (found["QLinearConv"], found["QuantizeLinear"]) == (operators_of(model)["Conv"], 1)
    assert found["DequantizeLinear"] == 1
    assert (result.after.macs, result.after.params) >= (result.before.macs, result.before.params)


def test_named_layers_stay_float(tmp_path):
    model = build(PICTURES, FIRST + "m = Relu(a)" + LAST)
    result = quantized(model, floats=["a"])
    assert operand(result.model, "a", 1).dtype == np.float32
    assert kernels(result, tmp_path)["QLinearConv"] == 1


def test_a_head_that_joins_pixels_and_scores_stays_float():
    body = (
        FIRST
        + """
        boxes = Conv(a, $wb[4,16,1,1])
        pixels = Mul(boxes, $stride[])
        logits = Conv(a, $wl[2,16,1,1])
        scores = Sigmoid(logits)
        y = Concat<axis=1>(pixels, scores)"""
    )
    model, feeds = build(PICTURES, body, stride=640.0), pictures(4, seed=1)
    expected, found = (Session(each).run(feeds)[0][:, 4:] for each in (model, quantized(model).model))
    assert np.abs(found - expected).mean() < 0.01


def test_a_range_leaves_out_what_the_activation_hides():
    """Half of the channels are far below zero, where SiLU is flat."""
    model = build(PICTURES, FIRST + "s = Sigmoid(a)\nm = Mul(a, s)" + LAST, ba=[0, -300] * 8)
    assert relative_error(quantized(model), model, pictures(8, seed=1)) < 0.05


def test_a_refit_makes_up_for_rounding_that_a_later_layer_amplifies():
    """One loud channel leaves the others few codes."""
    body = FIRST + "g = HardSigmoid<alpha=0.16666667>(a)\nh = Mul(a, g)\nm = Conv<group=16>(h, $wd[16,1,1,1], $bd[16])"
    loudness = np.array([30] + [0.05] * 15)[:, None, None, None]
    first = np.random.default_rng(0).normal(0, 0.3, (16, 3, 3, 3)) * loudness
    model, unseen = build(PICTURES, body + LAST, wa=first, wd=1 / loudness), pictures(8, seed=1)
    plain, refitted = (relative_error(quantized(model, refit=refit), model, unseen) for refit in (False, True))
    assert refitted < 0.8 * plain


def test_a_dead_filter_keeps_its_bias():
    model = build(PICTURES, FIRST + "m = Relu(a)" + LAST, wa=1e-12, ba=np.linspace(0, 2, 16))
    assert relative_error(quantized(model), model, pictures(4, seed=1)) < 0.03


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_matrix_products_run_on_integers(activations, tmp_path):
    model = build("(float[N,T,32] x) => (float[N,T,32] y)", MLP)
    result = quantized(model, tokens(64), activations=activations)
    assert relative_error(result, model, tokens(8, seed=1)) < 0.04
    assert not kernels(result, tmp_path).keys() & {"MatMul", "Gemm", "FusedMatMul", "FusedGemm"}
    assert (result.after.macs, result.after.params) == (result.before.macs, result.before.params)


def test_smoothing_moves_an_outlier_into_the_weights():
    weights = np.random.default_rng(0).normal(0, 0.2, (32, 64))
    weights[3] /= 100
    model, data = build("(float[N,T,32] x) => (float[N,T,32] y)", MLP, w1=weights), tokens(64, outlier=100)
    plain, smooth = (quantized(model, data, smoothed=names) for names in ([], ["up"]))
    unseen = tokens(8, seed=1, outlier=100)
    assert relative_error(smooth, model, unseen) < 0.3 * relative_error(plain, model, unseen)


def test_only_the_inputs_with_outliers_are_smoothed():
    weights = np.random.default_rng(0).normal(0, 0.2, (32, 64))
    weights[3] /= 100
    model = build("(float[N,T,32] x) => (float[N,T,32] y)", MLP, w1=weights)
    result = planc.apply(INT8_PLAN, model, data=tokens(256, outlier=100))
    assert result.lock.int8.smoothed == ["up"]
    assert relative_error(result, model, tokens(8, seed=1, outlier=100)) < 0.05


@pytest.mark.parametrize(
    "between",
    [
        "m = Relu(a)",
        "r = LeakyRelu(a)\nm = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)",
        "r = Relu(a)\nd = Conv<group=16, pads=[1,1,1,1]>(r, $wd[16,1,3,3])\ns = Add(r, d)\nm = Relu(s)",
    ],
)
def test_a_loud_channel_leaves_the_others_their_codes(between):
    loudness, random = np.array([200] + [1] * 15)[:, None, None, None], np.random.default_rng(0)
    first, last = random.normal(0, 0.3, (16, 3, 3, 3)), random.normal(0, 0.3, (8, 16, 1, 1))
    model = build(PICTURES, FIRST + between + LAST, wa=first * loudness, ba=0.0, wy=last / loudness.swapaxes(0, 1))
    assert relative_error(quantized(model), model, pictures(8, seed=1)) < 0.06


@pytest.mark.parametrize("product", ["Gemm<transB=1, alpha=2.0, beta=0.5>(x, $w[8,32], $b[8])", "Gemm(x, $w[32,8])"])
@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_gemm_keeps_its_attributes(product, activations):
    model, data = build("(float[N,32] x) => (float[N,8] y)", f"y = {product}"), {"x": tokens(16)["x"].reshape(-1, 32)}
    assert relative_error(quantized(model, data, activations=activations), model, data) < 0.03


def test_an_old_opset_is_raised_and_it_says_so():
    model = build(PICTURES, FIRST + "m = Clip<min=0.0, max=6.0>(a)" + LAST, opset=10)
    result = quantized(model)
    assert "opset was raised from 10 to 13" in result.text()
    assert relative_error(result, model, pictures(8, seed=1)) < 0.05


def test_int8_require_splits():
    with pytest.raises(planc.InputError, match="'int8' needs samples"):
        planc.apply({"version": 1, "use": ["int8"]}, build(PICTURES, FIRST + "m = Relu(a)" + LAST))


def test_a_plan_of_ratios_can_use_int8_and_its_lock_replays():
    model, data = build(PICTURES, FIRST + "m = Relu(a)" + LAST), pictures(64)
    plan = {"version": 1, "use": ["channels", "int8"], "layers": {"a": 0.5}, "task": "regression"}
    result = planc.apply(plan, model, data=data)
    assert result.lock.kept
    assert operators_of(result)["QuantizeLinear"]
    assert planc.apply(result.lock, model, data=data).model == result.model
    again = planc.apply(plan | {"layers": {"a": 0.5}}, result.model, data=data)
    assert again.lock.int8 is None
    assert again.after.macs < result.after.macs


@pytest.mark.skipif(not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user on x86")
def test_a_processor_without_vnni_computes_the_same(tmp_path):
    """Equal weights on inputs near the top of their range are the worst case for its 16-bit sums."""
    body = FIRST + "r = Relu(a)\nm = Conv<group=16>(r, $wd[16,1,3,3])" + LAST
    model, feeds = build(PICTURES, body, wa=0.01, ba=5.0, wd=1.0, wy=1.0), pictures(2, seed=1)
    onnx.save(quantized(model).model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", feeds["x"])
    script = (
        "import numpy, onnxruntime\n"
        "numpy.save('y', onnxruntime.InferenceSession('m.onnx').run(None, {'x': numpy.load('x.npy')})[0])"
    )
    subprocess.run(
        ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True
    )
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), Session(model).run(feeds)[0], rtol=0.02)
