import numpy as np
import pytest

from planc.runtime.session import Session
from tests import networks


@pytest.fixture
def study(tmp_path):
    """A sweep over a small classifier, on splits that are labelled with its own answers."""
    model = networks.chain(tmp_path / "model.onnx")
    (tmp_path / "data").mkdir()
    for seed, split in enumerate(("train", "val", "test")):
        x = networks.samples(96, seed)["x"] * np.linspace(0.05, 3, 96, dtype=np.float32)[:, None, None, None]
        np.savez(tmp_path / "data" / f"{split}.npz", x=x, labels=Session(model).run({"x": x})[0].argmax(1))
    return {
        "version": 1,
        "model": str(model),
        "data": {"path": str(tmp_path / "data")},
        "plan": {"allocation": {"kind": "uniform"}, "align": 1, "recover": "none"},
        "grid": {"allocation.ratio": [0.25], "criterion": ["weight", "random"]},
    }
