"""Fine-tuning never makes a model worse, and says what it gained."""

import json

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

from planc.base.errors import InputError  # noqa: E402
from planc.formats.agreement import Agreement  # noqa: E402
from planc.runtime.session import Session  # noqa: E402
from planc.torch.training import finetune  # noqa: E402
from planc.torch.training.rates import suited_rate  # noqa: E402
from planc.torch.training.samples import Samples  # noqa: E402
from planc.torch.training.selection import Selection  # noqa: E402
from planc.torch.training.validation import Score  # noqa: E402
from tests.support import build  # noqa: E402

RECIPE = {"version": 1, "task": "classification", "steps": 40, "validate_every": 10, "checkpoint_every": 40}
RANDOM = np.random.default_rng(0)
RIGHT, NOISE = RANDOM.normal(size=(2, 8, 4))
X = RANDOM.normal(size=(700, 8)).astype(np.float32)
LABELS = (X @ RIGHT).argmax(1)


@pytest.fixture
def data(tmp_path):
    np.savez(tmp_path / "data.npz", x=X[:500], labels=LABELS[:500])
    return tmp_path / "data.npz"


def linear(path, weight, size=1.0):
    """The weights are `size` times as large as usual and a constant makes up for it, as folding BatchNorm does."""
    body = "p = MatMul(x, $w[8,4])  logits = Mul(p, $k[])"
    onnx.save(build("(float[N,8] x) => (float[N,4] logits)", body, w=weight * size, k=3 / size), path)
    return path


def accuracy(model, rows=slice(500, None)):
    return np.mean(Session(model, threads=1).run({"x": X[rows]})[0].argmax(1) == LABELS[rows])


def test_a_ruinous_rate_leaves_the_starting_model(tmp_path, data):
    model = linear(tmp_path / "model.onnx", RIGHT, 1e-3)
    recipe = RECIPE | {"optimizer": {"learning_rate": 0.1, "schedule": "constant"}}

    trained = finetune(recipe, model, data=data)

    assert trained.history[-1]["accuracy"] < 0.95
    assert onnx.load(trained.model) == onnx.load(model)
    assert (trained.step, trained.gain) == (0, 0)
    assert trained.text().splitlines()[-1].startswith("Gained nothing")


def test_the_best_step_is_written_also_after_a_resume(tmp_path, data, monkeypatch):
    honest, calls = Samples.loss, iter(range(10**6))

    def loss(*arguments):
        value = honest(*arguments)
        return -100 * value if value.requires_grad and next(calls) >= 20 else value

    monkeypatch.setattr(Samples, "loss", loss)
    model, recipe = linear(tmp_path / "model.onnx", RIGHT + NOISE), RECIPE | {"optimizer": {"learning_rate": 0.15}}

    trained = finetune(recipe, model, data=data)
    written = trained.model.read_bytes()

    assert trained.step in (10, 20) and trained.history[-1]["accuracy"] < 0.7
    assert accuracy(trained.model) > 0.85
    assert finetune(recipe, model, data=data) == trained and trained.model.read_bytes() == written


def test_the_gain_is_that_on_the_validation_split(tmp_path):
    for name, rows in (("train", slice(500)), ("val", slice(500, None))):
        np.savez(tmp_path / f"{name}.npz", x=X[rows], labels=LABELS[rows])
    model = linear(tmp_path / "model.onnx", RIGHT + NOISE)

    trained = finetune(RECIPE | {"optimizer": {"learning_rate": 0.1}}, model, data=tmp_path)

    gain = accuracy(trained.model) - accuracy(model)
    assert trained.gain == pytest.approx(gain, abs=1e-5) and gain > 0.2
    assert f"Gained {100 * gain:.1f} points (classification), measured on 200 validation samples" in trained.text()
    assert json.loads((tmp_path / "model.finetuned.history.json").read_text())["after"]["drop"] == trained.after.drop


