import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

torch = pytest.importorskip("torch")

import planc  # noqa: E402
from planc.base.errors import CheckError, InputError  # noqa: E402
from planc.cli import main  # noqa: E402
from planc.torch import export, load  # noqa: E402
from planc.torch.training import finetune, train  # noqa: E402
from planc.torch.training.checkpoints import read_weights  # noqa: E402
from planc.torch.training.samples import Samples  # noqa: E402
from tests.squares import write_set  # noqa: E402
from tests.support import build  # noqa: E402

VGG = {"name": "vgg16", "width": 0.03125, "batch_norm": True}


def sabotage(monkeypatch, step, effect):
    """Pass the loss of one training step through `effect`."""
    honest, calls = Samples.loss, iter(range(1, 10**6))

    def loss(*arguments):
        value = honest(*arguments)
        return effect(value) if value.requires_grad and next(calls) == step else value

    monkeypatch.setattr(Samples, "loss", loss)


def kill(_):
    raise KeyboardInterrupt


def test_finetune_learns_and_keeps_the_graph(tmp_path, recipe, classifier, capsys):
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    assert main(["finetune", str(tmp_path / "recipe.json"), str(classifier), "-o", str(tmp_path / "out.onnx")]) == 0
    assert "accuracy 1.0" in capsys.readouterr().out
    assert onnx.load(tmp_path / "out.onnx").graph.node == onnx.load(classifier).graph.node


@pytest.mark.parametrize(
    "change",
    [
        {"sparsity": {}, "optimizer": {"name": "sgd"}},
        {"sparsity": {"price": "flops"}, "optimizer": {"name": "muon"}},
        {"validate_every": 2},
    ],
    ids=["sgd", "priced muon", "best step"],
)
def test_a_killed_run_resumes_to_the_same_bytes(tmp_path, recipe, classifier, monkeypatch, change):
    recipe |= {"epochs": 3, "checkpoint_every": 2} | change
    whole = finetune(recipe, classifier, tmp_path / "whole.onnx")
    sabotage(monkeypatch, 6, kill)
    with pytest.raises(KeyboardInterrupt):
        finetune(recipe, classifier, tmp_path / "killed.onnx")
    assert not (tmp_path / "killed.onnx").exists()
    sabotage(monkeypatch, 6, kill)  # Only five steps are left.
    resumed = finetune(recipe, classifier, tmp_path / "killed.onnx")
    assert resumed.model.read_bytes() == whole.model.read_bytes() != classifier.read_bytes()
    assert (resumed.history, resumed.step, resumed.after) == (whole.history, whole.step, whole.after)


def test_another_runs_checkpoint_is_not_resumed(tmp_path, recipe, classifier):
    finetune(recipe | {"epochs": 1}, classifier, tmp_path / "out.onnx")
    with pytest.raises(InputError, match="another recipe"):
        finetune(recipe | {"epochs": 2}, classifier, tmp_path / "out.onnx")
    assert len(finetune(recipe | {"epochs": 2}, classifier, tmp_path / "out.onnx", restart=True).history) == 2


def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, recipe, classifier, monkeypatch):
    sabotage(monkeypatch, 5, lambda loss: loss * torch.nan)
    with pytest.raises(CheckError, match="the loss is nan at step 5"):
        finetune(recipe, classifier, tmp_path / "out.onnx")
    kept = read_weights(tmp_path / "out.checkpoint.safetensors")
    assert all(tensor.isfinite().all() for tensor in kept.values())
    assert kept["1.num_batches_tracked"] == 3
    assert not (tmp_path / "out.onnx").exists()


def test_a_teacher_replaces_the_labels(tmp_path, recipe, classifier, stripes):
    teacher = finetune(recipe, classifier, tmp_path / "teacher.onnx").model
    (tmp_path / "flat/train").mkdir(parents=True)
    for number, image in enumerate(sorted(stripes.glob("train/*/*"))):
        shutil.copy(image, tmp_path / f"flat/train/{number}.png")
    with pytest.raises(InputError, match="has no labels"):
        finetune(recipe, classifier, tmp_path / "student.onnx", data=tmp_path / "flat")
    shutil.copytree(stripes / "val", tmp_path / "flat/val")
    student = finetune(recipe, classifier, tmp_path / "student.onnx", data=tmp_path / "flat", teacher=teacher)
    assert student.history[-1]["accuracy"] == 1


