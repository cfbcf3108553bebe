"""Raising the opset preserves a model's outputs, also where onnx's converter fails or changes them."""

import numpy as np
import onnx
import pytest

import planc
from planc.graph import opsets
from planc.graph.load import load
from planc.graph.save import to_proto
from planc.runtime.session import Session
from tests.support import build, norm, operators_of, pictures, relative_error, replay, uniform, widths

SCALES = {"up": [1, 1, 1.5, 2.3], "down": [1, 1, 0.6, 0.7], "mixed": [1, 1, 0.6, 1.7]}
TF_RESIZE = 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn"{}>(x, $roi[0], $mixed[4])'
BRANCHES = "then_branch=a() => (float[] s) {s = Resize(x, $down[4])}, else_branch=b() => (float[] t) {t = Relu(x)}"


def build_model(opset, body):
    return build("(float[N,4,H,W] x) => (float[] y)", body, opset=opset, **SCALES)


def convert_model(model, version=13):
    graph = opsets.raise_opset(load(model).graph, version)
    return to_proto(graph.written, graph.store)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, f"y = BatchNormalization<spatial=0, epsilon=0.1>(x, {norm('n', '4,8,8')})"),
        (7, 'y = Upsample<mode="linear", scales=[1.0,1.0,1.5,2.0]>(x)'),
        (9, "y = Upsample(x, $up[4])"),
        *((10, f"y = Resize(x, ${scales}[4])") for scales in SCALES),
        (10, "s = Abs($mixed[4])\ny = Resize(x, s)"),
        (10, 'y = Resize<mode="linear">(x, $mixed[4])'),
        (10, f"n = Size(x)\nc = Greater(n, #0)\ny = If<{BRANCHES}>(c)"),
        (11, TF_RESIZE.format("")),
        (11, TF_RESIZE.format(', nearest_mode="floor"')),
        *((11, f"y = {op}<axis=2>(x)") for op in ("Softmax", "Hardmax")),
        (9, "h = Cast<to=10>(x)\nc = Clip<min=0.0, max=0.5>(h)\ny = Cast<to=1>(c)"),
        (9, "h = Cast<to=11>(x)\np = Pad<pads=[0,0,1,1,0,0,1,1], value=0.5>(h)\ny = Cast<to=1>(p)"),
        (10, 'y = Pad<pads=[0,0,1,1,0,0,1,1], mode="edge", value=0.5>(x)'),
        (7, "y = ImageScaler<scale=0.5, bias=[1.0,2.0,3.0,4.0]>(x)"),
        *((7, f"y = {op}<alpha=0.5, beta=2.0>(x)") for op in ("Affine", "ParametricSoftplus", "ScaledTanh")),
        (7, "y = Scale<scale=0.5>(x)"),
        (7, "y = Crop<border=[1,3,2,0]>(x)"),
        (7, "y = Crop<border=[1,3,2,0], scale=[2,3]>(x)"),
        (7, "y = ThresholdedRelu<alpha=0.5>(x)"),
        (7, "y = MeanVarianceNormalization<across_channels=1>(x)"),
        (7, "y = MeanVarianceNormalization<normalize_variance=0>(x)"),
        (9, "y = DynamicSlice(x, #[1], #[3], #[2])"),
        (11, "y = SimplifiedLayerNormalization(x, $g[8])"),
    ],
)
def test_conversion_preserves_outputs(opset, body):
    model = build_model(opset, body)
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 4, 8, 8)).astype(np.float32)}
    expected, actual = (Session(each).run(feeds)[0] for each in (model, convert_model(model)))
    np.testing.assert_allclose(actual, expected, atol=1e-3 if "to=10" in body else 1e-5, strict=True)


def test_an_upsampling_resize_stays_one_node():
    assert operators_of(convert_model(build_model(10, "y = Resize(x, $up[4])")))["Resize"] == 1


def test_a_scan_with_a_batch_axis_is_refused():
    body = 'y = Scan<num_scan_inputs=1, body=b(float[8,8] r) => (float[8,8] s) {s = Relu(r)}>("", x)'
    with pytest.raises(planc.InputError, match="Scan 'y' has a batch axis"):
        convert_model(build_model(8, body))


def test_listed_initializers_of_an_old_ir_do_not_become_overridable():
    model = build_model(7, "y = Reshape(x, #[0,-1])")
    model.ir_version = 3
    model.graph.input.append(onnx.helper.make_tensor_value_info("ints0", onnx.TensorProto.INT64, [2]))
    assert [value.name for value in convert_model(model).graph.input] == ["x"]


def test_batch_norm_with_spatial_zero_and_channel_parameters_is_pruned_and_quantized():
    body = f"""a = Conv(x, $wa[16,3,1,1])
        n = BatchNormalization<spatial=0>(a, {norm("n", 16)})
        r = Relu(n)
        y = Conv<pads=[1,1,1,1]>(r, $wy[16,16,3,3])"""
    model, data = build("(float[N,3,16,16] x) => (float[N,16,16,16] y)", body, opset=8), pictures(48)
    assert widths(planc.apply(uniform(0.5), model))["a"] == 8
    result = planc.apply({"version": 1, "use": ["int8"], "task": "regression", "max_drop": 0.2}, model, data=data)
    assert operators_of(result)["QuantizeLinear"]
    assert relative_error(result, model, data) < 0.05


def test_a_conversion_that_changes_outputs_fails_verification(monkeypatch):
    body = "a = Conv(x, $wa[8,3,1,1])\ns = Resize(a, $down[4])\nb = Conv(s, $wb[4,8,1,1])\ny = GlobalMaxPool(b)"
    model = build("(float[N,3,16,16] x) => (float[N,4,1,1] y)", body, opset=10, **SCALES)
    positions = [{"at": "x", "height": 0.5, "width": 0.5}]
    assert replay(model, positions=positions).difference < 1e-5
    monkeypatch.setattr(opsets, "_fix_nearest_rounding", lambda node, scales: [node.proto])
    with pytest.raises(planc.CheckError, match="verification failed"):
        replay(model, positions=positions)
