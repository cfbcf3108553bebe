"""A checkpoint of planc 0.1 resumes. The hashes here are those that it wrote for these runs."""

import json

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

from safetensors.torch import save_file  # noqa: E402

from planc.torch.training import finetune  # noqa: E402

TEXT = """<ir_version: 10, opset_import: ["": 18]>
g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 0, 0, 1}, float "p2o.helper.constant.2" = {3}> {
    a = MatMul(x, w)  y = Add(a, "p2o.helper.constant.2") }"""
RECIPE = {"version": 1, "task": "classification", "steps": 2, "optimizer": {"vector_gain": 1}}
IDENTITY = "faf3830bc86d8a30d88c87749730c7c1b987f700a03a2f3d7e09a2d846db0a26"


def write_inputs(folder):
    onnx.save(onnx.parser.parse_model(TEXT), folder / "model.onnx")
    np.savez(
        folder / "data.npz", x=np.linspace(0, 0.1, 200, dtype=np.float32).reshape(100, 2), labels=np.arange(100) % 2
    )


def test_with_its_data_on_the_command_line_no_validation_and_a_trained_constant(tmp_path, caplog):
    write_inputs(tmp_path)
    weights = {"model/w": torch.eye(2), "model/p2o.helper.constant.2": torch.tensor(3.0)}
    notes = {"format": "planc-checkpoint", "version": "1", "identity": IDENTITY, "progress": json.dumps([1, [], [0.7]])}
    save_file(weights, tmp_path / "out.checkpoint.safetensors", notes)
    caplog.set_level("INFO", "planc")

    for step in (1, 2):
        finetune(RECIPE, tmp_path / "model.onnx", tmp_path / "out.onnx", data=tmp_path / "data.npz")
        assert f"resuming after step {step} of 2" in caplog.text
