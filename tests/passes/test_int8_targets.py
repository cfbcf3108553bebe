"""Each target's scheme reaches its integer kernels. TensorRT does not run here, so its parser's rules are checked."""

import numpy as np
import onnx
import pytest

from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.measure.kernels import profile_kernels
from planc.runtime.runner import open_runner
from planc.runtime.session import Session
from tests.passes.test_int8 import FIRST, LAST, PICTURES, quantized, tokens
from tests.support import build, find, operators_of, pictures

DETECTOR_BLOCKS = """
s = Sigmoid(a)
silu = Mul(a, s)
left, right = Split<axis=1, num_outputs=2>(silu)
inner = Conv<pads=[1,1,1,1]>(right, $wi[8,8,3,3], $bi[8])
residual = Add(right, inner)
r = Relu(residual)
pooled = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)
joined = Concat<axis=1>(left, r, pooled)
down = Conv<strides=[2,2]>(joined, $wd[16,24,1,1], $bd[16])
gate = HardSigmoid<alpha=0.16666667>(down)
swish = Mul(down, gate)
up = Resize<mode="nearest">(swish, "", $scales[4])
depthwise = Conv<group=16, pads=[1,1,1,1]>(up, $ww[16,1,3,3], $bw[16])
smooth = Resize<mode="linear">(depthwise, "", $scales[4])
last = Conv(smooth, $wl[32,16,1,1], $bl[32])
mean = GlobalAveragePool(last)
flat = Flatten(mean)
head = MatMul(flat, $wh[32,16])
y = Add(head, $bh[16])"""
PRODUCTS = """up = MatMul(x, $w1[32,64])
biased = Add(up, $b1[64])
r = Relu(biased)
down = MatMul(r, $w2[64,32])
sum = Add(down, x)
mean = ReduceMean<keepdims=0>(sum, #[1])
head = MatMul(mean, $w3[32,32])
skip = Add(head, mean)
y = Gemm<transB=1>(skip, $w4[16,32], $b4[16])"""
CNN = build("(float[1,3,16,16] x) => (float[1,16] y)", FIRST + DETECTOR_BLOCKS, scales=[1, 1, 2, 2])
CASES = {
    "cnn": (CNN, "dynamic", 6),
    "static_shape": (build("(float[1,12,32] x) => (float[1,16] y)", PRODUCTS), "static", 4),
    "static_ranges": (build("(float[N,12,32] x) => (float[N,16] y)", PRODUCTS), "static", 4),
    "row_ranges": (build("(float[1,12,32] x) => (float[1,16] y)", PRODUCTS), "dynamic", 4),
}
ONNXRUNTIME_INTEGER_KERNELS = {"QLinearConv", "QLinearMatMul", "QGemm", "MatMulIntegerToFloat"}
OPENVINO_LAYER_KERNELS = {"Convolution", "FullyConnected", "MatMul"}


def quantize_case(case, scheme, **fields):
    """Return the quantized model, once its outputs on the target are close to the original's."""
    model, activations, _ = CASES[case]
    create_samples = pictures if model is CNN else tokens
    result = quantized(model, create_samples(32), scheme=scheme, activations=activations, **fields).model
    with open_runner("onnxruntime-arm64" if scheme == "tensorrt" else scheme) as runner:
        expected, actual = (
            runner.load_model(each, place="").run_samples(create_samples(8, seed=1))[0] for each in (model, result)
        )
    assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
    return result


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("target", ["onnxruntime-x86", "openvino"])
def test_no_quantized_layer_runs_in_float(target, case):
    with open_runner(target) as runner:
        kernels = profile_kernels(trace_at(load(quantize_case(case, target)).graph, None), runner).kernels
    integer_kernels = [
        kernel
        for kernel in kernels
        if kernel.op_type in ONNXRUNTIME_INTEGER_KERNELS
        or (kernel.op_type in OPENVINO_LAYER_KERNELS and kernel.precision in ("u8", "i8"))
    ]
    assert len(integer_kernels) == CASES[case][2], [(kernel.op_type, kernel.precision) for kernel in kernels]


