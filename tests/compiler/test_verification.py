"""A wrong rewrite never reaches the disk."""

import numpy as np
import pytest

import planc
from planc.compiler.verify import verify
from planc.coupling import rewrite
from planc.coupling.site import RULES
from planc.graph.edit import Editor
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.graph.weights import Cut
from planc.passes.reference import Reference
from tests.support import build, chain, uniform


@pytest.fixture
def wrong_slices(monkeypatch):
    def shifted(source, keep, **options):
        return Cut(source, {axis: np.roll(mask, axis) for axis, mask in keep.items()}, **options)

    monkeypatch.setattr(rewrite, "Cut", shifted)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_wrong_slice_is_caught(wrong_slices, tmp_path, hidden):
    model = chain(16, 16, 4, **({"b2": -100.0} if hidden else {}))  # Behind a dead ReLU, the output shows nothing.
    with pytest.raises(planc.CheckError, match="'c2' differs from the masked original"):
        planc.apply(uniform(0.5), model, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, "Softmax", RULES["Relu"])
    body = "a = Conv(x, $wa[8,3,1,1])\ns = Softmax<axis=1>(a)\ny = Conv(s, $wy[4,8,1,1])"
    with pytest.raises(planc.CheckError, match="differs"):
        planc.apply(uniform(0.5), build("(float[1,3,4,4] x) => (float[1,4,4,4] y)", body))


def test_a_bug_in_a_rule_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setitem(RULES, "Relu", lambda site: site.input()[99])
    with pytest.raises(IndexError):
        planc.apply(uniform(0.5), chain(16, 4))


def test_an_original_that_gives_nan_proves_nothing():
    with pytest.raises(planc.InputError, match="--no-verify"):
        planc.apply(uniform(0.5), chain(16, 4, b2=np.nan))


def test_a_fault_behind_a_discrete_operator_is_caught(wrong_slices):
    body = "a = Conv(x, $wa[8,3,1,1])\ns = Round(a)\ny = Conv(s, $wy[4,8,1,1])"
    with pytest.raises(planc.CheckError, match="'y' differs"):
        planc.apply(uniform(0.5), build("(float[1,3,4,4] x) => (float[1,4,4,4] y)", body))


def saturated(bias):
    body = """a = Conv(x, $wa[64,3,3,3])
    r = Relu(a)
    b = Conv(r, $wb[1,64,3,3], $bias[1])
    s = Sigmoid(b)
    y = Mul(s, $most[])"""
    return build("(float[1,3,64,64] x) => (float[1,1,60,60] y)", body, bias=bias, most=255.0)


@pytest.mark.parametrize("bias", [-14.0, -16.0])
def test_a_saturated_output_is_judged_by_what_feeds_it(bias):
    assert planc.apply(uniform(0.5), saturated(bias)).difference < 1e-4


def test_a_wrong_slice_before_a_saturated_output_is_caught(wrong_slices):
    with pytest.raises(planc.CheckError, match="'b' differs"):
        planc.apply(uniform(0.5), saturated(-14.0))


def test_a_fault_behind_a_saturated_activation_is_caught():
    traced = trace_at(load(saturated(-14.0)).graph, None)
    editor = Editor(traced.graph)
    editor.set_constant(traced.graph.producer["y"], 1, np.array(254, np.float32))
    with pytest.raises(planc.CheckError, match="'y' differs"):
        verify(Reference(traced), editor.finish())


def test_a_model_that_cannot_run_on_noise_is_verified_on_samples():
    with pytest.raises(planc.InputError, match="--no-verify"):
        planc.apply(uniform(0.5), best_box())
    data = {"x": np.random.default_rng(0).normal(0, 1000, (16, 3, 8, 8)).astype(np.float32)}
    assert planc.apply(uniform(0.5), best_box(), data=data).difference < 1e-5


def best_box():
    body = """a = Conv(x, $wa[32,3,1,1])
    r = Relu(a)
    b = Conv(r, $wb[4,32,1,1])
    s = Conv(r, $ws[1,32,1,1])
    boxes = Reshape(b, #[1,64,4])
    scores = Reshape(s, #[1,1,64])
    found = NonMaxSuppression(boxes, scores, #[10], $overlap[1], $least[1])
    y = Gather(found, #0)"""
    return build("(float[1,3,8,8] x) => (int64[3] y)", body, ws=1.0, overlap=0.5, least=200.0)


def test_samples_of_another_batch_than_the_stated_one_refuse_no_cut():
    body = """a = MatMul(x, $wa[8,32])
    h = Reshape(a, #[-1,8,1])
    t = Transpose<perm=[0,2,1]>(h)
    s = MatMul(h, t)
    r = MatMul(s, h)
    j = Reshape(r, #[-1,32])
    y = MatMul(j, $wy[32,4])"""
    model = build("(float[N,8] x) => (float[N,4] y)", body)
    data = {"x": np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)}
    plan = uniform(0.5, criterion="magnitude")
    assert planc.apply(plan, model, data=data, shapes={"x": (3, 8)}).difference < 1e-5


def test_a_fault_that_the_samples_would_hide_is_caught_on_noise():
    traced = trace_at(load(build("(float[4] x) => (float[4] y)", "y = Relu(x)")).graph, None)
    editor = Editor(traced.graph)
    editor.replace(traced.graph.producer["y"], "Abs", ["x"])
    with pytest.raises(planc.CheckError, match="'y' differs"):
        verify(Reference(traced), editor.finish(), {"x": np.ones(4, np.float32)})
