"""int8 never gives a wrong output silently, and a precision that fails never ends the run."""

import logging
import pickle
from contextlib import ExitStack

import numpy as np
import onnx
import pytest

import planc
from planc.compiler.driver import open_context
from planc.formats.lock import read_request
from planc.graph.load import load
from planc.measure.prices import Prices
from planc.passes.int8 import pricing, selection
from planc.passes.int8.reasons import describe_precisions
from planc.runtime.session import Session
from tests.passes.test_int8 import FIRST, INT8_PLAN, LAST, MLP, PICTURES, kernels, quantized, tokens
from tests.support import build, operand, operators_of, pictures, relative_error

THREE_LAYERS = FIRST + "r = Relu(a)\nb = Conv(r, $wb[16,16,1,1], $bb[16])\nm = Relu(b)" + LAST
LSTM = """t = Transpose<perm=[1,0,2]>(x)
states, hidden, cell = LSTM<hidden_size=16, direction="bidirectional">(t, $wi[2,64,32], $wr[2,64,16], $wb[2,128]{})
joined = Add(states, {})
y = Transpose<perm=[2,0,1,3]>(joined)"""
INITIAL_STATE = ', "", h0, h0'


def build_lstm(initial_state="", state="hidden"):
    prefix = "s = Slice(x, #[0, 0], #[2, 16], #[1, 2])\np = Tanh(s)\nh0 = Transpose<perm=[1,0,2]>(p)\n"
    body = prefix * bool(initial_state) + LSTM.format(initial_state, state)
    weights = {name: np.random.default_rng(0).normal(0, 0.2, (2, 64, size)) for name, size in (("wi", 32), ("wr", 16))}
    return build("(float[N,T,32] x) => (float[N,T,2,16] y)", body, **weights)


@pytest.fixture
def open_selection():
    """Opens the arguments of `iterate_precisions`, for a device on which int8 halves each layer's time."""
    with ExitStack() as stack:

        def open_arguments(model, data, **fields):
            context = stack.enter_context(open_context(read_request(INT8_PLAN | fields), load(model), data, None))
            times = {node.name: 1.0 for node in model.graph.node if node.op_type in ("Conv", "MatMul")}
            return context, Prices(context.original, times, dict.fromkeys(times, 0.5)), context.evaluators.validation

        yield open_arguments


@pytest.mark.parametrize("outlier", [1e4, np.inf, np.nan])
@pytest.mark.parametrize(
    ("model", "activations"),
    [
        (build("(float[N,T,32] x) => (float[N,T,32] y)", MLP), "dynamic"),
        (build("(float[N,T,32] x) => (float[N,T,32] y)", MLP), "static"),
        (build_lstm(), "dynamic"),
        (build_lstm(INITIAL_STATE), "dynamic"),
    ],
    ids=["dynamic", "static", "lstm", "lstm_with_state"],
)
def test_a_row_does_not_depend_on_the_rest_of_its_batch(model, activations, outlier):
    session, batch = Session(quantized(model, tokens(32), activations=activations).model), tokens(4, seed=1)["x"]
    [alone] = session.run({"x": batch[1:2]})
    batch[0, 5] = outlier
    np.testing.assert_allclose(session.run({"x": batch})[0][1:2], alone, atol=1e-5)


def test_positions_that_are_nan_until_the_model_masks_them_spoil_no_other():
    body = "root = Sqrt(x)\nh = MatMul(root, $w[32,32])\ninvalid = IsNaN(h)\ny = Where(invalid, $zero[], h)"
    model, data = build("(float[N,T,32] x) => (float[N,T,32] y)", body, zero=0.0), {"x": np.abs(tokens(32)["x"])}
    data["x"][:, 8:] = -1
    assert relative_error(quantized(model, data), model, data) < 0.03


