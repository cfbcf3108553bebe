"""Providers and failures. No GPU is needed: its session is a stand-in."""

import os
import sys
from types import SimpleNamespace
from unittest.mock import Mock, call

import numpy as np
import onnx
import onnxruntime
import pytest

import planc
from planc.graph.load import load
from planc.graph.trace import trace_at
from planc.measure.kernels import time_layers
from planc.runtime.device import onnxruntime_model
from planc.runtime.runner import create_runner
from planc.runtime.session import CPU, CUDA, TENSORRT, Session
from tests.support import build, chain

FEEDS = {"x": np.ones((1, 3, 8, 8), np.float32)}


@pytest.fixture
def gpu(monkeypatch):
    """What opens a session, on a machine where every provider loads and TensorRT takes the whole model."""
    native = Mock()
    native.get_inputs.return_value = []
    native.get_outputs.return_value = [SimpleNamespace(name="y")]
    native.get_providers.return_value = [TENSORRT, CUDA, CPU]
    native.get_provider_graph_assignment_info.return_value = [SimpleNamespace(ep_name=TENSORRT)]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", opener := Mock(return_value=native))
    return opener


@pytest.mark.parametrize(("asked", "used"), [([TENSORRT], [TENSORRT, CUDA]), ([TENSORRT, CPU], [TENSORRT, CUDA, CPU])])
def test_cuda_stands_behind_tensorrt(gpu, asked, used):
    Session(b"", providers=asked)
    assert gpu.call_args.kwargs["providers"] == used


def test_a_provider_that_fails_to_load_is_not_timed_on_the_processor(gpu):
    gpu.return_value.get_providers.return_value = [CPU]
    with pytest.raises(planc.InputError, match=f"{CUDA}: .*failed to load"):
        planc.bench(chain(4), providers=[CUDA])


@pytest.mark.skipif("AzureExecutionProvider" not in onnxruntime.get_available_providers(), reason="not in this build")
def test_nor_is_one_that_takes_no_node():
    with pytest.raises(planc.InputError, match="runs no part of the model"):
        planc.bench(chain(4), providers=["AzureExecutionProvider"])


def test_a_timed_run_on_a_gpu_copies_nothing_and_waits_for_its_end(gpu):
    native = gpu.return_value
    run = Session(b"", providers=[TENSORRT], threads=1).runtime_model.create_timed_call(FEEDS)
    binding = native.io_binding.return_value
    binding.bind_output.assert_called_once_with("y", "cuda")
    native.reset_mock()
    run()
    assert native.mock_calls == [call.run_with_iobinding(binding), call.io_binding().synchronize_outputs()]


def test_the_real_runtime_accepts_the_binding(monkeypatch):
    monkeypatch.setattr(onnxruntime_model, "DEVICES", {CPU: "cpu"})
    opened = Session(chain(4))
    binding = opened.native.io_binding()
    monkeypatch.setattr(opened.native, "io_binding", lambda: binding)
    opened.runtime_model.create_timed_call(FEEDS)()
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), opened.run(FEEDS))


def test_only_one_thread_of_the_processor_is_timed_by_its_own_clock():
    assert [Session(chain(4), threads=threads).runtime_model.runs_on_calling_thread for threads in (1, 2)] == [
        True,
        False,
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_path_need_not_be_utf8(tmp_path):
    onnx.save(chain(32, 4), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).rename(folder / name)
    np.testing.assert_array_equal(Session(folder / "m.onnx").run(FEEDS), Session(chain(32, 4)).run(FEEDS))


def test_running_out_of_memory_is_not_blamed_on_the_model():
    model = build("(int64[1] size) => (float[N] y)", "y = ConstantOfShape(size)")
    with pytest.raises(planc.InputError, match="memory ran out"):
        Session(model).run({"size": np.array([2**55])})


def test_a_plans_provider_and_options_reach_scoring_timing_and_layer_times(gpu):
    allocation = {"kind": "fastest", "provider": TENSORRT, "provider_options": {"trt_fp16_enable": True}}
    runner = create_runner(planc.Plan.model_validate({"version": 1, "allocation": allocation}))
    runner.load_model(chain(4))
    time_layers(trace_at(load(chain(4)).graph, None), runner)
    used = [(each.kwargs["providers"], each.kwargs["provider_options"]) for each in gpu.call_args_list]
    assert used == [([TENSORRT, CUDA], [{"trt_fp16_enable": True}, {}])] * 2
