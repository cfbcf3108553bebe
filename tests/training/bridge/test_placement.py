"""Shape arithmetic stays on the host. The meta device has no values, so any read from it fails."""

import copy

import onnx
import pytest

from tests.support import build

torch = pytest.importorskip("torch")
import planc.torch  # noqa: E402

DYNAMIC_SHAPES = """
    shape = Shape(x)  first = Constant<value_int=0>()  step = Constant<value_int=1>()  length = Gather(shape, step)
    indices = Range(first, length, step)  positions = Cast<to=1>(indices)  shifted = Add(x, positions)
    rows = Slice(shape, #[0], #[1])  target = Concat<axis=0>(rows, #[-1,2])  pairs = Reshape(shifted, target)
    y = MatMul(pairs, $w[2,1])"""


def load_graph(tmp_path, signature, body, **weights):
    onnx.save(build(signature, body, **weights), tmp_path / "m.onnx")
    return planc.torch.load(tmp_path / "m.onnx")


def test_no_shape_is_read_from_the_device(tmp_path):
    module = load_graph(tmp_path, "(float[N,S] x) => (float[N,P,1] y)", DYNAMIC_SHAPES).to("meta")

    for shape in ((3, 4), (3, 4), (2, 6)):
        y = module(torch.empty(shape, device="meta"))
        assert y.is_meta and y.shape == (shape[0], shape[1] // 2, 1)


def test_cached_shape_arithmetic_follows_the_input_shapes_and_the_weights(tmp_path, device):
    module = load_graph(tmp_path, "(float[N,S] x) => (float[N,P,1] y)", DYNAMIC_SHAPES, w=1.0)
    with torch.inference_mode():
        module(torch.ones(1, 2))
    module = copy.deepcopy(module).to(device)

    for length in (2, 4, 2, 4):
        x = torch.randn(1, length, device=device, requires_grad=True)
        module.w.data += 1
        (y := module(x)).sum().backward()
        torch.testing.assert_close(y, (x + torch.arange(length, device=device)).reshape(1, -1, 2) @ module.w)


def test_a_shape_that_depends_on_values_is_not_cached(tmp_path, device):
    body = "part = Slice(x, #[0], end, #[1])  size = Size(part)  factor = Cast<to=1>(size)  y = Mul(part, factor)"
    module = load_graph(tmp_path, "(float[N,5] x, int64[K] end) => (float[N,M] y)", body).to(device)

    outputs = [module(torch.ones(1, 5, device=device), torch.tensor([end], device=device)) for end in (2, 3)]

    assert [y.tolist() for y in outputs] == [[[2, 2]], [[3, 3, 3]]]


def test_the_loop_counter_is_on_the_device(tmp_path, device):
    body = """y, counters = Loop(#3, "", x) <body = g (int64 i, bool go, float[N,2] s)
        => (bool on, float[N,2] next, int64 counter) {
            on = Identity(go)  counter = Identity(i)  row = Gather($table[3,2], i)  next = Add(s, row) }>"""
    module = load_graph(tmp_path, "(float[N,2] x) => (float[N,2] y, int64[3] counters)", body, table=1.0).to(device)

    y, counters = module(torch.zeros(1, 2, device=device))

    assert y.tolist() == [[3, 3]] and counters.tolist() == [0, 1, 2] and counters.device.type == device