@pytest.mark.parametrize(
    ("initial_state", "state", "scales"), [("", "hidden", "tensor"), (INITIAL_STATE, "cell", "channel")]
)
def test_an_lstm_runs_on_integers(initial_state, state, scales, tmp_path):
    model = build_lstm(initial_state, state)
    result = quantized(model, tokens(32), lstm_scales=scales)
    assert kernels(result, tmp_path)["DynamicQuantizeLSTM"] == 1
    assert relative_error(result, model, tokens(8, seed=1)) < 0.03


@pytest.mark.parametrize(
    ("between", "has_integer_kernel"),
    [
        ("AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>(a)", True),
        ("AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(a)", False),
        ("AveragePool<kernel_shape=[2,2], dilations=[1,1]>(a)", True),
        ("AveragePool<kernel_shape=[2,2], dilations=[2,2]>(a)", False),
        ("MaxPool<kernel_shape=[3,3], strides=[2,2], dilations=[2,2], ceil_mode=1>(a)", True),
        ('Resize<mode="cubic">(a, "", "", #[1,16,8,8])', False),
        ('Resize<axes=[2,3]>(a, "", "", #[8,8])', False),
        ('Resize<mode="linear">(a, "", $scales[4])', False),
        ('Resize<coordinate_transformation_mode="tf_crop_and_resize">(a, $roi[8], "", #[1,16,8,8])', False),
    ],
)
def test_attributes_that_an_integer_kernel_lacks_are_removed_or_stay_float(between, has_integer_kernel, tmp_path):
    constants = {"scales": [1, 1, 2, 2], "roi": [0, 0, -0.5, -0.5, 1, 1, 1.5, 1.5]}
    model = build(PICTURES.replace("N", "1"), f"{FIRST}m = {between}{LAST}", opset=19, **constants)
    result = quantized(model, refit=not has_integer_kernel)
    assert relative_error(result, model, pictures(8, seed=1)) < 0.05
    assert kernels(result, tmp_path)["QuantizeLinear"] == 2 - has_integer_kernel


def test_a_float16_model_is_quantized_and_keeps_its_types(tmp_path):
    model = build(PICTURES.replace("float", "float16"), THREE_LAYERS)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype("f2"), tensor.name))
    for node in model.graph.node:
        node.ClearField("name")
    data = {"x": pictures(32)["x"].astype(np.float16)}
    result = quantized(model, data, floats=["y"])
    assert kernels(result, tmp_path)["QLinearConv"] == 2
    assert relative_error(result, model, {"x": data["x"][:2]}) < 0.05


def test_keep_float_layers_stay_float_inside_the_runtime_too(open_selection, tmp_path):
    model = build(PICTURES, THREE_LAYERS)
    result = quantized(model, floats=["b"])
    assert kernels(result, tmp_path)["QLinearConv"] == 2

    context, prices, evaluator = open_selection(model, pictures(32), keep_float=["b*"])
    section = next(selection.iterate_precisions(context, prices, evaluator)).section(context.original)
    assert section.reasons["b"] == "keep_float"
    assert describe_precisions(context.original, section)["b"] == "keep_float names it"
    assert operand(planc.apply(INT8_PLAN | {"keep_float": ["b"]}, model, data=pictures(32)).model, "b", 1).dtype == "f4"


def test_keep_float_must_match_a_layer():
    with pytest.raises(planc.InputError, match="'head' matches no layer"):
        planc.apply(INT8_PLAN | {"keep_float": ["head"]}, build(PICTURES, THREE_LAYERS), data=pictures(32))


def test_a_model_that_int8_ruins_stays_float():
    """The output is a small difference of two large values."""
    body = "y = MatMul(x, $w[32,4])"
    weight = np.random.default_rng(0).normal(size=(32, 4))
    model = build("(float[N,T,32] x) => (float[N,T,4] y)", body, w=weight - weight.mean(0))
    result = planc.apply(INT8_PLAN, model, data={"x": tokens(64)["x"] + 1000})
    assert result.lock.int8 is None
    assert "The model stays float: int8 loses" in result.text()


