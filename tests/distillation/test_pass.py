"""Distillation under a plain ratio, and its lock."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

import planc  # noqa: E402
from planc.base.errors import CheckError, InputError  # noqa: E402
from planc.passes.distill import trainer  # noqa: E402
from planc.passes.distill.config import CONFIG  # noqa: E402
from planc.passes.distill.latent_weights import find_quantized_weights  # noqa: E402
from planc.training.bridge.operators import OPERATORS  # noqa: E402
from planc.training.losses import DistillationLoss  # noqa: E402
from tests.distillation.models import build_cnn, create_plan  # noqa: E402
from tests.support import build, pictures, relative_error  # noqa: E402

SAMPLES, UNSEEN = pictures(200, (12, 12)), pictures(64, (12, 12), seed=1)
PLAN = create_plan(max_drop=0.5)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("distilled")
    onnx.save(build_cnn(), path / "model.onnx")
    assert planc.apply(PLAN, path / "model.onnx", path / "out.onnx", data=SAMPLES, cache=False).lock.is_distilled
    return path


@pytest.fixture
def copy(directory, tmp_path):
    return shutil.copytree(directory, tmp_path / "copy")


def intercept_loss(monkeypatch, step, effect):
    """Pass the loss of one step through `effect`. Return the list that collects one entry for each step."""
    compute_loss, calls = DistillationLoss.__call__, []

    def call(*arguments):
        calls.append(loss := compute_loss(*arguments))
        return effect(loss) if len(calls) == step else loss

    monkeypatch.setattr(DistillationLoss, "__call__", call)
    return calls


def test_it_beats_the_refit_with_the_same_structure(directory):
    refitted = planc.apply(PLAN | {"recover": "refit"}, build_cnn(), data=SAMPLES)
    distilled = onnx.load(directory / "out.onnx")
    assert [node.op_type for node in distilled.graph.node] == [node.op_type for node in refitted.model.graph.node]
    assert relative_error(distilled, build_cnn(), UNSEEN) < 0.95 * relative_error(refitted, build_cnn(), UNSEEN)


def test_a_replay_with_the_weights_needs_no_samples_and_no_torch(copy):
    code = "import sys; sys.modules['torch'] = None; import planc; planc.apply('out.lock.json', 'model.onnx', 'b.onnx')"
    subprocess.run([sys.executable, "-c", code], cwd=copy, check=True)
    for suffix in (".onnx", ".lock.json", ".weights.safetensors"):
        assert (copy / f"b{suffix}").read_bytes() == (copy / f"out{suffix}").read_bytes()


def test_without_the_weights_check_passes_and_a_replay_trains_and_gates(copy, monkeypatch):
    lock, model = copy / "out.lock.json", copy / "model.onnx"
    planc.check(lock, model, copy / "golden", update=True)
    (copy / "out.weights.safetensors").unlink()
    assert planc.check(lock, model, copy / "golden").passed
    with pytest.raises(InputError, match="needs the same data"):
        planc.apply(lock, model)
    calls = intercept_loss(monkeypatch, 0, None)
    replayed = planc.apply(lock, model, data=SAMPLES, cache=False)
    assert len(calls) == replayed.lock.distillation_steps == CONFIG.first_round_steps
    content = json.loads(lock.read_text())
    content["plan"]["max_drop"] = 1e-6
    with pytest.raises(CheckError, match="max_drop"):
        planc.apply(content, model, data=SAMPLES, cache=False)


def test_weights_with_another_hash_are_refused(copy):
    (copy / "out.weights.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="does not have the weights_sha256"):
        planc.apply(copy / "out.lock.json", copy / "model.onnx")


def test_a_result_without_training_removes_the_stale_weights(copy):
    planc.apply(PLAN | {"recover": "refit"}, copy / "model.onnx", copy / "out.onnx", data=SAMPLES)
    assert not (copy / "out.weights.safetensors").exists()


def test_a_killed_run_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANC_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(vars(CONFIG), "checkpoint_seconds", -1)
    monkeypatch.setitem(vars(CONFIG), "first_round_steps", 12)
    calls = intercept_loss(monkeypatch, 9, lambda _: sys.exit())
    with pytest.raises(SystemExit):
        planc.apply(PLAN, build_cnn(), data=SAMPLES)
    result = planc.apply(PLAN, build_cnn(), data=SAMPLES)
    assert 12 <= result.lock.distillation_steps == len(calls) - 1 <= 13


def test_ctrl_c_keeps_the_best_model_so_far(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    calls = intercept_loss(monkeypatch, 25, interrupt)
    result = planc.apply(PLAN, build_cnn(), data=SAMPLES, cache=False)
    assert len(calls) == 25 and "Ctrl-C ended distillation early." in result.notes


def test_a_loss_that_is_not_finite_drops_its_round(monkeypatch):
    intercept_loss(monkeypatch, 3, lambda loss: loss * np.nan)
    result = planc.apply(PLAN, build_cnn(), data=SAMPLES, cache=False)
    assert any("the loss is nan" in note for note in result.notes)
    assert relative_error(result, build_cnn(), UNSEEN) < 0.5


def test_an_untrainable_graph_names_its_operators_and_is_refitted(monkeypatch):
    monkeypatch.delitem(OPERATORS, "GlobalAveragePool")
    result = planc.apply(PLAN, build_cnn(), data=SAMPLES, cache=False)
    assert any("cannot be trained: GlobalAveragePool" in note for note in result.notes)
    assert (result.lock.recover, result.lock.is_distilled) == ("refit", False)


def test_without_torch_it_fails_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"pip.* install .*\[torch\]"):
        planc.apply(PLAN, build_cnn(), data="no such directory")


def test_an_unknown_device_fails_before_any_work():
    with pytest.raises(InputError, match="finds no device 'cuda:99'"):
        planc.apply(PLAN, build_cnn(), data="no such directory", device="cuda:99")


def test_training_through_the_rounding_changes_only_integers(tmp_path, monkeypatch):
    onnx.save(build_cnn(), model := tmp_path / "model.onnx")
    monkeypatch.setattr("planc.passes.int8.FASTEST_DROP", 1)
    monkeypatch.setattr(trainer.Trainer, "train", skip_float_rounds(trainer.Trainer.train))
    plan = create_plan(use=["channels", "int8"])
    result = planc.apply(plan, model, tmp_path / "out.onnx", data=SAMPLES, cache=False)
    refitted = planc.apply(plan | {"recover": "refit"}, model, data=SAMPLES)
    assert result.lock.rounding_steps and not result.lock.distillation_steps
    assert relative_error(result, build_cnn(), UNSEEN) < relative_error(refitted, build_cnn(), UNSEEN)
    weights = [onnx.numpy_helper.to_array(each) for each in result.model.graph.initializer if len(each.dims) == 4]
    assert all(each.dtype == np.int8 and np.abs(each).max() <= 64 for each in weights)
    assert planc.apply(tmp_path / "out.lock.json", model).model == result.model


def skip_float_rounds(train):
    return lambda self, state, schedule: train(self, state, schedule) if find_quantized_weights(state.model) else ()


GRAPHS = {
    "a fixed batch": ("(float[1,8] x) => (float[1,4] y)", "y = Gemm(r, $out[32,4], $shift[4])"),
    "a transposed weight": ("(float[N,8] x) => (float[N,4] y)", "t = Transpose($out[4,32])\ny = MatMul(r, t)"),
    "a selection": (
        "(float[N,8] x) => (float[N,2] y, int64[N,2] index)",
        "s = Gemm(r, $out[32,4], $shift[4])\ny, index = TopK(s, #[2])",
    ),
    "a loop": (
        "(float[N,8] x) => (float[N,4] y)",
        """s = Gemm(r, $out[32,4], $shift[4])
        y = Loop(#2, "", s) <body = step (int64 i, bool go, float[N,4] h) => (bool more, float[N,4] next) {
            more = Identity(go)
            m = MatMul(h, $inner[4,4])
            next = Tanh(m) }>""",
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_any_graph_trains_and_replays(name, tmp_path):
    signature, tail = GRAPHS[name]
    onnx.save(build(signature, f"h0 = Gemm(x, $w[8,32], $b[32])\nr = Relu(h0)\n{tail}"), model := tmp_path / "m.onnx")
    samples = {"x": np.random.default_rng(0).normal(size=(400, 8)).astype(np.float32)}
    plan = create_plan({"kind": "uniform", "ratio": 0.75}, task={"y": "regression"})
    result = planc.apply(plan, model, tmp_path / "out.onnx", data=samples, cache=False)
    assert result.lock.distillation_steps
    assert planc.apply(tmp_path / "out.lock.json", model).model == result.model
