"""The target onnxruntime-arm64 on an emulated Cortex-A72, which `make arm64` creates."""

import os
from pathlib import Path

import numpy as np
import pytest

import planc
from planc.runtime.runner import open_runner
from tests.support import build, operators_of, pictures

ARM64_PYTHON = Path(os.environ.get("PLANC_TEST_ARM64_PYTHON", Path(__file__).parents[2] / ".venv-arm64/python"))
pytestmark = pytest.mark.skipif(not ARM64_PYTHON.is_file(), reason="needs `make arm64`")


def test_the_int8_outputs_on_arm64_match_those_that_the_host_scored():
    model = build(
        "(float[N,3,16,16] x) => (float[N,10] y)",
        """stem = Conv<pads=[1,1,1,1]>(x, $w0[32,3,3,3], $b0[32])
        r0 = Relu(stem)
        depthwise = Conv<group=32, pads=[1,1,1,1]>(r0, $w1[32,1,3,3], $b1[32])
        r1 = Relu(depthwise)
        pointwise = Conv(r1, $w2[32,32,1,1], $b2[32])
        sum = Add(pointwise, r0)
        pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(sum)
        flat = Flatten(pooled)
        y = Gemm(flat, $w3[2048,10], $b3[10])""",
    )
    plan = {"version": 1, "use": ["int8"], "target": "onnxruntime-arm64", "task": "regression", "max_drop": 0.2}
    result = planc.apply(plan, model, data=pictures(64))
    assert operators_of(result)["DequantizeLinear"] >= 4
    feeds = pictures(4, seed=1)
    with open_runner(command=str(ARM64_PYTHON)) as runner:
        assert (runner.target.name, runner.device.machine) == ("onnxruntime-arm64", "aarch64")
        [actual], [scored], [exact] = (
            runner.run(result.model, feeds),
            runner.host.run(result.model, feeds),
            runner.run(model, feeds),
        )
    assert np.linalg.norm(actual - scored) < 0.01 * np.linalg.norm(scored)
    assert np.linalg.norm(actual - exact) < 0.05 * np.linalg.norm(exact)
