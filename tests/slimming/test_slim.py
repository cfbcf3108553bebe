"""The whole method at toy size."""

import json
import logging

import numpy as np
import onnx
import pytest

pytest.importorskip("torch")

import planc
from planc.base.errors import CheckError, InputError
from planc.cli import main
from planc.formats.recipe import load_recipe
from planc.slimming.emptied import remove_emptied, zeroed
from planc.slimming.run import slim
from planc.slimming.stages import stages_of
from tests.squares import write_set
from tests.support import build, norm, operand

RECIPE = {
    "version": 1,
    "task": "detection",
    "model": {"name": "yolov7", "width": 0.125, "multi_branch": True},
    "data": {"size": 64},
    "augment": {"flip": 0.5},
    "steps": 80,
    "batch_size": 8,
    "optimizer": {"name": "muon", "learning_rate": 0.008, "vector_gain": 6},
    "detection_loss": {"assignment": "anchors"},
    "sparsity": {"b": 8e-6},
    "checkpoint_every": 1000,
    "validate_every": 1000,
}


def test_from_boxes_to_a_detector_and_again(tmp_path, caplog, capsys):
    data, run = write_set(tmp_path / "squares", train=48, val=16), tmp_path / "run"

    result = slim(RECIPE, run, data=data, max_drop=0.3, device="cpu")

    baseline, tuned, _ = result.candidates
    assert tuned.map50 > 0.5 and tuned.params < 0.9 * baseline.params
    score = planc.evaluate_detection(result.model, data, split="val", threads=1)
    assert score.map50 == pytest.approx(result.chosen.map50) and score.map50 >= baseline.map50 - 0.3
    assert json.loads((run / "fastest.lock.json").read_text())["plan"]["allocation"]["kind"] == "fastest"

    models = {path: path.read_bytes() for path in run.glob("*.onnx") if path != result.model}
    (tmp_path / "recipe.json").write_text(json.dumps(RECIPE))
    caplog.set_level(logging.INFO, "planc")
    assert main(["slim", str(tmp_path / "recipe.json"), "--data", str(data), "-o", str(run), "--max-drop", "0.3"]) == 0
    assert caplog.text.count("resuming after") == 4
    assert {path: path.read_bytes() for path in models} == models
    assert "detector.onnx, a copy of" in capsys.readouterr().out


def test_small_scales_that_are_in_use_are_not_taken_for_empty(tmp_path):
    body = f"c = Conv(x, $w[4,3,1,1])  y = BatchNormalization(c, {norm('n', 4)})"
    model = build("(float[N,3,2,2] x) => (float[N,4,2,2] y)", body, n_scale=np.array([1, 0.005, -0.002, 0.00001]))
    onnx.save(model, tmp_path / "sparse.onnx")

    def scales(path):
        return operand(onnx.load(path), "y", 1)

    result = zeroed(tmp_path / "sparse.onnx", tmp_path / "zeroed.onnx", lambda path: float(scales(path)[1] != 0))

    assert scales(result).tolist() == pytest.approx([1, 0.005, 0, 0], abs=1e-9)


def test_a_padded_layer_behind_an_emptied_one_leaves_too(tmp_path):
    body = f"""
        a = Conv(x, $wa[8,3,1,1])
        dead = BatchNormalization(a, {norm("m", 8)})
        b = Conv<pads=[1,1,1,1]>(dead, $wb[8,8,3,3])
        bordered = BatchNormalization(b, {norm("n", 8)})
        c = Conv(x, $wc[8,3,1,1])
        live = BatchNormalization(c, {norm("o", 8)})
        both = Concat<axis=1>(live, bordered)
        y = Conv(both, $wy[2,16,1,1])
    """
    model = build("(float[N,3,6,6] x) => (float[N,2,6,6] y)", body, m_scale=np.full(8, 0.001))
    onnx.save(model, tmp_path / "sparse.onnx")

    remove_emptied(tmp_path / "sparse.onnx", tmp_path / "pruned.onnx", False, lambda path: 1.0)

    assert planc.report(tmp_path / "pruned.onnx").totals.macs == 36 * (8 * 3 + 2 * 8)


def test_each_stage_takes_its_part_of_the_recipe():
    stages = stages_of(load_recipe(RECIPE))
    recipes = [load_recipe(each) for each in (stages.baseline, stages.multi_branch, stages.sparse, stages.tuned)]
    assert [each.steps for each in recipes] == [80, 16, 40, 96]
    assert [each.model and each.model.multi_branch for each in recipes] == [False, True, True, None]
    assert [each.sparsity and each.sparsity.price for each in recipes] == [None, None, "flops", None]
    assert recipes[-1].distillation.weight == 0.5


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"data": {"size": 96}}, {}, "multiples of 64"),
        ({"model": None}, {}, "does not train a YOLOv7"),
        ({"data": {"size": 64, "validation": False}}, {}, "chosen on validation images"),
        ({}, {"max_drop": 2}, "For 2 points, write 0.02"),
    ],
)
def test_faults_show_before_any_training(tmp_path, change, options, message):
    with pytest.raises(InputError, match=message):
        slim(RECIPE | change, tmp_path / "run", data=write_set(tmp_path / "squares", 2, 1), **options)
    assert not (tmp_path / "run").exists()


def test_a_baseline_that_learnt_nothing_stops_the_run(tmp_path):
    recipe = RECIPE | {"steps": 1, "batch_size": 2, "model": {"name": "yolov7", "width": 0.03}}
    with pytest.raises(CheckError, match="on the validation images"):
        slim(recipe, tmp_path / "run", data=write_set(tmp_path / "squares", 10, 0))
    assert not (tmp_path / "run/sparse.onnx").exists()


def test_a_folder_with_the_users_files_is_refused(tmp_path):
    (tmp_path / "baseline.onnx").write_text("mine")
    with pytest.raises(InputError, match="neither empty nor"):
        slim(RECIPE, tmp_path, data=write_set(tmp_path / "squares", 2, 1))
    assert (tmp_path / "baseline.onnx").read_text() == "mine"
