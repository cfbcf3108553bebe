"""Selecting a target and a provider, OpenVINO, and targets that this machine cannot time."""

import json
import platform
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import planc
from planc.base.notes import gathering
from planc.cli import main
from planc.formats.documents import read_document
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.measure.kernels import time_layers
from planc.measure.latency import LatencyBenchmark
from planc.runtime.runner import create_runner, open_runner
from planc.runtime.session import CPU, CUDA, TENSORRT, RunError, Session
from tests.support import build, chain, pictures

RELEASED_PROFILE = Path(__file__).parents[1] / "released/files/classifier.profile.json"
FEEDS = pictures(2, (8, 8))
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 host")


def create_plan(target=None, kind="fastest", **allocation):
    return planc.Plan.model_validate({"version": 1, "target": target, "allocation": {"kind": kind, **allocation}})


def trace_model(model):
    return trace_at(load(model).graph, None)


@pytest.mark.parametrize(
    ("provider", "expected"),
    [(TENSORRT, "tensorrt"), ("OpenVINOExecutionProvider", "openvino"), (CUDA, "onnxruntime-"), (CPU, "onnxruntime-")],
)
def test_a_provider_implies_its_target(provider, expected):
    assert create_runner(create_plan(provider=provider)).target.name.startswith(expected)


@pytest.mark.parametrize(
    ("fields", "allocation", "message"),
    [
        ({"target": "openvino"}, {"provider": TENSORRT}, "implies tensorrt"),
        ({"target": "onnxruntime-arm64"}, {"provider": TENSORRT}, "implies tensorrt"),
        ({"target": "tensorrt"}, {"provider": CPU}, "implies an onnxruntime target"),
        ({"target": "tflite"}, {}, "onnxruntime-arm64"),
        ({}, {"provider": TENSORRT, "provider_options": {"trt_extra_plugin_lib_paths": "a.so"}}, "is not allowed"),
        ({}, {"provider": TENSORRT, "provider_options": {"trt_engine_cache_path": "cache"}}, "is not allowed"),
        ({}, {"provider": "QNNExecutionProvider", "provider_options": {"backend_path": "a.so"}}, "is not allowed"),
        ({}, {"provider_options": {"device_id": 0}}, "is not allowed for CPUExecutionProvider"),
    ],
)
def test_an_inconsistent_plan_is_invalid(fields, allocation, message, tmp_path, capsys):
    plan_path = tmp_path / "plan.json"
    plan_path.write_text(json.dumps({"version": 1, "allocation": {"kind": "fastest", **allocation}, **fields}))
    assert main(["validate", str(plan_path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "onnxruntime-x86"),
        ({"device": "Linux aarch64"}, "onnxruntime-arm64"),
        ({"device": "Linux aarch64", "provider": TENSORRT}, "tensorrt"),
    ],
)
def test_a_profile_without_a_target_implies_one(fields, expected):
    profile = read_document(planc.Profile, RELEASED_PROFILE).model_copy(update=fields)
    runner = create_runner(create_plan(profile="p.json", provider=CPU), profile=profile)
    assert (runner.target.name, runner.timing_caveat) == (expected, None)
    with pytest.raises(planc.InputError, match=f"was measured for '{expected}'"):
        create_runner(create_plan("openvino", profile="p.json"), profile=profile)


def test_the_identity_depends_on_the_runtime_and_the_threads():
    runners = [open_runner(), open_runner(threads=2), open_runner("openvino")]
    assert len({runner.identity for runner in runners}) == 3
    assert open_runner().identity == runners[0].identity
    assert all(runner.device.runtime_version in runner.identity for runner in runners)


