import json
import math

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import planc  # noqa: E402
from planc.base.errors import InputError  # noqa: E402
from planc.formats.recipe import Optimizer  # noqa: E402
from planc.torch import Sparsity, channel_prices, export, load  # noqa: E402
from planc.torch.gates import GatedSum  # noqa: E402
from planc.torch.models import yolov7  # noqa: E402
from planc.torch.training import finetune  # noqa: E402
from planc.torch.training.rates import sparse_vector_gain  # noqa: E402
from tests.support import build, norm, operand  # noqa: E402


def unit():
    return nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16))


@pytest.mark.parametrize(("gates", "penalty"), [("softmax", math.log(2)), ("sigmoid", 1.0)])
def test_the_term_and_that_both_readings_move_the_gates(gates, penalty):
    model = GatedSum(unit(), unit(), gates=gates)
    assert Sparsity(model, a=2, b=0.5)().item() == pytest.approx(2 * penalty + 0.5 * 32)
    model.delta.data = torch.tensor([0.1, -0.1])
    Sparsity(model)().backward()
    assert model.delta.grad[1] > 0


@pytest.mark.parametrize("steps", [20, 200])
def test_the_pull_does_not_depend_on_the_length_of_the_run(steps):
    model = unit()
    sparsity, optimizer = Sparsity(model, steps=steps), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad(), sparsity().backward(), optimizer.step()
    assert sparsity.distribution()["scale_p50"] == pytest.approx(1 - 38_000 * 0.1 * 1e-4, abs=1e-4)


def test_scales_become_sparse_under_loss_scaling_and_it_is_logged(caplog):
    caplog.set_level("INFO", "planc")
    torch.manual_seed(0)
    model = nn.Sequential(*unit(), nn.ReLU(), nn.Linear(16, 1))
    sparsity = Sparsity(model, b=6e-5, steps=200, log_every=200)
    optimizer, scaler = torch.optim.Adam(model.parameters(), 0.02), torch.amp.GradScaler("cpu", 1024.0)
    for _ in range(200):
        x = torch.randn(256, 4)
        with torch.autocast("cpu", torch.float16):
            error = nn.functional.mse_loss(model(x), x[:, :1].abs())
            loss = error + sparsity()
        optimizer.zero_grad(), scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
    assert error < 0.05
    assert 0.5 <= sparsity.distribution()["scales_near_zero"] < 1
    assert "% below 0.01" in caplog.text


def test_the_head_of_yolov7_is_spared():
    model = yolov7(2, multi_branch=True, width=1 / 16)
    Sparsity(model)().backward()
    pulled = {name for name, weight in model.named_parameters() if weight.grad is not None}
    assert pulled == {n for n, _ in model.named_parameters() if n.endswith(("bn.weight", "delta")) and "head" not in n}


def test_a_model_without_scales_is_refused():
    with pytest.raises(InputError, match="no trainable BatchNorm"):
        Sparsity(nn.Linear(2, 2))


def stages():
    """A wide map, then a small one."""
    torch.manual_seed(0)
    early = nn.Conv2d(3, 16, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    late = nn.Conv2d(16, 32, 1, 8, bias=False), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(*early, *late, nn.Conv2d(32, 2, 1, bias=False), nn.BatchNorm2d(2))


@pytest.mark.parametrize("as_file", [False, True])
def test_a_channel_costs_the_flops_that_make_it_and_read_it(tmp_path, as_file):
    model, example = stages(), torch.zeros(1, 3, 16, 16)
    if as_file:
        model = load(export(model, example, tmp_path / "model.onnx"))
    prices = channel_prices(model, example)
    early, late = 2 * (256 * 3 + 4 * 32), 2 * 4 * (16 + 2)
    assert {name: set(each.tolist()) for name, each in prices.items()} == {"1": {early}, "4": {late}, "7": {0}}

    Sparsity(model, b=1, prices=prices)().backward()
    pulls = [model.get_submodule(name).weight.grad for name in prices]
    assert pulls[0][0] / pulls[1][0] == pytest.approx(early / late)
    assert torch.cat(pulls).mean() == pytest.approx(1)


def test_scales_that_go_together_share_their_cost_and_the_head_pays_too():
    model = yolov7(2, width=1 / 16)
    prices = channel_prices(model, torch.zeros(1, 3, 64, 64))
    Sparsity(model, prices=prices)().backward()
    # A 3x3 and a 1x1 filter over 8 channels, and 21 outputs, at 8x8 positions.
    assert set(prices["head.p3.rep.dense.bn"].tolist()) == {2 * 64 * (8 * 10 + 21) / 2}
    assert model.head.p3.rep.point.bn.weight.grad.all()


def test_a_profile_prices_by_time_and_must_fit_the_model(tmp_path):
    model, example = stages(), torch.zeros(1, 3, 16, 16)
    profile = json.loads(planc.profile(export(model, example, tmp_path / "model.onnx")).text())
    # On this device only the layers on the small map take time.
    whole = profile["measurements"][0]["work"]["pointwise/1"]
    for measurement in profile["measurements"]:
        measurement["share"] = measurement["work"]["pointwise/1"] / whole
    (tmp_path / "profile.json").write_text(json.dumps(profile))

    prices = channel_prices(model, example, tmp_path / "profile.json")

    assert prices["1"][0] / prices["4"][0] < 4  # By FLOPs it is 12.
    with pytest.raises(InputError, match="another input size"):
        channel_prices(model, torch.zeros(1, 3, 32, 32), tmp_path / "profile.json")


def test_by_default_a_short_run_lets_scales_reach_zero_and_ends_on_its_last_step(tmp_path, recipe, classifier):
    recipe |= {"epochs": 20, "sparsity": {"b": 1e-2}, "optimizer": {"learning_rate": 1e-3}}
    trained = finetune(recipe, classifier, tmp_path / "out.onnx")
    assert trained.step == 60
    assert trained.history[-1]["scale_p50"] < 0.05
    stated = finetune(
        recipe | {"optimizer": {"learning_rate": 1e-3, "vector_gain": 1}}, classifier, tmp_path / "1.onnx"
    )
    assert stated.history[-1]["scale_p50"] > 0.9


def test_training_ends_with_the_statistics_of_its_last_weights(tmp_path):
    body = f"p = MatMul(x, $w[2,2])  y = BatchNormalization<momentum=0.99>(p, {norm('n', 2)})"
    onnx.save(build("(float[N,2] x) => (float[N,2] y)", body, w=np.eye(2), n_var=100.0), tmp_path / "model.onnx")
    x = np.random.default_rng(0).normal(0, 0.1, (500, 2)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=x, labels=x.argmax(1))
    recipe = {"version": 1, "task": "classification", "steps": 2, "sparsity": {}}
    trained = finetune(recipe, tmp_path / "model.onnx", data=tmp_path / "data.npz")
    assert operand(onnx.load(trained.model), "y", 4) == pytest.approx([0.01, 0.01], rel=0.25)


def test_a_long_run_needs_no_gain():
    assert sparse_vector_gain(Optimizer(), 1e-3, 38_000) == sparse_vector_gain(Optimizer(name="sgd"), 1e-2, 10) == 1
