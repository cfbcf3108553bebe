"""What a lock guarantees: the same bytes, or else a new measurement."""

import hashlib
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import planc
from tests.support import build

FASHION = Path(__file__).parents[2] / "examples/fashion"
MODEL, DATA = FASHION / "model.onnx", FASHION / "calib.npz"
PLAN = {"version": 1, "allocation": {"kind": "uniform", "ratio": 0.25}, "max_drop": 0.05}
RECORDED = "not measured in this run"


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    return planc.apply(PLAN, MODEL, tmp_path_factory.mktemp("replay") / "out.onnx", data=DATA)


def read_lock(result, **edits):
    return json.loads(result.lock.text()) | edits


def perturb_weights(noise):
    model, generator = onnx.load(MODEL), np.random.default_rng(0)
    for tensor in (each for each in model.graph.initializer if len(each.dims) == 4):
        values = numpy_helper.to_array(tensor)
        values = values * generator.normal(1, noise, values.shape).astype(values.dtype)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model


def test_the_lock_records_the_version_the_target_and_the_hash_of_the_file(result):
    assert result.lock.output_sha256 == hashlib.sha256(result.output.read_bytes()).hexdigest()
    assert result.lock.planc_version == version("planc")
    assert result.lock.target.startswith("onnxruntime-")
    assert RECORDED not in result.text()


def test_the_same_bytes_keep_the_drop_and_say_that_it_is_recorded(result):
    replayed = planc.apply(read_lock(result), MODEL, data=DATA)
    assert replayed.lock == result.lock
    assert RECORDED in replayed.text()


def test_other_bytes_are_scored_again(result):
    replayed = planc.apply(read_lock(result, output_sha256="0" * 64), MODEL, data=DATA)
    assert "measured again" in replayed.text()
    assert RECORDED not in replayed.text()


def test_an_edited_lock_is_scored_and_gated_by_apply_and_check(result, tmp_path):
    edited, golden = read_lock(result, recover="none"), tmp_path / "graph.golden"
    assert planc.check(read_lock(result), MODEL, golden, update=True).is_drop_recorded
    for command in (planc.apply, lambda *args, **kwargs: planc.check(*args, golden, **kwargs)):
        with pytest.raises(planc.CheckError, match=r"max_drop: is 0\.05"):
            command(edited, MODEL, data=DATA)
        with pytest.raises(planc.InputError, match="was edited"):
            command(edited, MODEL)


def test_an_edited_lock_without_a_limit_loses_its_stored_drop(result):
    edited = read_lock(result, recover="none", plan={**PLAN, "max_drop": 1})
    assert planc.apply(edited, MODEL).agreement is None


def test_check_on_other_samples_still_checks_the_structure(result, tmp_path):
    data = {"image": np.load(DATA)["image"][:100]}
    assert planc.check(read_lock(result), MODEL, tmp_path / "graph.golden", update=True, data=data).is_drop_recorded


def test_from_lock_carries_the_cuts_to_a_retrained_model_and_measures_it(result):
    retrained, data = perturb_weights(0.05), {"image": np.load(FASHION / "test.npz")["image"][:300]}
    with pytest.raises(planc.InputError, match="--from-lock"):
        planc.apply(read_lock(result), retrained, data=DATA)
    carried = planc.apply(PLAN, retrained, data=data, from_lock=read_lock(result))
    assert carried.lock.kept == result.lock.kept
    assert carried.agreement.samples == 75
    assert planc.apply(carried.lock, retrained, data=data).model == carried.model
    with pytest.raises(planc.CheckError, match="max_drop"):
        planc.apply(PLAN | {"max_drop": 0.001}, retrained, data=data, from_lock=read_lock(result, recover="none"))


def test_from_lock_refuses_a_plan_and_another_structure(result):
    with pytest.raises(planc.InputError, match="is a plan, not a lock"):
        planc.apply(PLAN, MODEL, data=DATA, from_lock=PLAN)
    with pytest.raises(planc.InputError, match="another structure"):
        planc.apply(PLAN, result.model, data=DATA, from_lock=result.lock)


def test_a_replay_gives_the_same_bytes_at_any_thread_count(tmp_path):
    body = (
        "a = Gemm(x, $w1[256,512])\nr = Relu(a)\nb = Gemm(r, $w2[512,512])\ns = Relu(b)\nlogits = Gemm(s, $w3[512,10])"
    )
    onnx.save(build("(float[N,256] x) => (float[N,10] logits)", body), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).normal(size=(3000, 256)).astype(np.float32))
    plan = {"version": 1, "allocation": {"kind": "uniform", "ratio": 0.5}}
    result = planc.apply(plan, tmp_path / "model.onnx", tmp_path / "out.onnx", data=tmp_path / "data.npz")
    assert result.lock.recover == "refit"
    command = [
        sys.executable,
        "-m",
        "planc",
        "apply",
        "out.lock.json",
        "model.onnx",
        "--data",
        "data.npz",
        "-o",
        "2.onnx",
    ]
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "3")
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert (tmp_path / "2.onnx").read_bytes() == result.output.read_bytes()
