import copy
import subprocess
import sys

import numpy as np
import onnx
import pytest

from planc.base.errors import CheckError, InputError
from planc.runtime.session import Session
from tests.support import build

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

import planc.torch  # noqa: E402


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU()),
        )
        self.head = nn.Linear(8 * 4 * 4, 3)

    def forward(self, x):
        return self.head(self.body(x).view(x.size(0), -1))


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net().eval()


@pytest.fixture
def batch_one(net, tmp_path):
    """As users export: one sample, and the untrained BatchNorms' equal vectors merged."""
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(
            net, (torch.randn(1, 3, 8, 8),), tmp_path / "one.onnx", dynamo=False, do_constant_folding=False
        )
    return tmp_path / "one.onnx"


def train(module, x, y, steps=3):
    optimizer = torch.optim.SGD(module.train().parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()
    return module.eval()


def run(path, x):
    session = Session(path, threads=1)
    return session.run_samples({session.inputs[0].name: x.numpy()})[0]


def write(tmp_path, text, opset=18):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}'), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_export_keeps_batch_norm_names_and_a_dynamic_batch(net, tmp_path):
    path = planc.torch.export(net.train(), torch.randn(1, 3, 8, 8), tmp_path / "net.onnx")

    graph = onnx.load(path).graph
    assert net.training
    assert [node.op_type for node in graph.node].count("BatchNormalization") == 2
    assert {tensor.name for tensor in graph.initializer} == {key for key in net.state_dict() if "tracked" not in key}
    assert [value.name for value in graph.input] == ["input"]
    x = torch.randn(5, 3, 8, 8)
    np.testing.assert_allclose(Session(path).run({"input": x.numpy()})[0], net.eval()(x).detach(), atol=1e-5)


def test_export_fixes_a_batch_size_that_the_trace_bakes_in(tmp_path):
    class Looping(nn.Module):
        def forward(self, x):
            return torch.stack([x[row] * 2 for row in range(len(x))])

    path = planc.torch.export(Looping(), torch.randn(2, 3), tmp_path / "m.onnx")

    assert Session(path).inputs[0].shape == (2, 3)
    x = torch.randn(5, 3)
    assert torch.equal(planc.torch.load(path)(x), 2 * x)


def test_an_input_without_a_batch_axis_takes_its_samples_on_an_additional_axis(tmp_path):
    text = """g (float[N,3] x, float[2,N,3] state, float gain) => (float[N,3] y) {
        axes = Constant<value_ints=[0]>() total = ReduceSum<keepdims=0>(state, axes) s = Add(x, total) y = Mul(s, gain)
    }"""
    x, state, gain = torch.randn(4, 3), torch.randn(4, 2, 1, 3), torch.randn(4)

    y = planc.torch.load(write(tmp_path, text))(x, state, gain)

    torch.testing.assert_close(y, (x + state.sum((1, 2))) * gain[:, None])


def test_load_then_save_changes_nothing(batch_one, tmp_path):
    planc.torch.save(planc.torch.load(batch_one), tmp_path / "again.onnx")

    assert onnx.load(tmp_path / "again.onnx") == onnx.load(batch_one)


def test_training_the_file_equals_training_its_source(net, batch_one, tmp_path):
    x, y = torch.randn(6, 3, 8, 8), torch.arange(6) % 3
    loaded = train(copy.deepcopy(planc.torch.load(batch_one)), x, y)
    train(net, x, y)

    planc.torch.save(loaded, tmp_path / "tuned.onnx")

    np.testing.assert_allclose(run(tmp_path / "tuned.onnx", x), net(x).detach(), atol=1e-4)
    names = [[node.name for node in onnx.load(path).graph.node] for path in (batch_one, tmp_path / "tuned.onnx")]
    assert names[0] == names[1]


def test_the_state_loads_into_the_source_module(net, tmp_path):
    loaded = planc.torch.load(planc.torch.export(net, torch.randn(1, 3, 8, 8), tmp_path / "net.onnx"))

    assert set(loaded.state_dict()) == set(net.state_dict())


def test_constants_stay_and_half_precision_is_kept(tmp_path):
    path = write(
        tmp_path,
        """g (float[N,2] x) => (float[N,2] y) <float[2] strides = {8, 16}, float16[2,2] w = {15360, 0, 0, 15360}> {
            h = Cast<to=10>(x) p = MatMul(h, w) f = Cast<to=1>(p) y = Mul(f, strides) }""",
    )
    module = planc.torch.load(path)
    assert [name for name, _ in module.named_parameters()] == ["w"]

    module.w.data *= 2
    planc.torch.save(module, path)

    assert run(path, torch.ones(1, 2)).tolist() == [[16, 32]]
    module.w.data *= 1e6
    with pytest.raises(CheckError, match="no longer finite as float16"):
        planc.torch.save(module, path)
    assert run(path, torch.ones(1, 2)).tolist() == [[16, 32]]