def test_a_layer_whose_int8_form_fails_is_isolated(open_selection, monkeypatch, caplog):
    def fail_on_up(model, section, dataset):
        if "up" not in section.floats:
            raise RuntimeError("no kernel")
        return quantize(model, section, dataset)

    quantize = selection.quantize
    monkeypatch.setattr(Prices, "float_rate", 0.0)  # Conversions and dynamic ranges are free.
    monkeypatch.setattr(selection, "quantize", fail_on_up)
    with caplog.at_level(logging.DEBUG, "planc"):
        precision = next(
            selection.iterate_precisions(
                *open_selection(build("(float[N,T,32] x) => (float[N,T,32] y)", MLP), tokens(32))
            )
        )
    assert precision.template.reasons == {"up": "sensitive"}
    assert "no kernel" in caplog.text
    assert pickle.loads(pickle.dumps(precision)) == precision


def test_the_baseline_leaves_box_decoding_in_float_and_replays(open_selection):
    head = "boxes = Conv(a, $wb[4,16,1,1])\npixels = Mul(boxes, $stride[])\nlogits = Conv(a, $wl[2,16,1,1])\n"
    model = build(PICTURES, FIRST + head + "scores = Sigmoid(logits)\ny = Concat<axis=1>(pixels, scores)", stride=640.0)
    context, prices, evaluator = open_selection(model, pictures(32))
    baseline = selection.find_baseline(context, prices, evaluator, max_drop=0.01)
    assert baseline.is_candidate

    result = quantized(model, pictures(32), **baseline.section(context.original).model_dump(exclude_unset=True))
    expected, actual = (Session(each).run(pictures(4, seed=1))[0][:, 4:] for each in (model, result.model))
    assert np.abs(actual - expected).mean() < 0.01
    assert operators_of(result)["QuantizeLinear"] == 4


def test_the_rare_high_logits_of_a_last_layer_are_not_clipped():
    """As in a detector: nearly all logits are far below zero, and a few more samples hold higher ones."""
    body = "logits = Conv(x, $w[1,3,1,1], $b[1])\nrows = Reshape(logits, #[0,1,-1])\ny = Sigmoid(rows)"
    model = build("(float[N,3,64,64] x) => (float[N,1,4096] y)", body, w=10 / 3, b=-20.0)
    samples = np.random.default_rng(0).uniform(-2, 1, (48, 3, 64, 64)).astype(np.float32)
    samples[:, 0, 0, 0], samples[:, 1:, 0, 1] = 2.5, 2.5
    samples[::8, :, 0, 2] = 2.03
    unseen = np.full_like(samples[:1], 2.2)
    assert Session(quantized(model, {"x": samples}).model).run({"x": unseen})[0].min() > 0.8


def test_an_output_of_integers_is_kept():
    model = build(
        "(float[N,3,16,16] x) => (int64[N,16,16] labels)", THREE_LAYERS + "\nlabels = ArgMax<axis=1, keepdims=0>(y)"
    )
    expected, actual = (Session(each).run(pictures(4, seed=1))[0] for each in (model, quantized(model).model))
    assert np.mean(actual == expected) > 0.95


def test_nothing_is_timed_for_a_budget_with_a_profile(tmp_path, monkeypatch):
    model = build(PICTURES, THREE_LAYERS)
    planc.profile(model, tmp_path / "profile.json", prunings=1)
    monkeypatch.setattr(pricing, "measure_prices", None)
    budget = {"kind": "budget", "max_flops": 0.9, "profile": str(tmp_path / "profile.json")}
    plan = INT8_PLAN | {"use": ["channels", "int8"], "allocation": budget, "align": 1}
    assert planc.apply(plan, model, data=pictures(64)).lock.int8


def test_the_baseline_leaves_computed_resize_scales_in_float():
    resize = 'scales = Concat<axis=0>($ones[2], $twos[2])\nm = Resize<mode="nearest">(a, "", scales)'
    model = build(PICTURES, FIRST + resize + LAST, ones=1.0, twos=2.0)
    result = quantized(model, pictures(16), activations="static", baseline="minmax")
    assert relative_error(result, model, pictures(4, seed=1)) < 0.1