def test_a_final_softmax_changes_nothing(tmp_path, recipe, classifier):
    ending = export(
        torch.nn.Sequential(load(classifier), torch.nn.Softmax(1)), torch.zeros(1, 3, 8, 8), tmp_path / "soft.onnx"
    )
    losses = [
        finetune(recipe | {"epochs": 1}, m, tmp_path / f"{n}.onnx").history for n, m in enumerate((classifier, ending))
    ]
    assert losses[0][0]["loss"] == pytest.approx(losses[1][0]["loss"], rel=1e-3)


def test_mixed_precision_learns(tmp_path, recipe, classifier):
    trained = finetune(recipe | {"precision": "bfloat16"}, classifier, tmp_path / "out.onnx")
    assert trained.history[-1]["accuracy"] == 1


def test_transfer_to_another_class_count(tmp_path, recipe, stripes):
    recipe |= {"model": VGG, "epochs": 1, "data": recipe["data"] | {"size": 32}}
    first = train(recipe, tmp_path / "two.onnx").model
    shutil.copytree(stripes, tmp_path / "more")
    shutil.copytree(stripes / "val/down", tmp_path / "more/train/other")
    frozen = recipe | {"optimizer": {"learning_rate": 1e-12}, "seed": 1}
    second = train(frozen, tmp_path / "three.onnx", data=tmp_path / "more", weights=first).model
    before, after = (list(load(model).parameters()) for model in (first, second))
    torch.testing.assert_close(before[:-2], after[:-2])
    assert (len(before[-1]), len(after[-1])) == (2, 3)
    with pytest.raises(InputError, match="has the unknown class 'other'"):
        finetune(recipe | {"model": None}, first, data=tmp_path / "more")
    torch.save({}, tmp_path / "pickled.pt")
    with pytest.raises(InputError, match="never loaded"):
        train(recipe, tmp_path / "out.onnx", weights=tmp_path / "pickled.pt")


