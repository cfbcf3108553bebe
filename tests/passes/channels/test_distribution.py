import re

import numpy as np
import pytest

import planc
from planc.base.errors import CheckError, InputError
from tests import networks

SHAPED = ["PD2", "PD3", "PD4", "PD5"]
VGG16_WIDTHS = np.array([64, 64, 128, 128, 256, 256, 256, *[512] * 6, 4096, 4096])


@pytest.fixture(scope="module")
def vgg16(tmp_path_factory):
    return networks.vgg16(tmp_path_factory.mktemp("vgg16") / "m.onnx")


@pytest.fixture(scope="module")
def resnet50(tmp_path_factory):
    return networks.resnet50(tmp_path_factory.mktemp("resnet50") / "m.onnx")


def solve(model, pd, gpr, **fields):
    allocation = {"kind": "distribution", "pd": pd, "gpr": gpr}
    plan = {"version": 1, "allocation": allocation, "align": 1, "criterion": "random", "recover": "none", **fields}
    return planc.apply(plan, model, verify=False)


def miss(model, result, gpr, **fields):
    return abs(result.after.flops - solve(model, "PD1", gpr, **fields).after.flops) / result.before.flops


def has_shape(rates, pd):
    early, middle, late = (part.mean() for part in np.array_split(np.array(rates), 3))
    orders = {"PD2": (early, middle, late), "PD3": (late, middle, early)}
    orders |= {"PD4": (max(early, late), middle), "PD5": (middle, min(early, late))}
    return bool((np.diff(orders[pd]) > 0.01).all())


@pytest.mark.parametrize("gpr", [0.2, 0.85])
@pytest.mark.parametrize("pd", SHAPED)
def test_vgg16_keeps_the_uniform_flops(pd, gpr, vgg16):
    result = solve(vgg16, pd, gpr)

    rates = 1 - networks.kept_widths(result) / VGG16_WIDTHS
    assert miss(vgg16, result, gpr) < 0.001
    assert has_shape(rates[:13], pd)
    assert rates[13:] == pytest.approx(gpr, abs=1 / 4096)


def test_pd1_is_the_papers_uniform_policy(vgg16):
    assert solve(vgg16, "PD1", 0.3).after.flops == 15_053_280_480


@pytest.mark.parametrize("pd", SHAPED)
def test_resnet50_has_the_stated_shapes(pd, resnet50):
    result = solve(resnet50, pd, 0.3)

    kept = dict(zip(result.lock.kept, networks.kept_widths(result), strict=True))
    rates = [1 - width / (32 << int(name[5])) for name, width in kept.items() if re.search(r"\.conv[12]", name)]
    assert len(rates) == 32
    assert has_shape(rates, pd)
    assert miss(resnet50, result, 0.3) < 0.001


def test_points_alignment_and_layers_are_honoured(vgg16):
    fields = {"align": 16, "layers": {"features.28": {"keep": 100}}}
    result = solve(vgg16, [[0, 0], [0.1, 0], [1, 1]], 0.2, **fields)

    kept = dict(zip(result.lock.kept, networks.kept_widths(result), strict=True))
    assert not {"features.0", "features.2"} & set(kept)
    assert kept.pop("features.28") == 100
    assert all(width % 16 == 0 for width in kept.values())
    assert miss(vgg16, result, 0.2, **fields) < 0.005


def test_an_impossible_shape_names_the_nearest_gpr_that_works(vgg16):
    only_late = [[0, 0], [0.7, 0], [1, 1]]

    with pytest.raises(CheckError, match=r"cannot keep the 25\.1%") as failure:
        solve(vgg16, only_late, 0.5)

    nearest = float(re.search(r"can keep is (0\.\d+)", failure.value.fix)[1])
    assert miss(vgg16, solve(vgg16, only_late, nearest), nearest) < 0.001
    with pytest.raises(CheckError):
        solve(vgg16, only_late, nearest + 0.03)


@pytest.mark.parametrize(
    ("pd", "cause"), [([[1, 1], [0, 2]], "do not rise"), ([[0, 0], [1, 0]], "every height is 0"), ("PD6", "PD5")]
)
def test_bad_shapes_are_refused(pd, cause, vgg16):
    with pytest.raises(InputError, match=cause):
        solve(vgg16, pd, 0.3)
