"""The policy paper's 15 plans, against its tables."""

import json
from pathlib import Path

import pytest

import planc
from tests import networks

PLANS = Path(__file__).parents[3] / "plans" / "vgg16"
GOLDEN = json.loads(Path(__file__).with_name("vgg16_golden.json").read_text())


@pytest.fixture(scope="module")
def vgg16(tmp_path_factory):
    return networks.vgg16(tmp_path_factory.mktemp("vgg16") / "vgg16.onnx")


@pytest.mark.parametrize("name", GOLDEN)
def test_a_policy_gives_the_papers_counts(name, vgg16):
    # The counts do not depend on the criterion, and "random" spares reading half a gigabyte of zeros.
    plan = json.loads((PLANS / f"{name}.json").read_text()) | {"criterion": "random", "recover": "none"}

    result = planc.apply(plan, vgg16, verify=False)

    assert (result.before.params, result.before.flops) == (134_301_514, 30_933_948_928)
    assert (result.after.params, result.after.flops) == (GOLDEN[name]["params"], GOLDEN[name]["flops"])
    assert networks.kept_widths(result) == GOLDEN[name]["kept"]


@pytest.mark.parametrize("batch_norm", [False, True])
def test_the_plans_apply_to_a_narrow_vgg16(batch_norm, tmp_path):
    torch = pytest.importorskip("torch")
    from planc.torch import export, models

    export(models.vgg16(10, batch_norm, width=1 / 16, image_size=32), torch.zeros(1, 3, 32, 32), tmp_path / "m.onnx")

    result = planc.apply(PLANS / "gpr50-pd1.json", tmp_path / "m.onnx")

    assert networks.kept_widths(result) == [width // 16 for width in GOLDEN["gpr50-pd1"]["kept"]]


def test_the_torch_model_has_the_papers_parameters():
    torch = pytest.importorskip("torch")
    from planc.torch import models

    with torch.device("meta"):
        assert sum(weight.numel() for weight in models.vgg16(10).parameters()) == 134_301_514