def test_two_processes_train_as_one(tmp_path, recipe):
    """Without BatchNorm and augmentation, which differ by process, the weights must agree. Labels leave `aux` alone."""
    body = "f = Flatten(x)  y = MatMul(f, $w[192,2])  aux = MatMul(f, $u[192,2])"
    onnx.save(
        build("(float[N,3,8,8] x) => (float[N,2] y, float[N,2] aux)", body, w=0.0), model := tmp_path / "model.onnx"
    )
    recipe |= {"augment": {}, "epochs": 2, "optimizer": {"name": "sgd"}}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["--nproc-per-node=2", "-m", "planc", "finetune", "recipe.json", model, "-o", "two.onnx", "--device=cpu"]
    done = subprocess.run([*launcher, *command], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.stdout.count("Gained") == 1, done.stderr
    one = read_weights(finetune(recipe, model, tmp_path / "one.onnx").model)
    torch.testing.assert_close(read_weights(tmp_path / "two.onnx"), one)
    assert not np.allclose(one["w"], read_weights(model)["w"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 5}, 'either "epochs" or "steps"'),
        ({"epoch": 5}, "epoch: unknown key\n  Nearest: 'epochs'"),
        ({"augment": {"mosaic": 1}}, "augment.mosaic has no effect on classification"),
        ({"model": {"name": "yolov7"}}, "yolov7 is no model for classification"),
        ({"sparsity": {"exclude": ["haed.*"]}}, "matches no module"),
        ({"data": {}}, "names no data"),
        ({"distillation": {"weight": 1}}, "has no effect without a teacher"),
        ({"task": "embedding"}, "labels train classification and detection"),
        ({"data": {"hold_out": 0.2, "validation": "val"}}, 'takes the place of "validation"'),
    ],
)
def test_bad_recipes_are_explained(tmp_path, recipe, classifier, change, message):
    with pytest.raises(InputError, match=message):
        finetune(recipe | change, classifier, tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_only_a_model_is_overwritten_and_no_input(tmp_path, recipe, classifier):
    np.savez(data := tmp_path / "d.npz", input=np.zeros((8, 3, 8, 8), np.float32), labels=np.arange(8) % 2)
    (notes := tmp_path / "notes.json").write_text("{}")
    before = {path: path.read_bytes() for path in (classifier, data, notes)}
    for output in before:
        with pytest.raises(InputError, match="overwrit"):
            finetune(recipe, classifier, output, data=data)
    assert {path: path.read_bytes() for path in before} == before


def test_the_lock_of_the_model_that_is_replaced_goes(tmp_path, recipe, classifier):
    planc.apply({"version": 1}, classifier, tmp_path / "out.onnx")
    assert (tmp_path / "out.lock.json").exists()
    finetune(recipe | {"epochs": 1}, classifier, tmp_path / "out.onnx")
    assert not (tmp_path / "out.lock.json").exists()


def test_a_checkpoint_knows_every_sample(tmp_path):
    onnx.save(build("(float[N,2] x) => (float[N,2] y)", "y = MatMul(x, $w[2,2])"), model := tmp_path / "model.onnx")
    x, labels = np.random.default_rng(0).normal(size=(500, 2)).astype(np.float32), np.arange(500) % 2
    recipe = {"version": 1, "task": "classification", "steps": 1, "data": {"validation": False}}
    np.savez(tmp_path / "d.npz", x=x, labels=labels)
    finetune(recipe, model, data=tmp_path / "d.npz")
    for row in (3, 250, 499):
        np.savez(tmp_path / "d.npz", x=x + (np.arange(500) == row)[:, None], labels=labels)
        with pytest.raises(InputError, match="another recipe, data set"):
            finetune(recipe, model, data=tmp_path / "d.npz")


def test_a_checkpoint_knows_the_pictures_under_its_boxes(tmp_path):
    data = write_set(tmp_path / "squares", train=4, val=0)
    recipe = {
        "version": 1,
        "task": "detection",
        "model": {"name": "yolov7", "width": 0.03},
        "steps": 1,
        "batch_size": 2,
    }
    recipe["data"] = {"path": str(data), "size": 64}
    train(recipe, tmp_path / "out.onnx")
    shutil.copy(data / "images/train/0.png", data / "images/train/1.png")
    with pytest.raises(InputError, match="another recipe, data set"):
        train(recipe, tmp_path / "out.onnx")


def test_preprocessing_from_the_command_line(tmp_path, recipe, classifier):
    stated = finetune(recipe | {"epochs": 1}, classifier, tmp_path / "stated.onnx")
    (path := tmp_path / "recipe.json").write_text(json.dumps(recipe | {"epochs": 1, "data": {"preprocess": "raw"}}))
    options = ["--data", recipe["data"]["path"], "--preprocess", "inception", "-o", str(tmp_path / "given.onnx")]
    assert main(["finetune", str(path), str(classifier), *options]) == 0
    assert json.loads((tmp_path / "given.history.json").read_text())["history"] == stated.history


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_image_is_named(tmp_path, recipe, classifier, stripes, workers):
    shutil.copytree(stripes, tmp_path / "data")
    (tmp_path / "data/train/down/7.png").write_text("not an image")
    with pytest.raises(InputError, match=r"7.png: is not a readable image"):
        finetune(recipe | {"epochs": 1}, classifier, tmp_path / "out.onnx", data=tmp_path / "data", workers=workers)


def test_workers_do_not_change_the_result(tmp_path, recipe, classifier):
    outputs = [finetune(recipe | {"epochs": 2}, classifier, tmp_path / f"{n}.onnx", workers=n) for n in (0, 2)]
    assert outputs[0].history == outputs[1].history


def test_recipe_seeds_give_different_dropout(tmp_path, recipe, classifier, monkeypatch):
    draws, compute_loss = [], Samples.loss
    monkeypatch.setattr(Samples, "loss", lambda *args: draws.append(torch.rand(1).item()) or compute_loss(*args))
    first_draws = set()
    for seed in (0, 1, 2, 2**31):
        draws.clear()
        train_recipe = recipe | {"epochs": 1, "seed": seed, "data": recipe["data"] | {"validation": False}}
        finetune(train_recipe, classifier, tmp_path / f"{seed}.onnx")
        first_draws.add(draws[0])
    assert len(first_draws) == 4


def test_arrays_of_any_rank_train(tmp_path):
    layers = torch.nn.Sequential(torch.nn.Conv3d(1, 2, 2), torch.nn.Flatten())
    model = export(layers, torch.zeros(1, 1, 2, 2, 2), tmp_path / "model.onnx")
    labels = np.arange(16) % 2
    np.savez(tmp_path / "clips.npz", input=np.ones((16, 1, 2, 2, 2)) * labels.reshape(-1, 1, 1, 1, 1), labels=labels)
    recipe = {"version": 1, "task": "classification", "epochs": 20, "optimizer": {"learning_rate": 0.3}}
    assert finetune(recipe, model, data=tmp_path / "clips.npz").history[-1]["loss"] < 0.1
