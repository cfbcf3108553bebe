import numpy as np
import pytest
from PIL import Image

from tests.squares import put


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """Class folders of noisy 8x8 images, striped across or down."""
    folder, rng = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    for split, count in (("train", 12), ("val", 8)):
        for name, pattern in zip(("across", "down"), np.indices((8, 8, 3))[:2] % 2, strict=True):
            for number in range(count):
                pixels = 120 * pattern + rng.integers(120, size=pattern.shape)
                put(folder / split / name / f"{number}.png", Image.fromarray(pixels.astype(np.uint8)))
    return folder


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """An untrained two-class model for the stripes."""
    torch = pytest.importorskip("torch")
    from planc.torch import export

    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    path = tmp_path_factory.mktemp("classifier") / "model.onnx"
    return export(nn.Sequential(*layers, nn.Linear(8, 2)), torch.zeros(1, 3, 8, 8), path)


@pytest.fixture
def recipe(stripes):
    return {
        "version": 1,
        "task": "classification",
        "data": {"path": str(stripes), "preprocess": "inception"},
        "augment": {"flip": 0.5, "shift": 1},
        "epochs": 10,
        "batch_size": 8,
        "optimizer": {"learning_rate": 0.05},
    }