@pytest.mark.parametrize(("stated", "held"), [({}, 100), ({"hold_out": 0.1}, 50), ({"validation": False}, 0)])
def test_the_samples_that_score_are_not_trained_on(tmp_path, data, monkeypatch, stated, held):
    honest, seen = Samples._read, {True: set(), False: set()}

    def read(task, dataset, labels, indices):
        seen[dataset is task.train].update(dataset.rows[indices].tolist())
        return honest(task, dataset, labels, indices)

    monkeypatch.setattr(Samples, "_read", read)
    finetune(RECIPE | {"data": stated}, linear(tmp_path / "model.onnx", RIGHT + NOISE), data=data)
    assert (len(seen[True]), len(seen[False])) == (500 - held, held)
    assert not seen[True] & seen[False]


@pytest.mark.parametrize("size", [1e-5, 1e-2])
def test_the_default_rate_suits_the_size_of_the_weights(tmp_path, data, size):
    model = linear(tmp_path / "model.onnx", RIGHT + NOISE, size)
    trained = finetune(RECIPE | {"validate_every": 40}, model, data=data)
    assert accuracy(model) < 0.65 and accuracy(trained.model) > 0.85


@pytest.mark.parametrize(
    ("losses", "found"),
    [
        ({16: 0.9, 4: 0.7, 1: 0.8, 1 / 4: 0.9}, 4),
        ({4: 1.2, 1: 1.02, 1 / 4: 0.99}, 1),
        ({1: 0.95, 1 / 4: 0.7, 1 / 16: 0.8}, 1 / 4),
        ({1: np.inf, 1 / 4: 9, 1 / 16: 9.1, 1 / 64: 1, 1 / 256: 1}, 1 / 64),
    ],
    ids=["rises while it gains", "stays if harmless", "falls for a clear gain", "falls past ruin"],
)
def test_the_search_for_a_rate(losses, found):
    assert suited_rate(1.0, (losses | {0: 1.0}).__getitem__) == found


@pytest.mark.parametrize(
    ("basis", "steps", "chosen"),
    [
        ("estimated", [(0.07, 0.9), (0.075, 0.5), (0.11, 0.4)], 2),
        ("labels", [(0.07, 0.9), (0.075, 0.5), (0.07, 0.8)], 3),
        ("labels", [(0.09, 1.5)], 0),
        ("labels", [(0.01, 1.5)], 1),
        ("estimated", [(0.0, np.nan)], 0),
    ],
    ids=["close estimates", "labels", "luck", "a clear gain", "not finite"],
)
def test_which_step_is_the_best(basis, steps, chosen):
    def score(drop, loss):
        noise = {"interval": [drop - 0.04, drop + 0.04], "standard_error": 0.02, "samples": 50}
        return Score(
            {"drop": drop, "validation_loss": loss}, Agreement(task="classification", drop=drop, basis=basis, **noise)
        )

    selection = Selection(torch.nn.Identity(), score(0.1, 1.0), keeps_last=False)
    for step, figures in enumerate(steps, 1):
        selection.offer(step, score(*figures))
    assert selection.step == chosen


def test_labels_in_another_order_than_the_outputs_are_not_trained_in(tmp_path):
    np.savez(tmp_path / "data.npz", x=X, labels=np.array([2, 3, 0, 1])[LABELS])
    with pytest.raises(InputError, match="another order"):
        finetune(RECIPE, linear(tmp_path / "model.onnx", RIGHT), data=tmp_path / "data.npz")


@pytest.mark.parametrize("ending", ["Identity", "Sigmoid"])
def test_a_single_score_learns_two_classes(tmp_path, ending):
    model = build("(float[N,8] x) => (float[N,1] y)", f"p = MatMul(x, $w[8,1])  y = {ending}(p)")
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=X, labels=(X[:, 0] > 0).astype(int))
    recipe = RECIPE | {"optimizer": {"learning_rate": 0.2}}
    assert finetune(recipe, tmp_path / "model.onnx", data=tmp_path / "data.npz").after.scores[1] > 0.9