def test_a_decoders_bin_numbers_are_not_trained(tmp_path):
    text = "g (float[N,4] x) => (float[N,1] y) <float[4,1] bins = {0, 1, 2, 3}> { p = Softmax(x) y = MatMul(p, bins) }"

    assert not list(planc.torch.load(write(tmp_path, text)).parameters())


def test_the_plain_numbers_of_any_exporter_are_not_trained(tmp_path):
    body = """c = Conv<group=4>(x, $w[4,1,1,1])  three = Add(c, $k[])  biased = Add(c, $bias[4,1,1])
        e = Add(three, $p2o.helper.constant.1[])  f = Mul(e, $fill_constant_3.tmp_0[4,1,1])
        strided = Mul(f, $head.strides[5])  scaled = Mul(biased, $block.gamma[4,1,1])
        gated = Mul(scaled, $block.gate[1])
        y = Add(strided, gated)"""
    onnx.save(build("(float[N,4,5,5] x) => (float[N,4,5,5] y)", body), tmp_path / "m.onnx")

    assert set(planc.torch.load(tmp_path / "m.onnx").state_dict()) == {"w", "bias", "block.gamma", "block.gate"}


def test_a_weight_trains_through_its_rounding(tmp_path):
    body = "q = QuantizeLinear($w[4,2], $step[])  d = DequantizeLinear(q, step)  y = MatMul(x, d)"
    onnx.save(build("(float[N,4] x) => (float[N,2] y)", body, w=0.52, step=0.1), tmp_path / "m.onnx")
    module = planc.torch.load(tmp_path / "m.onnx")

    (y := module(torch.ones(1, 4))).sum().backward()

    assert y.tolist() == [[2, 2]] and list(module.state_dict()) == ["w"]
    torch.testing.assert_close(module.w.grad, torch.ones(4, 2))


def test_under_bfloat16_a_confident_score_keeps_its_gradient_and_a_box_its_place(tmp_path):
    body = "c = Conv(x, $w[1,1,1,1])  score = Sigmoid(c)  place = Add(c, $cell[])"
    model = build("(float[N,1,1,1] x) => (float[N,1,1,1] score, float[N,1,1,1] place)", body, w=1.0, cell=600.25)
    onnx.save(model, tmp_path / "m.onnx")
    x = torch.full((1, 1, 1, 1), 7.0, requires_grad=True)

    with torch.autocast("cpu", torch.bfloat16):
        score, place = planc.torch.load(tmp_path / "m.onnx")(x)
    (-(1 - score).log()).sum().backward()

    assert x.grad.item() == pytest.approx(1, abs=0.01)
    assert place.item() == 607.25


def test_the_weights_inside_branches_are_trained_and_saved(tmp_path):
    arm = "g () => (float[N,1] p) <float[2,1] w = {{{0}, {0}}}> {{ p = MatMul(x, w) }}".format
    text = (
        f"g (float[N,2] x, bool on) => (float[N,1] y) {{ y = If(on) <then_branch = {arm(1)}, else_branch = {arm(2)}> }}"
    )
    module = planc.torch.load(write(tmp_path, text))

    module(torch.ones(1, 2), torch.tensor(False)).sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.25).step()

    session = Session(planc.torch.save(module, tmp_path / "tuned.onnx"))
    answers = [session.run({"x": np.ones((1, 2), np.float32), "on": np.array(on)})[0].item() for on in (True, False)]
    assert answers == [2, 3.5]


def test_outputs_stop_before_what_cannot_be_trained(tmp_path):
    path = write(tmp_path, "g (float[1,2] x) => (int64[2,N] y) { scores = Relu(x) y = NonZero(scores) }")

    with pytest.raises(InputError, match="cannot be trained: NonZero"):
        planc.torch.load(path)
    with pytest.raises(InputError, match="Nearest: 'scores'"):
        planc.torch.load(path, outputs=["score"])
    assert planc.torch.load(path, outputs=["scores"])(x=-torch.ones(3, 2)).tolist() == [[0, 0]] * 3


def test_bad_input_is_named(net, batch_one, tmp_path):
    (tmp_path / "text.onnx").write_text("not a model")
    for path in (tmp_path / "text.onnx", tmp_path / "missing.onnx"):
        with pytest.raises(InputError, match=path.name):
            planc.torch.load(path)
    with pytest.raises(InputError, match="opset 6"):
        planc.torch.load(write(tmp_path, "g (float[1] x) => (float[1] y) { y = Relu(x) }", opset=6))
    with pytest.raises(InputError, match=r"the Conv node '/body/body\.0/Conv' fails"):
        planc.torch.load(batch_one)(torch.ones(2, 4, 8, 8))
    with pytest.raises(InputError, match="did not come from"):
        planc.torch.save(net, tmp_path / "net.onnx")


def test_without_torch_the_error_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import planc.torch"
    assert (
        "Install the extra `torch`: "
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
