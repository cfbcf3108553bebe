"""Fused steps against ONNX Runtime for their outputs, and against the unfused steps for their gradients."""
# ruff: noqa: E501

import numpy as np
import onnx
import pytest

from planc.runtime.session import Session
from tests.support import build

torch = pytest.importorskip("torch")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import planc.torch  # noqa: E402
from planc.training.bridge import fusion  # noqa: E402


def define_scalars(**values):
    return " ".join(f"{name} = Constant<value=float {{{value}}}>()" for name, value in values.items())


SCALARS = define_scalars(half=0.5, one=1, two=2, three=3, six=6, zero=0, root=1.4142135, eps=1e-5, low=-1e9)
ERF = "d = Div(x, root) e = Erf(d) s = Add(one, e)"
TANH = f"{define_scalars(a=0.044715, b=0.7978846)} c = Pow(x, three) d = Mul(c, a) e = Add(x, d) f = Mul(e, b) t = Tanh(f) s = Add(t, one)"
NORM = "m = ReduceMean(x, #{0}) c = Sub(x, m) p = Pow(c, two) v = ReduceMean(p, #{1}) w = Add(v, eps) r = Sqrt(w) n = Div(c, r)".format
HEADS = "q = MatMul(x, $wq[7,3]) u = MatMul(x, $wk[7,3]) k = Transpose<perm=[0,1,3,2]>(u) v = MatMul(x, $wv[7,3])"
MASK = (
    "top = ReduceMax(x, #[1,3]) row = Transpose<perm=[0,1,3,2]>(top) on = Greater(row, two) mask = Where(on, low, zero)"
)
ROUNDING = "s = Constant<value=float{0}>() z = Constant<value={1}>() q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)".format
ATTENTION, LAYER_NORM = "scaled_dot_product", "native_layer_norm"

FUSED = {
    "silu": ("silu", "s = Sigmoid(x) y = Mul(s, x)"),
    "gelu": ("gelu", f"{ERF} p = Mul(x, s) y = Mul(p, half)"),
    "gelu halved first": ("gelu", f"{ERF} p = Mul(half, x) y = Mul(p, s)"),
    "tanh gelu": ("gelu", f"{TANH} p = Mul(half, s) y = Mul(x, p)"),
    "hard swish": ("hardswish", "s = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, s)"),
    "hard swish by clip": ("hardswish", "a = Add(x, three) c = Clip(a, zero, six) p = Mul(x, c) y = Div(p, six)"),
    "relu6": ("hardtanh", "y = Clip(x, zero, one)"),
    "linear": ("addmm", "p = MatMul(x, $w[7,5]) y = Add($b[5], p)"),
    "layer norm": (LAYER_NORM, f"{NORM('[-1]', '[-1]')} g = Mul(n, $norm.weight[7]) y = Add(g, $norm.bias[7])"),
    "layer norm over channels": (LAYER_NORM, f"{NORM('[1]', '[1]')} y = Mul(n, $gain[4,1,1])"),
    "attention": (ATTENTION, f"{HEADS} {MASK} p = MatMul(q, k) s = Div(p, root) t = Add(mask, s) a = Softmax<axis=3>(t) y = MatMul(a, v)"),
    "attention with a NaN guard": (ATTENTION, f"{HEADS} qs = Mul(q, half) ks = Mul(k, root) p = MatMul(qs, ks) a = Softmax(p) nan = IsNaN(a) g = Where(nan, zero, a) y = MatMul(g, v)"),
    "rounding": ("hardtanh", ROUNDING(" {0.01}", "uint8 {101}")),
    "rounding per channel": ("hardtanh", ROUNDING("[4] {0.01, 0.2, 0.03, 1}", "int8[4] {0, 0, 0, 0}")),
}  # fmt: skip
NOT_FUSED = {
    "gate of another tensor": ("silu", "r = Relu(x) s = Sigmoid(r) y = Mul(s, x)"),
    "shared sigmoid": ("silu", "s = Sigmoid(x) p = Mul(s, x) y = Add(p, s)"),
    "gelu with another factor": ("gelu", f"{ERF} p = Mul(x, s) y = Mul(p, three)"),
    "hard sigmoid with another slope": ("hardswish", "s = HardSigmoid(x) y = Mul(x, s)"),
    "bias per row": ("addmm", "p = MatMul(x, $w[7,6]) y = Add(p, $b[6,1])"),
    "variance over another axis": (LAYER_NORM, f"{NORM('[-1]', '[2]')} y = Identity(n)"),
    "softmax over the queries": (ATTENTION, f"{HEADS} p = MatMul(q, k) a = Softmax<axis=2>(p) y = MatMul(a, v)"),
    "mask with more heads": (ATTENTION, "q = ReduceMean(x, #[1]) k = Transpose<perm=[0,1,3,2]>(q) p = MatMul(q, k) t = Add(p, $mask[4,6,6]) a = Softmax(t) y = MatMul(a, q)"),
    "zero point per channel": ("hardtanh", ROUNDING("[4] {0.01, 0.2, 0.03, 1}", "int8[4] {0, 9, 0, 0}")),
}  # fmt: skip


class KernelLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def compute_gradients(module, x):
    x = x.clone().requires_grad_()
    (y := module(x)).backward(torch.arange(y.numel()).reshape(y.shape).cos().to(y))
    return [x.grad, *(weight.grad for weight in module.parameters())]


@pytest.mark.parametrize("batch", ["1", "N"])
@pytest.mark.parametrize("name", FUSED | NOT_FUSED)
def test_fusion_keeps_outputs_and_gradients(name, batch, tmp_path, monkeypatch, device):
    kernel, body = (FUSED | NOT_FUSED)[name]
    model = build(f"(float[{batch},4,6,7] x) => (y)", f"{SCALARS} {body}", opset=18)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(model, path := tmp_path / "m.onnx")
    samples = np.random.default_rng(0).standard_normal((3, 4, 6, 7), np.float32)
    x, module = torch.from_numpy(samples).to(device), planc.torch.load(path).to(device)
    monkeypatch.setattr(fusion, "FUSIONS", ())

    with KernelLog() as log:
        y = module(x)

    assert any(kernel in each for each in log.names) == (name in FUSED) or device == "cuda"
    np.testing.assert_allclose(y.detach().cpu(), Session(path).run_samples({"x": samples})[0], atol=1e-4)
    expected = compute_gradients(planc.torch.load(path).to(device), x)
    torch.testing.assert_close(compute_gradients(module, x), expected, atol=1e-4, rtol=1e-4)


def test_an_intermediate_of_a_pattern_can_be_an_output(tmp_path):
    onnx.save(build("(float[N,3] x) => (float[N,3] y)", "s = Sigmoid(x) y = Mul(s, x)"), tmp_path / "m.onnx")
    x = torch.randn(2, 3)

    outputs = planc.torch.load(tmp_path / "m.onnx", outputs=["s", "y"])(x)

    torch.testing.assert_close(outputs, (x.sigmoid(), x * x.sigmoid()))


@pytest.mark.parametrize("seed", range(24))
def test_small_convolution_equals_pytorchs(seed):
    from planc.training.bridge.operators.convolution import SmallConvolution

    random = np.random.default_rng(seed)
    kernel, strides, pads = (random.integers(low, high, 2).tolist() for low, high in ((1, 6), (1, 4), (0, 4)))
    size = [max(1, extent - 2 * pad) + int(random.integers(6)) for extent, pad in zip(kernel, pads, strict=True)]
    shapes = (2, 3, *size), (5, 3, *kernel), (5,)
    tensors = [torch.tensor(random.standard_normal(shape), requires_grad=True) for shape in shapes]

    actual, expected = (function(*tensors, strides, pads) for function in (SmallConvolution.apply, torch.conv2d))

    torch.testing.assert_close(actual, expected)
    gradient = torch.tensor(random.standard_normal(tuple(expected.shape)))
    torch.testing.assert_close(*(torch.autograd.grad(y, tensors, gradient) for y in (actual, expected)))


def test_a_slice_keeps_the_channels_last_format_in_both_passes(tmp_path):
    onnx.save(
        build("(float[1,4,3,5] x) => (float[1,2,3,3] y)", "y = Slice(x, #[1,1], #[3,4], #[1,-1])"), tmp_path / "m.onnx"
    )
    x = torch.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last).requires_grad_()

    y = planc.torch.load(tmp_path / "m.onnx")(x)

    assert torch.equal(y, x[:, 1:3, :, 1:4])
    assert torch.autograd.grad(y.sum(), x)[0].is_contiguous(memory_format=torch.channels_last)
