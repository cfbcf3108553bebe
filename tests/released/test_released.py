"""Everything under `files/` was written by planc 0.1.0, or is an input that it was given. Never regenerate it.

`answers.npz` holds an input for each model, and what the model of each lock made of it then.
"""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import planc
from planc.runtime.session import Session
from planc.sweep import findings

MODELS = dict.fromkeys(("ratio", "zero", "fused", "refit", "latency"), "classifier")
MODELS |= {"branches": "branches", "heads": "attention"}
DATA = {"refit": "data/train.npz", "heads": "tokens.npz"}


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("files"), tmp_path / "released"))


def stored(path):
    return json.loads(Path(path).read_text())


def test_documents_are_valid_and_known_by_their_kind():
    kinds = {f"{name}.json": "plan" for name in MODELS} | {f"{name}.lock.json": "lock" for name in MODELS}
    kinds |= {"classifier.profile.json": "profile", "recipe.json": "recipe", "study.json": "sweep"}
    assert {path.name: planc.validate(path) for path in Path().glob("*.json")} == kinds


@pytest.mark.parametrize("name", MODELS)
def test_a_lock_replays_to_the_model_that_it_stood_for(name):
    lock, answers = stored(f"{name}.lock.json"), np.load("answers.npz")

    result = planc.apply(f"{name}.lock.json", f"{MODELS[name]}.onnx", "again.onnx", data=DATA.get(name))

    assert result.lock.kept == lock["kept"]
    assert result.after.model_dump().items() >= lock["after"].items()
    feeds, then, norm = {"x": answers[f"{MODELS[name]}.x"]}, answers[name], np.linalg.norm
    [now], [original] = (Session(path).run(feeds) for path in ("again.onnx", f"{MODELS[name]}.onnx"))
    if name in DATA:  # A lock holds no weights. Those that today's refit finds must serve at least as well.
        assert norm(now - original) < norm(then - original) + 1e-4 * norm(then)
    else:
        assert norm(now - then) < 1e-5 * norm(then)


@pytest.mark.parametrize("name", ["ratio", "zero", "fused", "branches", "latency"])
def test_a_plan_without_data_decides_as_it_did(name):
    assert planc.apply(f"{name}.json", f"{MODELS[name]}.onnx").lock.kept == stored(f"{name}.lock.json")["kept"]


@pytest.mark.parametrize("name", ["ratio", "branches", "heads"])
def test_a_golden_still_matches_and_can_be_updated(name):
    arguments = f"{name}.lock.json", f"{MODELS[name]}.onnx", f"{name}.golden"
    assert planc.check(*arguments, data=DATA.get(name)).diff == ""
    assert planc.check(*arguments, data=DATA.get(name), update=True).passed


def test_a_checkpoint_resumes(caplog):
    pytest.importorskip("torch")
    with caplog.at_level(logging.INFO, "planc"):
        trained = planc.finetune("recipe.json", "classifier.onnx", "tuned.onnx")
    assert "resuming after step 4 of 8" in caplog.text
    assert [record["step"] for record in trained.history][-2:] == [4, 8]


def test_a_sweep_goes_on_in_its_folder_and_keeps_its_steps(monkeypatch):
    monkeypatch.setattr(findings, "find_spec", lambda name: None)
    folder = Path("study.results")
    steps = {path: path.read_bytes() for path in folder.glob("steps/*/*")}
    winners = (folder / "winners.csv").read_text()
    assert (
        planc.apply(folder / "winner-0.5.json", "classifier.onnx").after.flops
        == stored("ratio.lock.json")["after"]["flops"]
    )

    assert not planc.run_sweep("study.json", workers=1, timing=False).failed

    assert (folder / "winners.csv").read_text() == winners
    assert {path: path.read_bytes() for path in steps} == steps