@pytest.mark.parametrize(("case", "transpose_count"), [("static_ranges", 2), ("row_ranges", 4)])
def test_products_can_be_convolutions_that_keep_their_layout_through_an_activation(case, transpose_count):
    model = quantize_case(case, "openvino", products_as_convolutions=True, smoothed=["up", "down"])
    assert (operators_of(model)["Conv"], operators_of(model)["Transpose"]) == (2, transpose_count)


@pytest.mark.parametrize("case", ["cnn", "row_ranges"])
def test_arm64_has_int8_activations_and_full_weights(case):
    constants = [
        onnx.numpy_helper.to_array(each) for each in quantize_case(case, "onnxruntime-arm64").graph.initializer
    ]
    assert not any(constant.dtype == np.uint8 for constant in constants)
    assert all(np.abs(each).max() == 127 for each in constants if each.dtype == np.int8 and each.ndim > 1)


@pytest.mark.parametrize("case", CASES)
def test_tensorrt_files_follow_the_rules_of_its_parser(case):
    """The rules are those of QuantDequantLinearHelper in onnx-tensorrt."""
    traced = trace_at(load(quantize_case(case, "tensorrt")).graph, None)
    nodes, producers = traced.graph.nodes, traced.graph.producer
    assert not [node.op for node in nodes if "." in node.op or "Integer" in node.op or "Dynamic" in node.op]
    for node in (node for node in nodes if node.op in ("QuantizeLinear", "DequantizeLinear")):
        data, scale, zero_point = node.input(0), traced.value(node.input(1)), traced.value(node.input(2))
        assert traced.dtype(data) == (np.float32 if node.op == "QuantizeLinear" else np.int8)
        assert scale.dtype == np.float32 and (scale > 0).all()
        assert zero_point.dtype == np.int8 and zero_point.size == scale.size and not zero_point.any()
        assert scale.size == 1 or (traced.is_constant(data) and traced[data][node.get("axis")] == scale.size)
        if node.op == "QuantizeLinear":
            assert [user.op for user in traced.graph.users[node.output]] == ["DequantizeLinear"]
    layers = [node for node in nodes if node.op in ("Conv", "Gemm", "MatMul")]
    assert len(layers) == CASES[case][2]
    for layer in layers:
        assert [producers[name].op for name in layer.inputs[:2]] == ["DequantizeLinear"] * 2
        assert not layer.input(2) or layer.input(2) in traced.graph.stored
        output_axis = int(layer.op != "Conv" and not layer.get("transB"))
        assert producers[layer.input(1)].get("axis") == output_axis


def test_tensorrt_quantizes_the_residual_input_of_an_add_and_not_the_convolution_before_it():
    model = quantize_case("cnn", "tensorrt")
    assert list(find(model, "residual").input) == [find(model, "inner").input[0], "inner"]


@pytest.mark.parametrize("floats", [[], ["inner"], ["down"], ["inner", "down"]])
def test_opencv_runs_the_default_scheme(floats):
    cv2, samples = pytest.importorskip("cv2"), pictures(1, seed=1)
    body = """inner = Conv(a, $wi[16,16,1,1])
        pooled = MaxPool<kernel_shape=[2,2]>(inner)
        down = Conv(pooled, $wd[16,16,1,1])"""
    model = build("(float[1,3,16,16] x) => (float[1,8,15,15] y)", f"{FIRST}{body}\nm = Relu(down){LAST}")
    result = quantized(model, floats=floats).model
    network = cv2.dnn.readNetFromONNX(np.frombuffer(result.SerializeToString(), np.uint8))
    network.setInput(samples["x"])
    [expected] = Session(model).run(samples)
    assert np.linalg.norm(network.forward() - expected) < 0.05 * np.linalg.norm(expected)


def test_a_max_pool_after_a_float_layer_keeps_its_float_kernel(tmp_path):
    """On uint8 in the layout of a float layer, it is several times slower."""
    model = build(PICTURES, FIRST + "r = Relu(a)\nm = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)" + LAST)
    Session(quantized(model, floats=["a"]).model, profile_in=tmp_path).native.end_profiling()
    nodes = onnx.load(tmp_path / "kernels.onnx", load_external_data=False).graph.node
    kernels = [node.op_type for node in nodes]
    assert kernels.index("MaxPool") < kernels.index("QuantizeLinear")
