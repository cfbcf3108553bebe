"""The chain under `fastest`, `frontier` and a budget, on a device with known costs."""

import math
import shutil

import onnx
import pytest

torch = pytest.importorskip("torch")

import planc  # noqa: E402
from planc.distillation import chain  # noqa: E402
from planc.distillation.config import CONFIG  # noqa: E402
from planc.reporting.findings import findings  # noqa: E402
from planc.training.losses import DistillationLoss  # noqa: E402
from tests.distillation.models import build_cnn, create_plan  # noqa: E402
from tests.support import operators_of, pictures, relative_error, widths  # noqa: E402

SAMPLES, UNSEEN = pictures(200, (12, 12)), pictures(64, (12, 12), seed=1)
FASTEST = create_plan({"kind": "fastest"}, max_drop=0.1, use=["channels"])
BUDGET = create_plan({"kind": "budget", "max_latency": 0.15}, max_drop=1, use=["channels", "depth", "int8"])


@pytest.fixture(scope="module", autouse=True)
def cache_directory(tmp_path_factory):
    """The searches without training share their trials."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLANC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def one_mild_stage(monkeypatch):
    monkeypatch.setattr(chain, "MAX_STAGES", 1)
    monkeypatch.setitem(vars(CONFIG), "first_ratio", 0.8)
    monkeypatch.setitem(vars(CONFIG), "first_round_steps", 400)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("chain")
    onnx.save(build_cnn(), path / "model.onnx")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chain, "propose_relu", lambda _: (["c0", "c1", "c2"], 1))  # The device prices no activation.
        planc.apply(BUDGET, path / "model.onnx", path / "out.onnx", data=SAMPLES)
    return path


def test_a_budget_is_reached_in_stages_and_replays(directory):
    replayed = planc.apply(directory / "out.lock.json", directory / "model.onnx", directory / "again.onnx")
    assert replayed.lock.stages and replayed.lock.activations and "Sigmoid" not in operators_of(replayed)
    assert (directory / "again.onnx").read_bytes() == (directory / "out.onnx").read_bytes()


def test_goldens_and_reports_show_all_stages_without_the_weights(directory, tmp_path):
    lock, model = shutil.copy(directory / "out.lock.json", tmp_path), directory / "model.onnx"
    planc.check({"version": 1}, directory / "out.onnx", tmp_path / "golden", update=True)
    assert planc.check(lock, model, tmp_path / "golden").diff == ""
    assert widths(directory / "out.onnx").items() <= findings(planc.report(model, plan=lock)).kept.items()


def test_a_replay_without_the_weights_trains_every_stage(directory, tmp_path):
    lock = shutil.copy(directory / "out.lock.json", tmp_path)
    result = planc.apply(lock, directory / "model.onnx", data=SAMPLES)
    assert widths(result) == widths(directory / "out.onnx")
    errors = [relative_error(each, build_cnn(), UNSEEN) for each in (result, directory / "out.onnx")]
    assert errors[0] < 1.3 * errors[1]


def test_fastest_beats_the_search_without_training_and_resumes(one_mild_stage, monkeypatch):
    result = planc.apply(FASTEST, build_cnn(), data=SAMPLES)
    assert result.lock.search.chosen.startswith("distilled") and result.lock.upper_bound <= 0.1
    monkeypatch.delattr(DistillationLoss, "__call__")
    assert planc.apply(FASTEST, build_cnn(), data=SAMPLES).model == result.model


def test_a_chain_that_diverges_leaves_the_result_without_training(one_mild_stage, monkeypatch):
    compute_loss = DistillationLoss.__call__
    monkeypatch.setattr(DistillationLoss, "__call__", lambda *arguments: compute_loss(*arguments) * math.nan)
    result = planc.apply(FASTEST | {"confidence": 0.91}, build_cnn(), data=SAMPLES)
    assert result.lock.search.chosen.startswith("trial") and not result.lock.is_distilled
    assert any("the loss is nan" in note for note in result.notes)


def test_the_frontier_gains_points_that_replay(one_mild_stage, tmp_path):
    onnx.save(build_cnn(), model := tmp_path / "model.onnx")
    results = planc.frontier(FASTEST, model, tmp_path / "frontier", data=SAMPLES).results
    name, result = next((name, each) for name, each in results.items() if each.lock.is_distilled)
    assert planc.apply(tmp_path / f"frontier/{name}.lock.json", model).model == result.model
