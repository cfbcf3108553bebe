"""The YOLOv7 paper in miniature, through the command line."""

import json
from pathlib import Path

import pytest

pytest.importorskip("torch")

import planc
from planc.cli import main
from planc.formats.documents import read_json
from planc.measure.detection.detector import evaluate_detection
from tests.squares import write_set

ROOT = Path(__file__).parents[3]
PLANS = ROOT / "plans/yolov7"
MODEL = {"name": "yolov7", "width": 0.125}
RECIPE = {
    "version": 1,
    "task": "detection",
    "data": {"path": "squares", "size": 64},
    "augment": {"flip": 0.5},
    "batch_size": 8,
    "optimizer": {"name": "muon", "learning_rate": 0.008, "vector_gain": 6},
    "detection_loss": {"assignment": "anchors"},
    "checkpoint_every": 1000,
    "validate_every": 1000,
}


def learn(folder, command, name, *arguments, **changes):
    recipe, output = folder / f"{name}.json", folder / f"{name}.onnx"
    recipe.write_text(json.dumps(RECIPE | changes))
    assert main([command, str(recipe), *map(str, arguments), "-o", str(output), "--device", "cpu"]) == 0
    return output


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("method")
    write_set(folder / "squares", train=48, val=16)
    plain = learn(folder, "train", "plain", model=MODEL, steps=10)
    changes = {"model": MODEL | {"multi_branch": True}, "steps": 70, "sparsity": {"b": 8e-6}}
    return learn(folder, "train", "sparse", "--weights", plain, **changes)


def test_train_sparsify_prune_finetune_detect(sparse):
    folder = sparse.parent
    (record,) = read_json(folder / "sparse.history.json")["history"]
    assert record["scales_near_zero"] > 0.3
    pruned = planc.apply(read_json(PLANS / "custom.json") | {"fuse": False}, sparse, folder / "pruned.onnx")
    assert len(pruned.lock.branches) == 5
    tuned = learn(folder, "finetune", "tuned", folder / "pruned.onnx", steps=100)
    fused = planc.apply(PLANS / "fuse.json", tuned, folder / "fused.onnx")
    assert 4 * fused.after.params < pruned.before.params
    score = evaluate_detection(folder / "fused.onnx", folder / "squares", split="val", threads=1)
    assert score.map50 > 0.6
    assert score.map50 == pytest.approx(read_json(folder / "tuned.history.json")["history"][0]["map50"], abs=0.05)


@pytest.mark.parametrize("plan", sorted({*PLANS.glob("*.json")} - {PLANS / "fuse.json"}), ids=lambda path: path.stem)
def test_every_plan_applies(sparse, tmp_path, plan):
    result = planc.apply(plan, sparse, tmp_path / "out.onnx", verify=False)
    assert len(result.lock.branches) == 5
    assert result.after.params < result.before.params * (1 if plan.stem.startswith("branches") else 0.7)


def test_every_recipe_is_valid():
    recipes = [path for path in ROOT.glob("recipes/**/*.json") if "sweep" not in path.name]
    assert {planc.validate(path) for path in recipes} == {"recipe"}