def test_openvino_returns_outputs_by_name_and_keeps_them_between_runs():
    model = build(
        "(float[N,3,8,8] x, float[1] unused) => (float[N,4,8,8] y, float[N,4,8,8] copy, int64[N,1,8,8] best)",
        "y = Conv(x, $w[4,3,1,1])\ncopy = Identity(y)\nbest = ArgMax<axis=1>(y)",
    )
    feeds = FEEDS | {"unused": np.zeros(1, np.float32)}
    reference, loaded = Session(model), open_runner("openvino").load_model(model)
    assert (loaded.inputs, loaded.outputs) == (reference.inputs, reference.outputs)
    actual = loaded.run(feeds, ["best", "copy", "y"])
    loaded.native.run(None, feeds | {"x": -FEEDS["x"]})
    for array, expected in zip(actual, reference.run(feeds, ["best", "copy", "y"]), strict=True):
        assert array.dtype == expected.dtype
        np.testing.assert_allclose(array, expected, atol=1e-5)
    with pytest.raises(RunError, match="'x' is missing"):
        loaded.run({"unused": feeds["unused"]})


def test_openvino_rejects_a_model_with_a_run_error():
    with pytest.raises(RunError, match="OpenVINO cannot load it"):
        open_runner("openvino").load_model(build("(float[1] x) => (float[1] y)", "y = custom.Unknown(x)"))


def test_external_data_outside_the_models_directory_is_not_read(tmp_path):
    onnx.save(model := chain(32, 4), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    [actual] = open_runner("openvino").run(tmp_path / "m.onnx", FEEDS)
    np.testing.assert_allclose(actual, Session(chain(32, 4)).run(FEEDS)[0], atol=1e-4)
    model.graph.initializer[0].external_data[0].value = "../m.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(planc.InputError, match="outside its directory"):
        open_runner("openvino").load_model(tmp_path / "inner/m.onnx")


def test_a_missing_openvino_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(planc.InputError, match="extra `openvino`"):
        planc.bench(chain(4), target="openvino")


def test_an_openvino_profile_records_its_target(monkeypatch):
    monkeypatch.setattr("planc.measure.latency.SECONDS", 0)
    profile = planc.profile(chain(16, 4), target="openvino", prunings=1)
    assert (profile.target, profile.provider, len(profile.layers)) == ("openvino", "OpenVINO", 2)
    assert create_runner(create_plan(profile="p.json"), profile=profile).provider == "OpenVINO"


def test_without_tensorrt_latency_is_predicted_from_operation_counts():
    runner = create_runner(create_plan("tensorrt"))
    with gathering() as notes:
        benchmark = LatencyBenchmark(baseline := trace_model(chain(16, 4)), runner)
    assert benchmark.measure_ratio(load(chain(8, 4)).graph) == 0.5
    assert notes == [runner.timing_caveat]
    assert "predicted from operation counts" in notes[0]
    layers = time_layers(baseline, runner).layers
    assert layers["c2"] / layers["c1"] == pytest.approx(4 / 3)


@on_x86
def test_x86_stands_in_for_arm64_but_does_not_hold_a_latency_limit():
    assert "its architecture is x86_64" in create_runner(create_plan("onnxruntime-arm64")).timing_caveat
    runner = create_runner(create_plan("onnxruntime-arm64", "budget", max_latency="5ms"))
    with pytest.raises(planc.InputError, match="max_latency: this machine cannot time onnxruntime-arm64"):
        LatencyBenchmark(trace_model(chain(4)), runner)
    with pytest.raises(planc.InputError, match="cannot time onnxruntime-arm64"):
        planc.bench(chain(4), target="onnxruntime-arm64")


def test_a_named_provider_that_is_missing_prevents_timing_but_not_replay():
    runner = create_runner(create_plan(provider=CUDA))
    np.testing.assert_array_equal(runner.run(chain(4), FEEDS), Session(chain(4)).run(FEEDS))
    with pytest.raises(planc.InputError, match="onnxruntime-gpu"):
        runner.load_for_timing(chain(4))


@pytest.mark.parametrize("target", ["onnxruntime-arm64", "tensorrt"])
def test_full_8_bit_weights_do_not_saturate_when_x86_scores_them(target):
    model = build("(uint8[4,64] x) => (int32[4,16] y)", "y = MatMulInteger(x, $w[64,16])", w=np.int8(127))
    [actual] = create_runner(create_plan(target)).run(model, {"x": np.full((4, 64), 255, np.uint8)})
    assert (actual == 64 * 255 * 127).all()
