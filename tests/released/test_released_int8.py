"""planc 0.2.0 wrote everything under `v0_2_0_int8/`, or was given it as input. Never regenerate it."""

from pathlib import Path

import numpy as np
import pytest

import planc
from planc.runtime.session import Session

FIXTURES = Path(__file__).with_name("v0_2_0_int8")
LOCKS = {"cnn": "cnn", "cnn_refit": "cnn", "mlp_dynamic": "mlp", "mlp_static": "mlp"}


@pytest.mark.parametrize("name", LOCKS)
def test_a_released_int8_lock_matches_its_golden_and_is_as_accurate(name):
    lock, model, data = FIXTURES / f"{name}.lock.json", *(FIXTURES / f"{LOCKS[name]}.{end}" for end in ("onnx", "npz"))
    assert planc.check(lock, model, FIXTURES / f"{name}.golden").diff == ""

    result = planc.apply(lock, model, data=data)

    assert result.lock.int8.scheme == "planc-0.2"
    assert planc.check(result.lock, model, FIXTURES / f"{name}.golden").diff == ""
    [expected], [actual] = (Session(each).run(dict(np.load(data))) for each in (model, result.model))
    released = np.load(FIXTURES / "outputs.npz")[name]
    assert np.linalg.norm(actual - expected) < 1.5 * np.linalg.norm(released - expected)
